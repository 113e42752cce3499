"""How much does the model lose without a head, or without a set of heads?"""

import itertools
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from headscope.commands.effects import Runner
from headscope.data.examples import Examples, OnDemand
from headscope.engine.experiment import Experiment, Variant, edited_layers
from headscope.engine.metrics import Metric
from headscope.engine.progress import progress_bar
from headscope.engine.replacements import Mean, Replacement, Resample, Zero, choose_donors
from headscope.model.nodes import Head
from headscope.results.effects import Effects
from headscope.results.rows import head_columns

METHODS = ("mean", "zero", "resample")
CONTROLS = 10


@dataclass(frozen=True)
class Ablation:
    runner: Runner
    examples: Examples
    reference: Examples  # where means and resamples come from
    method: str
    metric: Metric

    def experiment(self, sets: Sequence[tuple[Head, ...]]) -> Experiment:
        variants = [Variant(members) for members in sets]
        replacement = self._replacement(edited_layers(variants))
        return Experiment(self.examples.items, variants, replacement, self.metric)

    def one_at_a_time(self, heads: Sequence[Head], run: dict[str, Any]) -> Effects:
        return self._measure([(head,) for head in heads], head_columns(heads), run)

    def together(self, sets: Sequence[tuple[Head, ...]], run: dict[str, Any]) -> Effects:
        labels = {"heads": [[str(head) for head in members] for members in sets]}
        return with_controls_apart(self._measure(sets, labels, run))

    def _measure(
        self, sets: Sequence[tuple[Head, ...]], labels: dict[str, Any], run: dict[str, Any]
    ) -> Effects:
        result = self.runner.effects(self.experiment(sets), labels, run)
        if self.method == "resample":
            result.per_example["donor"] = np.array(self._donors)[result.per_example["example"]]
        return result

    @cached_property
    def _donors(self) -> list[int]:
        return choose_donors(self.examples.prompts, self.reference.prompts, self.runner.seed)

    def _replacement(self, layers: Sequence[int]) -> Replacement:
        pool = self.reference.prompts
        if self.method == "zero":
            return Zero()
        if self.method == "resample":
            return Resample(OnDemand(pool.__getitem__, self._donors))

        def find_means() -> dict[int, Tensor]:
            with progress_bar("Taking means", self.runner.progress) as report:
                return self.runner.executor.means(pool, layers, report)

        return Mean(find_means, of_examples=self.reference is self.examples)


def with_controls_apart(every: Effects) -> Effects:
    """One row for the first set of heads; the random ones go in the table `controls`."""
    controls = every.df.iloc[1:].reset_index(drop=True)
    strongest = max(controls["effect"].dropna(), key=abs, default=np.nan)
    row = every.df.iloc[:1].assign(
        control_mean=controls["effect"].mean(), control_strongest=strongest
    )
    per_example = every.per_example.iloc[: len(every.per_example) // len(every.df)]
    return Effects(
        every.run, every.baseline, row, {"per_example": per_example, "controls": controls}
    )


def random_sets(
    chosen: Sequence[Head], everything: Sequence[Head], count: int, seed: int
) -> list[tuple[Head, ...]]:
    """Up to `count` different sets as large as `chosen`, from the other heads if they suffice."""
    size, taken = len(chosen), set(chosen)
    pool = [head for head in everything if head not in taken]
    if len(pool) < size:
        pool = list(everything)
    if math.comb(len(pool), size) <= count + 1:
        every = (members for members in itertools.combinations(pool, size) if set(members) != taken)
        return list(every)[:count]
    rng = random.Random(seed)
    sets: dict[tuple[Head, ...], None] = {}
    while len(sets) < count:
        if set(members := tuple(sorted(rng.sample(pool, size)))) != taken:
            sets[members] = None
    return list(sets)

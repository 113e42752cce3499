"""What every method of choosing heads is given, and the simpler methods."""

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from headscope.data.examples import Example, spread_over
from headscope.engine.batching import in_shards
from headscope.engine.estimates import estimated
from headscope.engine.experiment import Experiment, Variant
from headscope.engine.intervals import Floats
from headscope.engine.means import head_means
from headscope.engine.passes import Passes
from headscope.engine.replacements import Mean, Zero
from headscope.engine.sweep import Sums, exactly, sweep
from headscope.model.devices import fetch
from headscope.model.network import Hooks
from headscope.model.nodes import Head
from headscope.model.rows import Rows

Unit: TypeAlias = tuple[Head, ...]  # removed as one: a head, or a key/value group
SCORING_TOKENS, ABLATION_TOKENS = 3072, 256


@dataclass(frozen=True)
class Situation:
    """One step of pruning."""

    passes: Passes  # of the model as it is by now
    whole: Passes  # of the model as it came
    calibration: Sequence[Example]
    units: Sequence[Unit]  # those that may still go
    repair: str
    is_task: bool
    seed: int
    number: int  # of the step; each scores on other examples

    def sample(self, tokens: int) -> Sequence[Example]:
        return spread_over(self.calibration, tokens, self.number)

    @property
    def layers(self) -> list[int]:
        return sorted({unit[0].layer for unit in self.units})

    def places(self, unit: Unit) -> list[int]:
        return [self.passes.network.index_of(head) for head in unit]

    @cached_property
    def means(self) -> Mapping[int, Tensor]:
        """Per layer, [2, head, d_head]. Both kinds of position get what a bias would give."""
        prompts = [example.tokens for example in self.sample(SCORING_TOKENS // 3)]
        means = head_means(self.passes.network, prompts, self.layers, self.passes.budget)
        return {layer: mean[[1, 1]] for layer, mean in means.items()}

    def lowest(self, scores: Mapping[int, Tensor], count: int) -> list[Unit]:
        """From per-layer scores [head]."""
        known = {layer: fetch(score) for layer, score in scores.items()}
        return sorted(self.units, key=lambda u: known[u[0].layer][self.places(u)].sum())[:count]


Choose: TypeAlias = Callable[[Situation, int], list[Unit]]  # gives that many units, safest first


def at_random(now: Situation, count: int) -> list[Unit]:
    return sorted(now.units, key=lambda unit: random.Random(f"{now.seed} {unit}").random())[:count]


def by_gradient(now: Situation, count: int) -> list[Unit]:
    """Michel et al. 2019: the mean size over examples of the loss's slope in a head's gate,
    scaled to norm 1 in each layer.
    """
    examples = now.sample(SCORING_TOKENS)

    def work(shard: list[int]) -> list[Tensor]:
        gates: list[Tensor] = []
        every_rows: list[Rows] = []

        def gated(x: Tensor, rows: Rows) -> Tensor:
            gates.append(x.new_ones(x.shape[:-1], dtype=torch.float32).requires_grad_())
            every_rows.append(rows)
            return (x * gates[-1][..., None]).to(x.dtype)

        hooks: Hooks = {(layer, "out"): gated for layer in now.layers}
        slopes, _ = now.passes.gradients([examples[index] for index in shard], hooks, gates)
        pairs = zip(slopes, every_rows, strict=True)
        return [rows.as_queries(slope)[0].sum(1).abs().sum(0) for slope, rows in pairs]

    parts = [part for _, part in in_shards(now.passes.lengths(examples), now.passes.budget, work)]
    totals = (torch.stack(own).sum(0) for own in zip(*parts, strict=True))
    scaled = (total / total.norm().clamp(min=1e-20) for total in totals)
    return now.lowest(dict(zip(now.layers, scaled, strict=True)), count)


def _ablated(
    now: Situation, examples: Sequence[Example], units: Sequence[Unit], estimate: bool = False
) -> Sums:
    replacement = Zero() if now.repair == "none" else Mean(lambda: now.means, of_examples=False)
    variants = [Variant(unit) for unit in units]
    experiment = Experiment(
        examples, variants, replacement, now.passes.metric, with_kl=not now.is_task
    )
    method = partial(estimated, seed=now.seed) if estimate else exactly
    return sweep(now.passes.network, experiment, now.passes.budget, method=method)


def _closest(drift: Floats, changes: Floats, count: int) -> list[int]:
    """Greedily, the changes [unit, example] that leave the examples nearest to where they began."""
    chosen: list[int] = []
    for _ in range(min(count, len(changes))):
        after = drift + changes
        distances = (after**2).mean(1) + after.mean(1) ** 2  # a shift of the mean counts double
        distances[chosen] = np.inf
        chosen.append(int(distances.argmin()))
        drift = after[chosen[-1]]
    return chosen


def by_ablation(now: Situation, count: int) -> list[Unit]:
    """An exact sweep. On so little text, KL ranks heads far more steadily than the loss does."""
    examples = now.sample(ABLATION_TOKENS)
    sums = _ablated(now, examples, now.units)
    if now.is_task:
        drift = sums.baseline - now.whole.measure(examples)[0]
        order = _closest(drift, sums.values - sums.baseline, count)
    else:
        order = np.argsort(sums.kl.sum(1), kind="stable")[:count].tolist()
    return [now.units[index] for index in order]


def keeping_behaviour(now: Situation, count: int) -> list[Unit]:
    """For a task: estimates make a shortlist, and exact ablations choose from it."""
    examples = now.sample(SCORING_TOKENS // 4)
    heads = [head for unit in now.units for head in unit]
    sums = _ablated(now, examples, [(head,) for head in heads], estimate=True)
    starts = np.cumsum([0, *map(len, now.units[:-1])])
    guesses = np.add.reduceat(sums.values - sums.baseline, starts)
    drift = sums.baseline - now.whole.measure(examples)[0]
    shortlist = [now.units[index] for index in _closest(drift, guesses, count * 3 // 2 + 3)]
    exact = _ablated(now, examples, shortlist)
    return [shortlist[index] for index in _closest(drift, exact.values - exact.baseline, count)]

"""Long work as independent units, which can be kept in a store and sent to a cluster."""

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Protocol, TypeAlias

import numpy as np
import torch
from torch import Tensor

from headscope.data.examples import Tokens
from headscope.engine.batching import Budget, shards_of
from headscope.engine.experiment import Experiment
from headscope.engine.intervals import Floats
from headscope.engine.layout import fed_length
from headscope.engine.means import head_means
from headscope.engine.progress import OnProgress, silent
from headscope.engine.sweep import Method, Sums, alike, checked, exactly, run_units, sweep
from headscope.jobs.store import Arrays, Store
from headscope.model.devices import fetch, send
from headscope.model.network import Network
from headscope.model.rows import Bools, Ints

_SHARDS_PER_MEAN = 8


@dataclass
class Worker:
    """What a unit runs on. It keeps its latest shard, which the next unit may share."""

    network: Network
    budget: Budget
    kept: dict[Any, Any] = field(default_factory=dict)


Task: TypeAlias = Callable[[Worker], Arrays]


class Cluster(Protocol):
    def run(
        self, names: Sequence[str], task: Callable[[str], Task]
    ) -> Iterator[tuple[str, Arrays]]:
        """Each name's result, once, in any order."""


def _sums(
    shard: list[int], group: Ints, name: str, experiment: Experiment, method: Method, worker: Worker
) -> Arrays:
    """`experiment` holds the examples `shard` alone, and `name` stands for both."""
    if name not in worker.kept:
        worker.kept = {name: {}}
    network, kept = worker.network, worker.kept[name]
    sums, weights = run_units(network, experiment, worker.budget, silent, method, group, kept)
    return {
        "sums": checked(fetch(sums), network, experiment, shard),
        "weights": weights,
        "examples": np.array(shard, np.int64),
        "variants": group.astype(np.int64),
    }


@torch.no_grad()
def _mean_parts(
    prompts: Sequence[Tokens], layers: Collection[int], counts: tuple[int, int], worker: Worker
) -> Arrays:
    parts = head_means(worker.network, prompts, layers, worker.budget, counts=counts)
    return {str(layer): fetch(part) for layer, part in parts.items()}


@dataclass(frozen=True)
class Plan:
    """How work is cut. A resume folder keeps its first plan, whatever machine goes on with it."""

    tokens: int
    sequences: int | None
    passes: int  # in a unit

    @classmethod
    def of(cls, budget: Budget, on_cpu: bool) -> "Plan":
        return cls(budget.tokens, budget.sequences, 2 if on_cpu else 8)

    def shards(self, lengths: Sequence[int]) -> list[list[int]]:
        return list(shards_of(lengths, Budget(self.tokens, self.sequences)))

    def units(self, experiment: Experiment, method: Method) -> tuple[list[list[int]], list[Ints]]:
        """Shards of examples, and groups of variants. Estimates score all variants at once."""
        lengths = [fed_length(example, experiment.metric) for example in experiment.examples]
        shards, every = self.shards(lengths), np.arange(len(experiment.variants))
        if method is not exactly:
            return shards, [every]
        size = self.passes * max(1, self.tokens // sum(lengths[index] for index in shards[0]))
        starts = alike(experiment.variants).values()
        return shards, [
            part for same in starts for part in np.array_split(same, -(-len(same) // size))
        ]


@dataclass(frozen=True)
class Executor:
    """Runs units here or on a cluster, but not those that the store already has."""

    worker: Worker
    plan: Plan
    store: Store = field(default_factory=Store)
    cluster: Cluster | None = None

    @classmethod
    def here(cls, network: Network, budget: Budget) -> "Executor":
        return cls(Worker(network, budget), Plan.of(budget, network.device.type == "cpu"))

    @property
    def in_units(self) -> bool:
        return self.store.folder is not None or self.cluster is not None

    def _results(
        self, names: Collection[str], task: Callable[[str], Task], report: OnProgress
    ) -> Iterator[tuple[str, Arrays]]:
        missing = []
        for name in names:
            if (found := self.store.get(name)) is None:
                missing.append(name)
            else:
                yield name, found
        fresh = ((name, task(name)(self.worker)) for name in missing)
        for done, (name, found) in enumerate(
            fresh if self.cluster is None else self.cluster.run(missing, task), 1
        ):
            self.store.put(name, found)
            report(done / len(missing))
            yield name, found
        self.worker.kept = {}

    def means(
        self, prompts: Sequence[Tokens], layers: Collection[int], report: OnProgress
    ) -> dict[int, Tensor]:
        """`head_means`, with the units' parts added in float64, where order hardly matters."""
        lengths = [len(prompt) for prompt in prompts]
        shards, counts = self.plan.shards(lengths), (len(lengths), sum(lengths) - len(lengths))
        units = {
            f"means-{start // _SHARDS_PER_MEAN}": shards[start : start + _SHARDS_PER_MEAN]
            for start in range(0, len(shards), _SHARDS_PER_MEAN)
        }

        def task(name: str) -> Task:
            own = [prompts[index] for index in itertools.chain(*units[name])]
            return partial(_mean_parts, own, layers, counts)

        totals: dict[int, Floats] = {}
        for _, parts in self._results(units, task, report):
            totals = {layer: totals.get(layer, 0) + parts[str(layer)] for layer in layers}
        device = self.worker.network.device
        return {layer: send(total.astype(np.float32), device) for layer, total in totals.items()}

    def sweep(
        self, stage: str, experiment: Experiment, report: OnProgress, method: Method = exactly
    ) -> Sums:
        network, budget = self.worker.network, self.worker.budget
        if not self.in_units:  # the same units in one go, with their sums left on the device
            if method is not exactly:  # no variants are stacked, which leaves room for more tokens
                budget = replace(budget, tokens=2 * budget.tokens)
            return sweep(network, experiment, budget, report, method)
        shards, groups = self.plan.units(experiment, method)
        names = [f"{stage}-{i}-{j}" for i in range(len(shards)) for j in range(len(groups))]

        def task(name: str) -> Task:
            shard, group = (int(number) for number in name.split("-")[1:])
            part = experiment.for_examples(shards[shard])
            return partial(_sums, shards[shard], groups[group], f"{stage}-{shard}", part, method)

        found = (arrays for _, arrays in self._results(names, task, report))
        return assemble(found, len(experiment.variants), len(experiment.examples))[0]


def assemble(units: Iterator[Arrays], n_variants: int, n_examples: int) -> tuple[Sums, Bools]:
    """The sums, and [variant, example]: whether a unit gave them."""
    sums, weights = np.zeros((n_variants + 2, n_examples, 2)), np.zeros((2, n_examples))
    done = np.zeros((n_variants, n_examples), bool)
    for unit in units:
        examples, variants = unit["examples"], unit["variants"]
        sums[np.ix_(np.append([0, 1], variants + 2), examples)] = unit["sums"]
        weights[:, examples], done[np.ix_(variants, examples)] = unit["weights"], True
    return Sums.of(sums, weights), done

"""An experiment as units for the loop: a shard of examples × a group of variants each."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache

import numpy as np
import torch

from headscope.data.examples import Example
from headscope.engine.batching import Budget, in_shards
from headscope.engine.experiment import Experiment, alike
from headscope.engine.intervals import Floats
from headscope.engine.layout import fed_length
from headscope.engine.loop import Arrays, Loop, Plan, Sink, Worker
from headscope.engine.metrics import Metric
from headscope.engine.precision import Choice, choose_products
from headscope.engine.progress import OnProgress, silent
from headscope.engine.shard import Method, Shard, exactly
from headscope.errors import HeadscopeError
from headscope.model.devices import fetch
from headscope.model.network import Network
from headscope.model.rows import Bools, Ints

_RECHECKED_SHARDS = 32


@dataclass(frozen=True)
class Sums:
    """Each is summed over an example's scored tokens; dividing by the weights gives means."""

    values: Floats  # [variant, example], as are the next two
    kl: Floats
    done: Bools  # whether a unit gave them
    baseline: Floats  # [example], as are the rest
    other: Floats  # the metric on the prompts that patched activations come from
    weights: Floats
    kl_weights: Floats
    rounded: float = 0.0  # the share of the sums that came from low precision
    choice: Choice = field(default_factory=Choice)

    @classmethod
    def of(cls, units: Iterable[Arrays], n_variants: int, n_examples: int) -> "Sums":
        sums, weights = np.zeros((n_variants + 2, n_examples, 2)), np.zeros((2, n_examples))
        done = np.zeros((n_variants, n_examples), bool)
        rounded = 0
        for unit in units:
            rounded += int(unit["rounded"].sum()) if "rounded" in unit else 0
            examples, variants = unit["examples"], unit["variants"]
            sums[np.ix_(np.append([0, 1], variants + 2), examples)] = unit["sums"]
            weights[:, examples], done[np.ix_(variants, examples)] = unit["weights"], True
        (baseline, other), share = sums[:2, :, 0], rounded / max(1, int(done.sum()))
        values, kl = sums[2:, :, 0], sums[2:, :, 1]
        return cls(values, kl, done, baseline, other, weights[0], weights[1], share)


@dataclass(frozen=True)
class SweepUnit:
    """Its sums are [baseline, other, then variants; example; (metric, KL)]."""

    shard_name: str  # units with the same one can share the unedited pass
    experiment: Experiment  # of this unit's examples alone
    examples: list[int]  # their numbers in the whole experiment
    variants: Ints
    method: Method

    def __call__(self, worker: Worker, on_progress: OnProgress) -> Arrays:
        experiment = self.experiment
        variants = [experiment.variants[index] for index in self.variants]
        sums = np.zeros((len(variants) + 2, len(self.examples), 2))
        weights, rounded = np.zeros((2, len(self.examples))), np.zeros(len(self.examples), np.int64)
        for indices, attempt in in_shards(lengths_of(experiment), worker.budget):
            with attempt, torch.no_grad():
                key = self.shard_name, tuple(indices)
                shard = worker.latest.get(key)
                worker.latest.clear()
                shard = shard or Shard(worker, experiment, indices)
                baseline, edited = self.method(shard, variants, on_progress)
                final = shard.supply.final
                other = baseline[None] if final is None else shard.scorer(final)
                sums[:, indices] = fetch(torch.cat([baseline[None], other, edited]))
                weights[:, indices] = shard.layout.weights, shard.layout.kl_weights
                rounded[indices] = len(shard.rounded.intersection(variants))
                worker.latest[key] = shard
        self._check(sums, worker.network)
        numbers = {"examples": np.array(self.examples, np.int64), "variants": self.variants}
        return {"sums": sums, "weights": weights, "rounded": rounded, **numbers}

    def _check(self, sums: Floats, network: Network) -> None:
        if np.isfinite(sums).all():
            return
        metric = self.experiment.metric
        if not (metric.reads_logits and np.isfinite(sums[..., 1]).all()):
            raise network.not_finite()
        example = min(np.array(self.examples)[~np.isfinite(sums).all((0, 2))])
        raise HeadscopeError(
            f"the metric {metric.name} was NaN or infinite on example {example + 1}; "
            "make it return a finite number"
        )


def lengths_of(experiment: Experiment) -> list[int]:
    return [fed_length(example, experiment.metric) for example in experiment.examples]


def schedule(
    plan: Plan, experiment: Experiment, method: Method, shard_tokens: int | None = None
) -> tuple[list[list[int]], list[Ints]]:
    """Shards of examples, and groups of variants. Estimates score all variants at once."""
    lengths = lengths_of(experiment)
    shards = plan.shards(lengths, shard_tokens)
    if method is not exactly or not experiment.variants:
        return shards, [np.arange(len(experiment.variants))]
    size = plan.passes * max(1, plan.tokens // sum(lengths[index] for index in shards[0]))
    starts = alike(experiment.variants).values()
    return shards, [part for same in starts for part in np.array_split(same, -(-len(same) // size))]


def choose_and_schedule(
    loop: Loop, experiment: Experiment, method: Method, stage: str
) -> tuple[Choice, list[list[int]], list[Ints]]:
    shards, groups = schedule(loop.plan, experiment, method)
    choice = (
        choose_products(loop, experiment, shards[0], stage) if method is exactly else Choice(method)
    )
    if choice.shard_tokens:
        shards, groups = schedule(loop.plan, experiment, method, choice.shard_tokens)
    return choice, shards, groups


def _check_same_metric(
    loop: Loop, experiment: Experiment, names: Sequence[str], make: Callable[[str], SweepUnit]
) -> None:
    """A user's function may read anything, so score the examples of finished units again."""
    finished = [name for name in names if loop.sink.get(name)]
    chosen = finished[:: 1 + len(finished) // _RECHECKED_SHARDS]
    stored = filter(None, map(loop.sink.get, chosen))
    unedited = replace(loop, sink=Sink()).run(
        dict.fromkeys(chosen, 1),
        lambda name: replace(make(name), variants=np.arange(0), method=exactly),
    )
    shape = len(experiment.variants), len(experiment.examples)
    check_same_values(loop, *(Sums.of(units, *shape).baseline for units in (stored, unedited)))


def check_same_values(loop: Loop, then: Floats, now: Floats) -> None:
    # Another device rounds otherwise.
    slack = 1e-3 if loop.worker.network.embedding.dtype == torch.float32 else 0.1
    if (differs := ~np.isclose(now, then, slack, slack * np.abs(then).mean())).any():
        example = int(differs.argmax())
        raise HeadscopeError(
            f"the resume folder holds another run: the metric's value on example {example + 1} was "
            f"{then[example]:.4g}, and is now {now[example]:.4g}. Name a new folder"
        )


def sweep(
    loop: Loop,
    experiment: Experiment,
    method: Method = exactly,
    stage: str = "sweep",
    on_progress: OnProgress = silent,
) -> Sums:
    """`stage` begins the units' names, and tells apart the sweeps that share a sink."""
    choice, shards, groups = choose_and_schedule(loop, experiment, method, stage)
    depth = 1.5 * len(loop.worker.network.blocks)  # the unembedding counts as half of the layers
    layers = [1 + sum(depth - experiment.variants[i].start.layer for i in g) for g in groups]
    costs = {
        f"{stage}-{i}-{j}": len(shard) * cost
        for i, shard in enumerate(shards)
        for j, cost in enumerate(layers)
    }
    part = lru_cache(1)(lambda number: experiment.for_examples(shards[number]))

    def make(name: str) -> SweepUnit:
        i, j = map(int, name.split("-")[1:])
        return SweepUnit(f"{stage}-{i}", part(i), shards[i], groups[j], choice.method)

    if experiment.metric.reads_logits and groups:
        _check_same_metric(loop, experiment, list(costs)[:: len(groups)], make)
    units = loop.run(costs, make, on_progress)
    sums = Sums.of(units, len(experiment.variants), len(experiment.examples))
    return replace(sums, choice=choice)


def measure(
    network: Network, examples: Sequence[Example], metric: Metric, budget: Budget
) -> Floats:
    """[2, example]: a metric's sums in the model as it is, and their weights."""
    sums = sweep(Loop.here(network, budget), Experiment(examples, metric))
    return np.stack([sums.baseline, sums.weights])

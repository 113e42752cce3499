"""Running an experiment, unit by unit, within a memory budget."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from headscope.engine.batching import Budget, in_shards
from headscope.engine.experiment import Experiment, Position, Variant
from headscope.engine.intervals import Floats
from headscope.engine.layout import fed_length
from headscope.engine.progress import OnProgress, silent
from headscope.engine.readout import Readout
from headscope.engine.shard import Shard
from headscope.errors import HeadscopeError
from headscope.front.run import not_finite
from headscope.model.devices import fetch, send
from headscope.model.network import Network
from headscope.model.rows import Ints

# Gives a shard's baseline [batch, (metric, KL)] and its variants' sums [variant, batch, 2].
Method: TypeAlias = Callable[[Shard, Budget, OnProgress], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Sums:
    """Each is summed over an example's scored tokens; dividing by the weights gives means."""

    values: Floats  # [variant, example]
    kl: Floats  # [variant, example]
    baseline: Floats  # [example], as are the rest
    other: Floats  # the metric on the prompts that patched activations come from
    weights: Floats
    kl_weights: Floats

    @classmethod
    def of(cls, sums: Floats, weights: Floats) -> "Sums":
        """From what `run_units` gives."""
        return cls(sums[2:, :, 0], sums[2:, :, 1], sums[0, :, 0], sums[1, :, 0], *weights)


def exactly(shard: Shard, budget: Budget, report: OnProgress) -> tuple[Tensor, Tensor]:
    variants, network, baseline = shard.wanted, shard.network, shard.baseline
    sums = baseline.repeat(len(variants), 1, 1)
    costs = np.array([_cost(shard, variant) for variant in variants])
    spent = 0.0
    for group in _groups(shard, budget):
        outcome = shard.run([variants[index] for index in group])
        if outcome is not None:
            sums.index_copy_(0, send(group, network.device), outcome)
        spent += costs[group].sum() / costs.sum()
        report(spent)
    return baseline, sums


def alike(variants: Sequence[Variant]) -> dict[tuple[int, Position], list[int]]:
    """The indices of the variants, by where they start."""
    found: dict[tuple[int, Position], list[int]] = {}
    for index, variant in enumerate(variants):
        found.setdefault((variant.first_layer, variant.position), []).append(index)
    return found


def _groups(shard: Shard, budget: Budget) -> Iterator[Ints]:
    """Variants that start at the same place, stacked into passes of even size."""
    batch = shard.batch
    for (_, position), indices in alike(shard.wanted).items():
        # However few rows are rerun, each variant holds a layer's keys and values in full.
        tokens = max(shard.live(position)[0].count, batch.size * batch.width // 4)
        most = budget.variants(batch.size, tokens)
        yield from np.array_split(np.array(indices), math.ceil(len(indices) / most))


def _cost(shard: Shard, variant: Variant) -> float:
    """In rows × layers, for the progress bar."""
    network, (rows, scored) = shard.network, shard.live(variant.position)
    unembedding = len(network.unembedding) / (12 * network.d_model) * shard.scorer.normalizes
    return 1 + rows.count * (len(network.blocks) - variant.first_layer) + scored.count * unembedding


def sweep(
    network: Network,
    experiment: Experiment,
    budget: Budget,
    report: OnProgress = silent,
    method: Method = exactly,
) -> Sums:
    on_device, weights = run_units(network, experiment, budget, report, method)
    sums = checked(fetch(on_device), network, experiment, range(len(experiment.examples)))
    return Sums.of(sums, weights)


@torch.no_grad()
def run_units(
    network: Network,
    experiment: Experiment,
    budget: Budget,
    report: OnProgress = silent,
    method: Method = exactly,
    wanted: Ints | None = None,
    kept: dict[tuple[int, ...], Shard] | None = None,
) -> tuple[Tensor, Floats]:
    """Sums [baseline, other, then variants; example; (metric, KL)], and weights [2, example].

    Nothing in here reads from the device, so a GPU is never left waiting for the host.
    `kept` holds the latest shard from one call on this experiment to the next.
    """
    lengths = [fed_length(example, experiment.metric) for example in experiment.examples]
    readout = cache(partial(Readout, network.unembedding, network.logit_cap))
    variants = experiment.variants if wanted is None else [experiment.variants[i] for i in wanted]
    latest, done, total = {} if kept is None else kept, 0, sum(lengths)

    def work(indices: list[int]) -> tuple[Tensor, list[Floats]]:
        shard, size = latest.pop(tuple(indices), None), sum(lengths[i] for i in indices)
        latest.clear()
        shard = shard or Shard(network, readout(), experiment, indices)
        shard.wanted = variants
        baseline, sums = method(shard, budget, lambda share: report((done + share * size) / total))
        other = baseline if shard.supply.final is None else shard.scorer(shard.supply.final)[0]
        part = torch.cat([baseline[None], other[None], sums])
        latest[tuple(indices)] = shard
        return part, [shard.layout.weights, shard.layout.kl_weights]

    shape = len(variants) + 2, len(lengths), 2
    sums = torch.zeros(shape, dtype=torch.float32, device=network.device)
    weights = np.zeros((2, len(lengths)))
    for indices, (part, part_weights) in in_shards(lengths, budget, work):
        sums.index_copy_(1, send(np.array(indices), network.device), part)
        weights[:, indices] = part_weights
        done += sum(lengths[index] for index in indices)
    return sums, weights


def checked(
    sums: Floats, network: Network, experiment: Experiment, numbers: Sequence[int]
) -> Floats:
    if np.isfinite(sums).all():
        return sums
    if experiment.metric.function is not None and np.isfinite(sums[..., 1:]).all():
        example = numbers[int(np.argwhere(~np.isfinite(sums))[0][1])]
        raise HeadscopeError(
            f"the metric {experiment.metric.name} was NaN or infinite on example {example + 1}; "
            "make it return a finite number"
        )
    raise not_finite(network)

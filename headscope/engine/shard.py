"""One shard of examples: run once unedited, and restarted for each edit where it begins to act."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TypeAlias

import numpy as np
from torch import Tensor

from headscope.engine.experiment import Experiment, alike
from headscope.engine.layout import Layout
from headscope.engine.loop import Worker
from headscope.engine.progress import OnProgress
from headscope.engine.scoring import Scorer
from headscope.model.devices import send
from headscope.model.edits import Edit, Start
from headscope.model.network import Cache, Hooks
from headscope.model.nodes import Node, Place, Position
from headscope.model.rows import Rows

_LONG_EXAMPLE = 4096


class Shard:
    def __init__(self, worker: Worker, experiment: Experiment, indices: Sequence[int]) -> None:
        self.network, self.budget, self.experiment = worker.network, worker.budget, experiment
        examples, metric = [experiment.examples[index] for index in indices], experiment.metric
        self.feeds_all = experiment.replacement.reads_the_pass(indices)
        self.layout = Layout(examples, metric, self.network.device, self.feeds_all)
        self.batch, self.route = self.layout.batch, experiment.route
        self.scorer = Scorer(worker, self.layout, metric, experiment.with_kl)
        self.supply = experiment.replacement.supply(
            worker, indices, self.layout.rows, experiment.places
        )
        self._cache = Cache()
        self._live: dict[frozenset[Position], tuple[Rows, Rows]] = {}

    def _frozen(self, start: Start) -> range:
        """The layers whose heads' outputs an edited pass takes from the unedited one."""
        if self.route.to != "everywhere":
            return range(start.layer, len(self.network.blocks))
        # For one very long example, a layer's attention is rerun: that halves what is kept.
        reuses = not start.before_attention and self.batch.width <= _LONG_EXAMPLE
        return range(start.layer, start.layer + reuses)

    def unedited(self) -> Tensor:
        """The final states of the plain pass, which also fills the cache that edits start from."""
        starts, end = (
            {variant.start for variant in self.experiment.variants},
            len(self.network.blocks),
        )
        places: set[Place] = {(start.layer, "resid") for start in starts}
        places |= {(node.layer, "resid") for node in self.route.receivers}
        places |= {(layer, "out") for start in starts for layer in self._frozen(start)}
        if np.any(self.supply.first_change) or any(None not in s.positions for s in starts):
            later = range(min(start.layer for start in starts), end)
            places |= {(layer, site) for layer in later for site in ("k", "v")}
        hooks = self._cache.keepers(places)
        residual = self.network.forward(self.batch.rows(), hooks, outputs=self.layout.rows)
        return self.network.final_norm(residual)

    @cached_property
    def baseline(self) -> Tensor:
        """[batch, (metric, KL)]"""
        return self.scorer.baseline(self.unedited())[0]

    def live(self, positions: frozenset[Position]) -> tuple[Rows, Rows]:
        """The rows that edits at these positions can change, and those of them that are scored."""
        if positions not in self._live:
            batch = self.batch
            first = np.broadcast_to(self.supply.first_change, batch.size)
            slots = np.array([first if p is None else batch.slots_of(p) for p in positions])
            earliest = np.where(slots < first, batch.width, slots).min(0)
            changed = batch.real & (batch.slots >= earliest[:, None])
            scored = Rows(batch, changed & self.layout.rows.chosen)
            # On the route to the logits all attention is frozen, so no row feeds another.
            rows = scored if self.route.to == "logits" else Rows(batch, changed)
            self._live[positions] = rows, scored
        return self._live[positions]

    def edited(self, hooks: Hooks, start: Start, senders: Collection[Node]) -> Tensor:
        """The final states under `hooks`, which act on `senders`, from `start` on."""
        (rows, scored), first, frozen = self.live(start.positions), start.layer, self._frozen(start)
        if self.route.to == "receivers":
            arrival = self._arrival(hooks, start, senders)
            hooks, first, frozen = self.network.hooks_for([arrival]), arrival.start.layer, range(0)
        layers = range(first, len(self.network.blocks))
        residual = self.network.forward(
            rows, hooks, layers=layers, cache=self._cache, frozen=frozen, outputs=scored
        )
        return scored.put(self.network.final_norm(residual), self.layout.rows, self.scorer.unedited)

    def _arrival(self, hooks: Hooks, start: Start, senders: Collection[Node]) -> Edit:
        """Carry an edit through the MLPs alone, as Wang et al. 2022 do.

        Returns the edit that gives the receivers what then reaches them.
        """
        network, reached, (rows, scored) = self.network, Cache(), self.live(start.positions)
        receivers = [r for r in self.route.receivers if any(network.reaches(s, r) for s in senders)]
        streams: set[Place] = {
            node.place if node.head is None else (node.layer, "resid") for node in receivers
        }
        stretch = range(start.layer, max(layer + (site == "mlp_in") for layer, site in streams))
        hooks = reached.keepers(streams, after=hooks)
        last = scored if stretch.stop == len(network.blocks) else rows
        network.forward(
            rows, hooks, layers=stretch, cache=self._cache, frozen=stretch, outputs=last
        )
        for layer in (layer for layer, site in streams if site == "resid"):
            q, k, v = network.blocks[layer].project(
                reached.at((layer, "resid"), rows), rows.positions
            )
            reached.kept |= {
                (layer, "q"): (q, rows),
                (layer, "k"): (k, rows),
                (layer, "v"): (v, rows),
            }
        return Edit(tuple(receivers), source=lambda place, x, held: reached.at(place, held))


# Gives a shard's baseline [batch, (metric, KL)] and the variants' sums [variant, batch, 2].
Method: TypeAlias = Callable[[Shard, Sequence[Edit], OnProgress], tuple[Tensor, Tensor]]


def exactly(
    shard: Shard, variants: Sequence[Edit], on_progress: OnProgress
) -> tuple[Tensor, Tensor]:
    """Variants that start alike are stacked into passes of even size.

    Nothing in here reads from the device, so a GPU is never left waiting for the host.
    """
    sums, batch, done = shard.baseline.repeat(len(variants), 1, 1), shard.batch, 0
    for start, indices in alike(variants).items():
        rows, scored = shard.live(start.positions)
        # However few rows are rerun, each variant holds a layer's keys and values in full.
        most = shard.budget.variants(batch.size, max(rows.count, batch.size * batch.width // 4))
        for stack in np.array_split(np.array(indices), math.ceil(len(indices) / most)):
            if scored.count:  # or else nothing that is scored can change
                edits = [replace(variants[index], source=shard.supply.source) for index in stack]
                senders = {node for edit in edits for node in edit.nodes}
                hidden = shard.edited(shard.network.hooks_for(edits), start, senders)
                sums.index_copy_(0, send(stack, batch.device), shard.scorer(hidden))
            done += len(stack)
            on_progress(done / len(variants))
    return shard.baseline, sums

"""One shard of examples: run once unedited, and restarted for each edit where it begins to act."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from headscope.engine.changes import ChangedProducts, ChangedReadout, Recording
from headscope.engine.experiment import Experiment, alike
from headscope.engine.layout import Layout
from headscope.engine.loop import Worker
from headscope.engine.progress import OnProgress
from headscope.engine.scoring import Scorer
from headscope.model.devices import send
from headscope.model.edits import Edit, Start
from headscope.model.network import PLAIN, Cache, Hooks, Products
from headscope.model.nodes import HEAD_SITES, Node, Place, Position
from headscope.model.rows import Rows

_LONG_EXAMPLE = 4096


class Shard:
    def __init__(self, worker: Worker, experiment: Experiment, indices: Sequence[int]) -> None:
        self.worker, self.network, self.experiment = worker, worker.network, experiment
        examples, metric = [experiment.examples[index] for index in indices], experiment.metric
        self.feeds_all = experiment.replacement.reads_the_pass(indices)
        self.layout = Layout(examples, metric, self.network.device, self.feeds_all)
        self.batch, self.route = self.layout.batch, experiment.route
        self.scorer = Scorer(worker, self.layout, metric, experiment.with_kl)
        self.supply = experiment.replacement.supply(
            worker, indices, self.layout.rows, experiment.places
        )
        self.products = PLAIN  # of its float32 passes
        self.rounded: set[Edit] = set()  # the variants whose sums came from low precision
        self._low: tuple[torch.dtype, Recording, ChangedReadout | None] | None = None
        self._cache = Cache()
        self._live: dict[frozenset[Position], tuple[Rows, Rows]] = {}

    def _frozen(self, start: Start) -> range:
        """The layers whose heads' outputs an edited pass takes from the unedited one."""
        if self.route.to != "everywhere":
            return range(start.layer, len(self.network.blocks))
        # For one very long example, a layer's attention is rerun: that halves what is kept.
        reuses = not start.before_attention and self.batch.width <= _LONG_EXAMPLE
        return range(start.layer, start.layer + (reuses and self.supply.tap is None))

    def tapped(self, hooks: Hooks) -> Hooks:
        return hooks if self.supply.tap is None else self.supply.tap(hooks, self._cache)

    def unedited(self, products: Products = PLAIN) -> Tensor:
        """The final states of the plain pass, which also fills the cache that edits start from."""
        starts, end = {edit.start for edit in self.experiment.variants}, len(self.network.blocks)
        places: set[Place] = {(start.layer, "resid") for start in starts}
        places |= {(node.layer, "resid") for node in self.route.receivers}
        places |= {(layer, "out") for start in starts for layer in self._frozen(start)}
        if np.any(self.supply.first_change) or any(None not in s.positions for s in starts):
            later = range(min(start.layer for start in starts), end)
            places |= {(layer, site) for layer in later for site in ("k", "v")}
        hooks = self._cache.keepers(places)
        residual = self.network.forward(
            self.batch.rows(), hooks, outputs=self.layout.rows, products=products
        )
        return self.network.final_norm(residual)

    @cached_property
    def baseline(self) -> Tensor:
        """[batch, (metric, KL)]"""
        return self.scorer.baseline(self.unedited(self.products))[0]

    def prepare_rounding(self, dtype: torch.dtype, corrects: bool) -> None:
        """Run the unedited pass so that edited ones can take their products on the change."""
        if self._low is not None:
            return
        first = min(variant.start.layer for variant in self.experiment.variants)
        # Half-precision blocks gain nothing by it, but their float32 unembedding does.
        is_wide = self.network.embedding.dtype == torch.float32
        recording = Recording(first if is_wide else len(self.network.blocks), self.products)
        scorer = self.scorer
        with torch.set_grad_enabled(corrects):
            hidden = self.unedited(recording)
        self._cache.activations = {
            place: (x.detach(), at) for place, (x, at) in self._cache.activations.items()
        }
        readout = ChangedReadout(self.worker, scorer, dtype) if scorer.normalizes else None
        out = None if readout is None else readout.probabilities
        self.baseline = scorer.baseline(hidden.detach(), out=out)[0]
        if corrects:
            recording.add_slopes(hidden, scorer.gradient())
        self._low = dtype, recording, readout

    def rounded_sums(self, hooks: Hooks, start: Start, senders: Collection[Node]) -> Tensor:
        """[variant, batch, (metric, KL)], in low precision."""
        assert self._low is not None
        dtype, recording, readout = self._low
        products = ChangedProducts(self.worker, recording, dtype)
        hidden = self.edited(hooks, start, senders, products)
        sums = self.scorer(hidden) if readout is None else self.scorer(hidden, *readout(hidden))
        sums[..., 0] -= products.rounding
        return sums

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

    def edited(
        self, hooks: Hooks, start: Start, senders: Collection[Node], products: Products = PLAIN
    ) -> Tensor:
        """The final states under `hooks`, which act on `senders`, from `start` on."""
        (rows, scored), first, frozen = self.live(start.positions), start.layer, self._frozen(start)
        if self.route.to == "receivers":
            arrival = self._arrival(hooks, start, senders, products)
            hooks, first, frozen = self.network.hooks_for([arrival]), arrival.start.layer, range(0)
        layers = range(first, len(self.network.blocks))
        residual = self.network.forward(
            rows,
            self.tapped(hooks),
            layers=layers,
            cache=self._cache,
            frozen=frozen,
            outputs=scored,
            products=products,
        )
        return scored.put(self.network.final_norm(residual), self.layout.rows, self.scorer.unedited)

    def _arrival(
        self, hooks: Hooks, start: Start, senders: Collection[Node], products: Products
    ) -> Edit:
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
            rows,
            hooks,
            layers=stretch,
            cache=self._cache,
            frozen=stretch,
            outputs=last,
            products=products,
        )
        for layer in (layer for layer, site in streams if site == "resid"):
            stream = reached.at((layer, "resid"), rows)
            inputs = products.project(network.blocks[layer], layer, stream, rows)
            reached.activations |= {
                (layer, s): (x, rows) for s, x in zip(HEAD_SITES[1:4], inputs, strict=True)
            }
        return Edit(tuple(receivers), source=lambda place, x, held: reached.at(place, held))


# Gives a shard's baseline [batch, (metric, KL)] and the variants' sums [variant, batch, 2].
Method: TypeAlias = Callable[[Shard, Sequence[Edit], OnProgress], tuple[Tensor, Tensor]]


def exactly(
    shard: Shard, variants: Sequence[Edit], on_progress: OnProgress, rounded: bool = False
) -> tuple[Tensor, Tensor]:
    """Variants that start alike are stacked into passes of even size.

    Nothing in here reads from the device, so a GPU is never left waiting for the host.
    """
    sums, batch, done = shard.baseline.repeat(len(variants), 1, 1), shard.batch, 0
    for start, indices in alike(variants).items():
        rows, scored = shard.live(start.positions)
        # However few rows are rerun, each variant holds a layer's keys and values in full.
        tokens = max(rows.count, batch.size * batch.width // 4)
        # Faster products leave a CPU waiting for fresh memory; half-sized passes reuse theirs.
        tokens *= 2 if rounded and batch.device.type == "cpu" else 1
        most = shard.worker.budget.variants(batch.size, tokens)
        for stack in np.array_split(np.array(indices), math.ceil(len(indices) / most)):
            if scored.count:  # or else nothing that is scored can change
                edits = [replace(variants[index], source=shard.supply.source) for index in stack]
                senders = {node for edit in edits for node in edit.nodes}
                hooks = shard.network.hooks_for(edits)
                if rounded:
                    part = shard.rounded_sums(hooks, start, senders)
                else:
                    part = shard.scorer(shard.edited(hooks, start, senders, shard.products))
                sums.index_copy_(0, send(stack, batch.device), part)
            done += len(stack)
            on_progress(done / len(variants))
    return shard.baseline, sums

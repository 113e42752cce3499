"""The unit of work: one shard of examples under one group of variants."""

from collections.abc import Sequence
from functools import cached_property, partial

import numpy as np
import torch
from einops import rearrange
from torch import Tensor

from headscope.engine.experiment import Experiment, Position, Variant, edited_layers, slot_of
from headscope.engine.layout import Layout
from headscope.engine.readout import Readout
from headscope.engine.scoring import Scorer
from headscope.model.devices import send
from headscope.model.network import Cache, Hook, Hooks, Network, Point, Site
from headscope.model.nodes import Head
from headscope.model.rows import Bools, Ints, Rows

_LONG_EXAMPLE = 4096


def shaped_for(site: Site, per_head: Tensor, rows: Rows) -> Tensor:
    """[variant, row, head] → a shape that broadcasts against the activation at `site`."""
    if site == "pattern":
        return rearrange(rows.as_queries(per_head), "v b query head -> v b head query 1")
    return per_head[..., None]


class Shard:
    """Runs some examples unedited once, then restarts each variant where it begins to differ."""

    def __init__(
        self, network: Network, readout: Readout, experiment: Experiment, indices: Sequence[int]
    ) -> None:
        self.network, self.experiment = network, experiment
        self.examples = [experiment.examples[index] for index in indices]
        # Then a pass over this shard sees everything that the means are taken over.
        self.is_reference = experiment.means_from_shard and len(indices) == len(experiment.examples)
        if not self.is_reference:
            experiment.replacement.prepare()
        self.layout = Layout(self.examples, experiment.metric, network.device, self.is_reference)
        self.scorer = Scorer(network, readout, self.layout, experiment.metric, experiment.with_kl)
        self.batch = self.layout.batch
        points = [(layer, experiment.site) for layer in experiment.layers]
        self.supply = experiment.replacement.supply(network, indices, self.layout.rows, points)
        self.wanted = experiment.variants  # a unit may ask for fewer
        self._cache = Cache()
        # For one very long example, a layer's attention is rerun: that halves what is kept.
        is_long = experiment.path is None and self.batch.width > _LONG_EXAMPLE
        self._keeps_outputs = experiment.site == "out" and not is_long
        self._live: dict[Position, tuple[Rows, Rows]] = {}

    def unedited(self) -> Tensor:
        """The final states of the plain pass, which also fills the cache that edits start from."""
        experiment, end = self.experiment, len(self.network.blocks)
        starts = {variant.first_layer for variant in experiment.variants}
        later = range(min(starts), end)
        kept: list[Point] = [(layer, "residual") for layer in starts]
        kept += [(head.layer, "residual") for head, _ in experiment.path or ()]
        if self._keeps_outputs:
            kept += [(layer, "out") for layer in (starts if experiment.path is None else later)]
        by_position = any(variant.position is not None for variant in experiment.variants)
        if by_position or np.any(self.supply.first_change):
            kept += [(layer, site) for layer in later for site in ("k", "v")]
        hooks = self._cache.keepers(kept)
        residual = self.network.forward(self.batch.rows(), hooks, outputs=self.layout.rows)
        return self.network.final_norm(residual)

    @cached_property
    def baseline(self) -> Tensor:
        """[batch, (metric, KL)]"""
        return self.scorer.baseline(self.unedited())[0]

    def slots(self, position: int | str) -> Ints:
        return np.array([slot_of(position, example) for example in self.examples])

    def live(self, position: Position) -> tuple[Rows, Rows]:
        """The rows that an edit at `position` can change, and those of them that are scored."""
        if position not in self._live:
            start = np.broadcast_to(self.supply.first_change, self.batch.size)
            if position is not None:
                start = np.where(
                    self.slots(position) < start, self.batch.width, self.slots(position)
                )
            changed = self.batch.real & (self.batch.slots >= start[:, None])
            scored = Rows(self.batch, changed & self.layout.rows.chosen)
            # On the path to the logits all attention is frozen, so no row feeds another.
            to_logits = self.experiment.path is not None and not self.experiment.path
            self._live[position] = scored if to_logits else Rows(self.batch, changed), scored
        return self._live[position]

    def run(self, variants: Sequence[Variant]) -> Tensor | None:
        """[variant, batch, (metric, KL)], for variants with one first layer and one position.

        None if they can change nothing that is scored.
        """
        position, site = variants[0].position, self.experiment.site
        if not self.live(position)[1].count:
            return None
        hooks: Hooks = {
            (layer, site): partial(self._edit, (layer, site), variants)
            for layer in edited_layers(variants)
        }
        return self.scorer(self.edited(hooks, variants[0].first_layer, position))

    def edited(self, hooks: Hooks, first: int, position: Position) -> Tensor:
        """The final states under `hooks`, which act from the layer `first` on."""
        (rows, scored), path = self.live(position), self.experiment.path
        end = len(self.network.blocks)
        if path:
            hooks, first = self._into_receivers(hooks, first, rows)
            frozen = range(0)
        elif path is not None:
            frozen = range(first, end)
        else:  # an edit of outputs leaves that layer's attention as it was
            frozen = range(first, first + self._keeps_outputs)
        residual = self.network.forward(
            rows, hooks, layers=range(first, end), cache=self._cache, frozen=frozen, outputs=scored
        )
        return scored.put(self.network.final_norm(residual), self.layout.rows, self.scorer.unedited)

    def _into_receivers(self, hooks: Hooks, first: int, rows: Rows) -> tuple[Hooks, int]:
        """Carry an edit through the MLPs alone, as Wang et al. 2022 do.

        Returns hooks that give the receivers what then reaches them, and their first layer.
        """
        path = [(head, site) for head, site in self.experiment.path or () if head.layer > first]
        layers, reached = sorted({head.layer for head, _ in path}), Cache()
        keepers = reached.keepers((layer, "residual") for layer in layers)
        stretch = range(first, layers[-1])
        residual = self.network.forward(
            rows, {**hooks, **keepers}, layers=stretch, cache=self._cache, frozen=stretch
        )
        reached.kept[layers[-1], "residual"] = residual, rows
        inputs: dict[Point, Hook] = {}
        for layer in layers:
            arriving = reached.at((layer, "residual"), rows)
            projected = self.network.blocks[layer].project(arriving, rows)
            for site, values in zip(("q", "k", "v"), projected, strict=True):
                if heads := [head for head, own in path if own == site]:
                    mask = send(self._mask(heads, layer)[:, None], self.network.device)
                    inputs[layer, site] = partial(_receive, mask, values, rows)  # type: ignore[index]
        return inputs, layers[0]

    def _mask(self, heads: Sequence[Head], layer: int) -> Bools:
        numbers = self.network.blocks[layer].attention.head_numbers
        return np.isin(numbers, [head.head for head in heads if head.layer == layer])

    def _edit(self, point: Point, variants: Sequence[Variant], x: Tensor, rows: Rows) -> Tensor:
        (layer, site), position = point, variants[0].position
        heads = np.stack([self._mask(variant.heads, layer) for variant in variants])
        cells = np.ones(rows.count, bool)
        if position is not None:
            cells = rows.slot == self.slots(position)[rows.example]
        mask = shaped_for(site, send(heads[:, None] & cells[:, None], x.device), rows)
        return torch.where(mask, self.supply.at(point, rows).to(x.dtype), x)


def _receive(mask: Tensor, values: Tensor, held: Rows, x: Tensor, rows: Rows) -> Tensor:
    return torch.where(mask, rows.take(values, held), x)

"""Where the values of a sweep's edits come from."""

import copy
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import numpy as np
from torch import Tensor

from headscope.data.examples import Example, Examples, OnDemand, Tokens, digest_of
from headscope.engine.loop import Loop, Worker
from headscope.engine.means import means, means_by_position, part_of_means, position_counts
from headscope.engine.progress import OnProgress, silent
from headscope.errors import HeadscopeError
from headscope.model.attention import pattern_of
from headscope.model.devices import send
from headscope.model.edits import Constant, Source
from headscope.model.network import Cache, Hooks
from headscope.model.nodes import Place
from headscope.model.rows import Batch, Ints, Rows
from headscope.model.templates import ByPosition, by_template

METHODS = ("mean", "zero", "resample")


class Supply(NamedTuple):
    """A replacement, made ready for one shard."""

    source: Source | None
    first_change: Ints | int = 0  # per example: before this cell, replacing changes nothing
    final: Tensor | None = None  # the final normed states of the prompts that supply the values
    # For a source that reads the edited pass's q, k and v: adds the hooks that note them, given
    # the edits' own hooks and the unedited pass's cache.
    tap: Callable[[Hooks, Cache], Hooks] | None = None


class Replacement(ABC):
    has_gap: ClassVar[bool] = False  # whether the values come from prompts that have a metric too

    def for_examples(self, indices: Sequence[int]) -> "Replacement":
        """For an experiment on these examples alone."""
        return self

    def reads_the_pass(self, shard: Sequence[int]) -> bool:
        """Whether the values come from the edited pass itself, which must then feed every token."""
        return False

    @abstractmethod
    def supply(
        self, worker: Worker, shard: Sequence[int], scored: Rows, places: Collection[Place]
    ) -> Supply:
        """Get ready for the examples `shard`, which `scored.batch` holds."""


@dataclass(frozen=True)
class Fixed(Replacement):
    """Values that need no pass: zero, or means that are known."""

    source: Source | None = None

    def supply(
        self, worker: Worker, shard: Sequence[int], scored: Rows, places: Collection[Place]
    ) -> Supply:
        return Supply(self.source)


ZERO = Fixed()


@dataclass(frozen=True)
class Mean(Replacement):
    reference: Sequence[Example]
    # The gates of an estimate change nothing, so if its one shard is the reference, its own pass
    # shows the means.
    in_pass: bool = False

    def prepared(
        self, loop: Loop, places: Collection[Place], on_progress: OnProgress = silent
    ) -> Fixed:
        return Fixed(Constant(means(loop, self.reference, places, on_progress)))

    def reads_the_pass(self, shard: Sequence[int]) -> bool:
        return self.in_pass and len(shard) == len(self.reference)

    def supply(
        self, worker: Worker, shard: Sequence[int], scored: Rows, places: Collection[Place]
    ) -> Supply:
        if not self.reads_the_pass(shard):  # memory ran out, and the shard was split
            return Supply(self.prepared(Loop.here(worker.network, worker.budget), places).source)
        counts = position_counts(scored.batch.prompt_lengths.tolist())

        def source(place: Place, x: Tensor, rows: Rows) -> Tensor:
            return Constant({place: part_of_means(x.detach(), rows, counts)})(place, x, rows)

        return Supply(source)


@dataclass(frozen=True)
class MeanByPosition(Mean):
    """For each position, over the reference examples of the same template."""

    examples: Sequence[Example] = ()  # that the means are for

    def prepared(
        self, loop: Loop, places: Collection[Place], on_progress: OnProgress = silent
    ) -> "_KnownByPosition":
        groups = by_template(self.reference)
        needed = [index for template in by_template(self.examples) for index in groups[template]]
        reference = OnDemand(self.reference.__getitem__, needed)
        source = means_by_position(loop, reference, places, on_progress)
        return _KnownByPosition(source, self.examples)

    def for_examples(self, indices: Sequence[int]) -> Replacement:
        return replace(self, examples=[self.examples[index] for index in indices])

    def reads_the_pass(self, shard: Sequence[int]) -> bool:
        return False


@dataclass(frozen=True)
class _KnownByPosition(Fixed):
    """A part holds only the means of its own templates, since it may be sent far."""

    source: ByPosition
    examples: Sequence[Example] = ()

    def for_examples(self, indices: Sequence[int]) -> Replacement:
        templates = by_template(self.examples[index] for index in indices)
        return Fixed(ByPosition({template: self.source.values[template] for template in templates}))


@dataclass(frozen=True)
class Resample(Replacement):
    reference: Sequence[Example]
    donors: Sequence[int]  # for each example, one of `reference`

    def for_examples(self, indices: Sequence[int]) -> Replacement:
        return Resample([self.reference[self.donors[i]] for i in indices], range(len(indices)))

    def supply(
        self, worker: Worker, shard: Sequence[int], scored: Rows, places: Collection[Place]
    ) -> Supply:
        batch, donated = scored.batch, Cache()
        # A donor's later tokens cannot change its outputs at the positions that are used.
        ends = [max(batch.width, 2)] * len(shard)
        donors = Batch([self.reference[self.donors[index]] for index in shard], batch.device, ends)
        layers = range(max(layer + (site != "resid") for layer, site in places))
        worker.network.forward(donors.rows(), donated.keepers(places), layers=layers)
        lengths = donors.prompt_lengths
        first_row = np.cumsum(lengths) - lengths

        def source(place: Place, x: Tensor, rows: Rows) -> Tensor:
            position = rows.host(batch.positions)
            # A donor that is too short starts over, skipping its first position, the sink.
            wrapped = np.where(position, 1 + (position - 1) % (lengths[rows.example] - 1), 0)
            index = send(first_row[rows.example] + wrapped, batch.device)
            return donated.activations[place][0].index_select(1, index)

        return Supply(source)


class Corrupt(Replacement):
    """Each example's activations on its `corrupt` prompt, followed by the same answers."""

    has_gap: ClassVar[bool] = True

    def supply(
        self, worker: Worker, shard: Sequence[int], scored: Rows, places: Collection[Place]
    ) -> Supply:
        network, batch, donated = worker.network, scored.batch, Cache()
        twin = copy.copy(batch)
        twin.tokens = batch.tokens.copy()
        for tokens, example, end in zip(
            twin.tokens, batch.examples, batch.prompt_lengths, strict=True
        ):
            tokens[:end] = (example.corrupt or ())[:end]
        differs = twin.tokens != batch.tokens
        first_change = np.where(differs.any(1), differs.argmax(1), batch.width)
        # A pattern is remade when it is needed from q and k, which are far smaller.
        needed = [place for place in places if place[1] != "pattern"]
        for layer in (layer for layer, site in places if site == "pattern"):
            needed += [(layer, "q"), (layer, "k")]
        residual = network.forward(twin.rows(), donated.keepers(needed), outputs=scored)

        def source(place: Place, x: Tensor, rows: Rows) -> Tensor:
            layer, site = place
            if site != "pattern":
                return donated.at(place, rows)
            k, everywhere = donated.activations[layer, "k"]
            scoring = network.blocks[layer].attention.scoring
            return pattern_of(donated.at((layer, "q"), rows), everywhere.as_keys(k), rows, scoring)

        return Supply(source, first_change, network.final_norm(residual))


def replacement_for(
    method: str, examples: Examples, reference: Examples, seed: int, by_position: bool = False
) -> Replacement:
    """With `by_position`, `reference` must hold every example's template."""
    if method == "zero":
        return ZERO
    if method == "mean" and by_position:
        return MeanByPosition(reference.items, examples=examples.items)
    if method == "mean":
        return Mean(reference.items)
    if not by_position:
        return Resample(reference.items, choose_donors(examples.prompts, reference.prompts, seed))
    donors, pools = np.zeros(len(examples), np.int64), by_template(reference)
    for template, indices in by_template(examples).items():
        prompts = OnDemand(examples.prompts.__getitem__, indices)
        pool = OnDemand(reference.prompts.__getitem__, pools[template])
        donors[indices] = np.array(pools[template])[choose_donors(prompts, pool, seed)]
    return Resample(reference.items, donors.tolist())


def choose_donors(prompts: Sequence[Tokens], pool: Sequence[Tokens], seed: int) -> list[int]:
    """For each prompt, the index of a different one in `pool`, as long as itself if there is one.

    The draw is a hash of the seed and the tokens, so the order of the examples cannot change it.
    """

    def key(tokens: Tokens) -> tuple[int, bytes]:
        return -len(tokens), digest_of(seed, tokens)[:16]

    index_of = {key(tokens): index for index, tokens in enumerate(pool) if len(tokens) > 1}
    ranked = sorted(index_of)
    rank_of = {itself: rank for rank, itself in enumerate(ranked)}
    donors = []
    for prompt in prompts:
        itself = rank_of.get(key(prompt))
        if len(ranked) - (itself is not None) < 1:
            raise HeadscopeError(
                "resampling takes outputs from another example, and there is none; give two or "
                "more different examples, or --reference, or use --method mean"
            )
        long_enough = bisect_right(ranked, -len(prompt), key=lambda other: other[0])
        draw = int.from_bytes(digest_of(seed, prompt)[16:])
        rank = draw % max(1, long_enough - (itself is not None))
        donors.append(index_of[ranked[rank + (itself is not None and rank >= itself)]])
    return donors

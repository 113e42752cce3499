"""What an edited activation is replaced with."""

import copy
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from headscope.data.examples import Tokens, digest_of
from headscope.errors import HeadscopeError
from headscope.model.attention import pattern_of
from headscope.model.devices import send
from headscope.model.network import Cache, Network, Point, constant_outputs
from headscope.model.rows import Batch, Ints, Rows


class Supply(NamedTuple):
    """A replacement, made ready for one shard."""

    # The values at a point for some rows, shaped to broadcast against the activation there.
    at: Callable[[Point, Rows], Tensor]
    first_change: Ints | int = 0  # per example: before this cell, replacing changes nothing
    final: Tensor | None = None  # the final normed states of the prompts that supply the values


class Replacement(ABC):
    has_gap: ClassVar[bool] = False  # whether the values come from prompts that have a metric too
    mean_of_examples = False

    def prepare(self) -> None:  # noqa: B027
        """Do the work that all shards share."""

    def for_examples(self, indices: Sequence[int]) -> "Replacement":
        """For an experiment on these examples alone, with nothing left to prepare."""
        return self

    @abstractmethod
    def supply(
        self, network: Network, shard: Sequence[int], scored: Rows, points: Sequence[Point]
    ) -> Supply:
        """Get ready for the examples `shard`, which `scored.batch` holds."""


class Zero(Replacement):
    def supply(
        self, network: Network, shard: Sequence[int], scored: Rows, points: Sequence[Point]
    ) -> Supply:
        return Supply(lambda point, rows: torch.zeros((), device=network.device))


class Mean(Replacement):
    """`find_means` gives `head_means`. It is called at most once, and only if they are needed."""

    def __init__(self, find_means: Callable[[], Mapping[int, Tensor]], of_examples: bool) -> None:
        self._find, self.mean_of_examples = find_means, of_examples
        self._found: Mapping[int, Tensor] = {}

    def _means(self) -> Mapping[int, Tensor]:
        self._found = self._found or self._find()
        return self._found

    def supply(
        self, network: Network, shard: Sequence[int], scored: Rows, points: Sequence[Point]
    ) -> Supply:
        return Supply(lambda point, rows: constant_outputs(self._means()[point[0]], rows))

    def prepare(self) -> None:
        self._means()

    def for_examples(self, indices: Sequence[int]) -> Replacement:
        return Mean(partial(dict, self._means()), of_examples=False)


@dataclass(frozen=True)
class _Donated(Replacement):
    donors: Sequence[Tokens]  # one for each example

    def for_examples(self, indices: Sequence[int]) -> Replacement:
        return type(self)([self.donors[index] for index in indices])


class Resample(_Donated):
    def supply(
        self, network: Network, shard: Sequence[int], scored: Rows, points: Sequence[Point]
    ) -> Supply:
        batch, donated = scored.batch, Cache()
        # A donor's later tokens cannot change its outputs at the positions that are used.
        donors = Batch([self.donors[index][: max(batch.width, 2)] for index in shard], batch.device)
        last = max(layer for layer, _ in points)
        network.forward(donors.rows(), donated.keepers(points), layers=range(last + 1))
        lengths = donors.prompt_lengths
        first_row = np.cumsum(lengths) - lengths

        def at(point: Point, rows: Rows) -> Tensor:
            position = rows.host(batch.positions)
            # A donor that is too short starts over, skipping its first position, the sink.
            wrapped = np.where(position, 1 + (position - 1) % (lengths[rows.example] - 1), 0)
            index = send(first_row[rows.example] + wrapped, batch.device)
            return donated.kept[point][0].index_select(1, index)

        return Supply(at)


class Paired(_Donated):
    """Each example's activations on its `corrupt` prompt, followed by the same answers."""

    has_gap: ClassVar[bool] = True

    def supply(
        self, network: Network, shard: Sequence[int], scored: Rows, points: Sequence[Point]
    ) -> Supply:
        batch, donated = scored.batch, Cache()
        other = copy.copy(batch)
        other.tokens = batch.tokens.copy()
        for tokens, index, length in zip(other.tokens, shard, batch.prompt_lengths, strict=True):
            tokens[:length] = self.donors[index][:length]
        differs = other.tokens != batch.tokens
        first_change = np.where(differs.any(1), differs.argmax(1), batch.width)
        needed = list(points)
        if points[0][1] == "pattern":  # remade from q and k when needed, which are far smaller
            needed = [(layer, site) for layer, _ in points for site in ("q", "k")]
        residual = network.forward(other.rows(), donated.keepers(needed), outputs=scored)

        def at(point: Point, rows: Rows) -> Tensor:
            layer, site = point
            if site != "pattern":
                return donated.at(point, rows)
            k, everywhere = donated.kept[layer, "k"]
            scoring = network.blocks[layer].attention.scoring
            return pattern_of(donated.at((layer, "q"), rows), everywhere.as_keys(k), rows, scoring)

        return Supply(at, first_change, network.final_norm(residual))


def choose_donors(prompts: Sequence[Tokens], pool: Sequence[Tokens], seed: int) -> list[int]:
    """For each prompt, the index of a different one in `pool`, as long as itself if there is one.

    The draw is a hash of the seed and the tokens, so the order of the examples cannot change it.
    """

    def key(tokens: Tokens) -> tuple[int, bytes]:
        return -len(tokens), digest_of(seed, tokens)[:16]

    index_of = {key(tokens): index for index, tokens in enumerate(pool) if len(tokens) > 1}
    ranked = sorted(index_of)
    rank_of = {own: rank for rank, own in enumerate(ranked)}
    donors = []
    for prompt in prompts:
        own = rank_of.get(key(prompt))
        if len(ranked) - (own is not None) < 1:
            raise HeadscopeError(
                "resampling takes outputs from another example, and there is none; give two or "
                "more different examples, or --reference, or use --method mean"
            )
        long_enough = bisect_right(ranked, -len(prompt), key=lambda other: other[0])
        draw = int.from_bytes(digest_of(seed, prompt)[16:])
        rank = draw % max(1, long_enough - (own is not None))
        donors.append(index_of[ranked[rank + (own is not None and rank >= own)]])
    return donors

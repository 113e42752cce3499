"""Mean activations over a reference set.

Each is [2, …]: the mean at first positions, and at all other real ones. The first position is the
attention sink, and far from the rest; one mean for both would damage it in every example.
"""

import itertools
from collections.abc import Collection, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from headscope.data.examples import Example
from headscope.engine.batching import in_shards
from headscope.engine.intervals import Floats
from headscope.engine.loop import Arrays, Loop, Unit, Worker
from headscope.engine.progress import OnProgress, silent
from headscope.errors import HeadscopeError
from headscope.model.devices import fetch, send
from headscope.model.nodes import Place
from headscope.model.rows import Batch, Rows

_SHARDS_PER_UNIT = 8


def position_counts(lengths: Sequence[int]) -> tuple[int, int]:
    if sum(lengths) == len(lengths):
        raise HeadscopeError("the reference set has no token past the first; give longer text")
    return len(lengths), sum(lengths) - len(lengths)


def part_of_means(x: Tensor, rows: Rows, counts: tuple[int, int]) -> Tensor:
    """These prompts' part of the means over so many positions of each kind."""
    first = rows.host(rows.batch.positions) == 0
    others = ~first & (rows.host(rows.batch.branch) == 0)
    shares = np.stack([first / counts[0], others / counts[1]]).astype(np.float32)
    return torch.einsum("kr,r...->k...", send(shares, x.device), x[0].float())


def _key(place: Place) -> str:
    return str(place[0]) if place[1] == "out" else f"{place[1]}{place[0]}"


def _unit(
    examples: Sequence[Example],
    places: Collection[Place],
    counts: tuple[int, int],
    worker: Worker,
    on_progress: OnProgress,
) -> Arrays:
    parts: dict[Place, Tensor] = {}

    def note(place: Place, x: Tensor, rows: Rows) -> Tensor:
        parts[place] = part_of_means(x, rows, counts)
        return x

    hooks = {place: partial(note, place) for place in places}
    layers = range(max(layer + (site != "resid") for layer, site in places))
    totals: Arrays = {}
    for shard, attempt in in_shards([len(e.tokens) for e in examples], worker.budget):
        with attempt, torch.no_grad():
            rows = Batch([examples[index] for index in shard], worker.network.device).rows()
            worker.network.forward(rows, hooks, layers=layers)
            totals = {_key(p): totals.get(_key(p), 0) + fetch(parts[p]) for p in places}
    return totals


def means(
    loop: Loop,
    examples: Sequence[Example],
    places: Collection[Place],
    on_progress: OnProgress = silent,
) -> dict[Place, Tensor]:
    """The units' parts are added in float64, where their order hardly matters."""
    lengths = [len(example.tokens) for example in examples]
    shards, counts = loop.plan.shards(lengths), position_counts(lengths)
    units = {
        f"means-{start // _SHARDS_PER_UNIT}": shards[start : start + _SHARDS_PER_UNIT]
        for start in range(0, len(shards), _SHARDS_PER_UNIT)
    }

    def make(name: str) -> Unit:
        return partial(_unit, [examples[i] for i in itertools.chain(*units[name])], places, counts)

    totals: dict[Place, Floats] = {}
    for parts in loop.run({name: len(unit) for name, unit in units.items()}, make, on_progress):
        totals = {place: totals.get(place, 0) + parts[_key(place)] for place in places}
    device = loop.worker.network.device
    return {place: send(total.astype(np.float32), device) for place, total in totals.items()}

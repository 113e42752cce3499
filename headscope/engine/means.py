"""Mean activations over a reference set: pooled, or for each position of each template.

A pooled one is [2, …]: the mean at first positions, and at all other real ones. The first position
is the attention sink, and far from the rest; one mean for both would damage it in every example.
"""

import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import TypeAlias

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
from headscope.model.templates import ByPosition, Template, by_template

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


# Gives a shard's part of some means. Their labels begin the names of a unit's arrays.
Reduce: TypeAlias = Callable[[Tensor, Rows], Mapping[str, Tensor]]


def _pooled(counts: tuple[int, int], x: Tensor, rows: Rows) -> dict[str, Tensor]:
    return {"": part_of_means(x, rows, counts)}


def _by_position(
    templates: Mapping[Template, tuple[int, int]], x: Tensor, rows: Rows
) -> dict[str, Tensor]:
    """`templates` gives each one's number, and how many examples it has in all."""
    grid, parts = rows.as_keys(x.float())[0], {}
    for template, indices in by_template(rows.batch.examples).items():
        number, count = templates[template]
        members = grid.index_select(0, send(np.array(indices), x.device))
        parts[f"{number}:"] = members[:, : template.length].sum(0) / count
    return parts


def _unit(
    examples: Sequence[Example],
    places: Collection[Place],
    reduce: Reduce,
    worker: Worker,
    on_progress: OnProgress,
) -> Arrays:
    parts: dict[str, Tensor] = {}

    def note(place: Place, x: Tensor, rows: Rows) -> Tensor:
        parts.update({label + _key(place): part for label, part in reduce(x, rows).items()})
        return x

    hooks = {place: partial(note, place) for place in places}
    layers = range(max(layer + (site != "resid") for layer, site in places))
    totals: Arrays = {}
    for shard, attempt in in_shards([len(e.tokens) for e in examples], worker.budget):
        with attempt, torch.no_grad():
            parts.clear()
            rows = Batch([examples[index] for index in shard], worker.network.device).rows()
            worker.network.forward(rows, hooks, layers=layers)
            totals |= {name: totals.get(name, 0) + fetch(part) for name, part in parts.items()}
    return totals


def _totals(
    loop: Loop,
    examples: Sequence[Example],
    places: Collection[Place],
    reduce: Reduce,
    on_progress: OnProgress,
) -> dict[str, Tensor]:
    """The units' parts are added in float64, where their order hardly matters."""
    shards = loop.plan.shards([len(example.tokens) for example in examples])
    units = {
        f"means-{start // _SHARDS_PER_UNIT}": shards[start : start + _SHARDS_PER_UNIT]
        for start in range(0, len(shards), _SHARDS_PER_UNIT)
    }

    def make(name: str) -> Unit:
        return partial(_unit, [examples[i] for i in itertools.chain(*units[name])], places, reduce)

    totals: dict[str, Floats] = {}
    for parts in loop.run({name: len(unit) for name, unit in units.items()}, make, on_progress):
        totals |= {name: totals.get(name, 0) + part for name, part in parts.items()}
    device = loop.worker.network.device
    return {name: send(totals.pop(name).astype(np.float32), device) for name in list(totals)}


def means(
    loop: Loop,
    examples: Sequence[Example],
    places: Collection[Place],
    on_progress: OnProgress = silent,
) -> dict[Place, Tensor]:
    counts = position_counts([len(example.tokens) for example in examples])
    totals = _totals(loop, examples, places, partial(_pooled, counts), on_progress)
    return {place: totals[_key(place)] for place in places}


def means_by_position(
    loop: Loop,
    examples: Sequence[Example],
    places: Collection[Place],
    on_progress: OnProgress = silent,
) -> ByPosition:
    groups = by_template(examples)
    templates = {template: (i, len(groups[template])) for i, template in enumerate(groups)}
    totals = _totals(loop, examples, places, partial(_by_position, templates), on_progress)
    return ByPosition(
        {
            template: {place: totals[f"{number}:{_key(place)}"] for place in places}
            for number, template in enumerate(groups)
        }
    )

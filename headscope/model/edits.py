"""The one way to change an activation: x ← keep · x + (1 − keep) · source.

Ablating and patching keep 0, and so does steering, whose source is x plus a vector. Scaling keeps
its factor. A gate keeps 1, and asks for the gradient there.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from einops import rearrange
from torch import Tensor

from headscope.model.devices import send
from headscope.model.nodes import HEAD_SITES, Node, Place, Position
from headscope.model.rows import Rows

# Gets the activation at a place and the rows it holds; gives values that broadcast against it.
Source: TypeAlias = Callable[[Place, Tensor, Rows], Tensor]


@dataclass(frozen=True, eq=False)
class Constant:
    """A source with one value for the first position, and one for all others."""

    values: Mapping[Place, Tensor]  # [2, …]

    def __call__(self, place: Place, x: Tensor, rows: Rows) -> Tensor:
        return self.values[place].index_select(0, rows.positions.clamp(max=1))[None]


@dataclass(frozen=True, eq=False)
class Shifted:
    """A source that is the activation itself, plus a vector."""

    values: Mapping[Place, Tensor]  # [d_model], or [head, d_head]

    def __call__(self, place: Place, x: Tensor, rows: Rows) -> Tensor:
        return x + self.values[place]


class Start(NamedTuple):
    """Where an edit begins to act. Edits that agree in this can share a pass."""

    layer: int
    before_attention: bool
    positions: frozenset[Position]


@dataclass(frozen=True, eq=False)
class Edit:
    nodes: tuple[Node, ...]
    keep: float | Tensor = 0.0  # a tensor broadcasts against [batch, pos, head]
    source: Source | None = None  # None is zero
    spared: tuple[Node, ...] = ()  # these stay as they are, although `nodes` covers them

    @cached_property
    def places(self) -> dict[Place, list[Node]]:
        places: dict[Place, list[Node]] = {}
        for node in self.nodes:
            places.setdefault(node.place, []).append(node)
        return places

    @cached_property
    def start(self) -> Start:
        first = min(self.nodes, key=lambda node: node.order)
        positions = frozenset(node.position for node in self.nodes)
        return Start(first.layer, first.site not in ("out", "attn", "mlp"), positions)


def keep_of(edits: Sequence[Edit], place: Place, heads: Sequence[int], rows: Rows) -> Tensor:
    """[edit, row, head]: what each keeps at a place, whose layer has the heads `heads`.

    The last axis is 1 outside the heads' own sites.
    """
    width, batch = len(heads) if place[1] in HEAD_SITES else 1, rows.batch
    chosen = np.zeros((len(edits), rows.count, width), bool)
    for mask, edit in zip(chosen, edits, strict=True):
        spared = [node for node in edit.spared if node.place == place]
        for nodes, is_edited in ((edit.places.get(place, []), True), (spared, False)):
            for node in nodes:
                cells = slice(None) if node.position is None else rows.at(node.position)
                mask[cells, slice(None) if node.head is None else heads.index(node.head)] = (
                    is_edited
                )
    if isinstance(gate := edits[0].keep, Tensor):
        keep = gate.expand(batch.size, batch.width, width).flatten(0, 1).index_select(0, rows.cells)
    else:
        keep = send(np.array([[[edit.keep]] for edit in edits], np.float32), batch.device)
    return torch.where(send(chosen, batch.device), keep, 1.0)


def apply(
    edits: Sequence[Edit], place: Place, heads: Sequence[int], x: Tensor, rows: Rows
) -> Tensor:
    """`x` under each edit, along the variant axis. They share the first one's source."""
    keep, source = keep_of(edits, place, heads, rows), edits[0].source
    if place[1] == "pattern":
        keep = rearrange(rows.as_queries(keep), "v batch query head -> v batch head query 1")
    elif place[1] in HEAD_SITES:
        keep = keep[..., None]
    if source is None:
        return (keep * x).to(x.dtype)
    return torch.lerp(source(place, x, rows).float(), x.float(), keep).to(x.dtype)

"""Which earlier heads feed a head's queries, keys or values? (Elhage et al. 2021)"""

import itertools
from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from headscope.errors import HeadscopeError
from headscope.front.model import Model
from headscope.model.devices import fetch
from headscope.model.factored import Factored, triangular
from headscope.model.network import Site
from headscope.model.nodes import Head, HeadsLike, parse_receivers
from headscope.results.rows import head_columns

_READERS_AT_ONCE = 9  # one wide product is much faster than as many thin ones


def choose_receivers(model: Model, into: HeadsLike) -> list[tuple[Head, Site]]:
    """`5.5:k`, `5.5` for all three inputs, `all`, or `all:k`."""
    if isinstance(into, str) and into.lower().partition(":")[0] == "all":
        into = [head + into[3:] for head in model.heads]
    receivers = parse_receivers(into, every_site=True)
    model.select(heads=[head for head, _ in receivers])
    return receivers


def _unit(matrix: Tensor) -> Tensor:
    return matrix / matrix.square().sum().sqrt()


def _writer(model: Model, name: Head, raw: bool) -> Tensor:
    """[d_head, d_model], with the norm of OV @ X for any X, and scaled to norm 1."""
    ov = model.head(name, raw=raw).ov
    written = ov.right if raw else model.network.final_norm.visible_part(ov.right)
    return _unit(triangular(ov.left) @ written)


def _reader(model: Model, name: Head, site: str, raw: bool, distance: int) -> Tensor:
    """[d_model, d_head], likewise for X @ the circuit that reads at `site`."""
    head = model.head(name, raw=raw)
    circuit: Factored = head.ov if site == "v" else head.qk(distance)
    circuit = circuit.T if site == "k" else circuit
    right = circuit.right
    if site == "v" and not raw:
        right = model.network.final_norm.visible_part(right)
    return _unit(circuit.left @ triangular(right.T).T)


@torch.no_grad()
def composition(
    model: Model,
    senders: Sequence[Head],
    receivers: Sequence[tuple[Head, str]],
    raw: bool,
    distance: int = 0,
) -> pd.DataFrame:
    """‖OV · circuit‖ / (‖OV‖ ‖circuit‖) for each receiver and each sender in an earlier layer."""
    last = max(head.layer for head, _ in receivers)
    senders = sorted(head for head in senders if head.layer < last)
    if not senders:
        raise HeadscopeError(
            f"no selected head comes before layer {last}, so none can feed it; name a later head"
        )
    # Filled in place: small results kept between large temporaries would fragment the heap.
    first = _writer(model, senders[0], raw)
    writers = first.new_empty(len(senders), *first.shape)
    for writer, head in zip(writers, senders, strict=True):
        writer.copy_(_writer(model, head, raw))
    counts = [sum(sender.layer < head.layer for sender in senders) for head, _ in receivers]
    scores = first.new_empty(sum(counts))
    places = zip(receivers, scores.split(counts), strict=True)
    for count, alike in itertools.groupby(places, key=lambda place: len(place[1])):
        while count and (some := list(itertools.islice(alike, _READERS_AT_ONCE))):
            readers = torch.cat(
                [_reader(model, *receiver, raw, distance) for receiver, _ in some], 1
            )
            squares = (writers[:count] @ readers).square_().sum(1).view(count, len(some), -1)
            for (_, own), found in zip(some, squares.sum(-1).sqrt().T, strict=True):
                own.copy_(found)
    rows = pd.DataFrame(head_columns([sender for count in counts for sender in senders[:count]]))
    rows["into"] = np.repeat([f"{head}:{site}" for head, site in receivers], counts)
    # The root mean square of the score when the two circuits are turned at random.
    rows = rows.assign(score=fetch(scores), chance=1 / np.sqrt(model.d_model))
    return rows.assign(distance=distance) if model.is_rotary else rows


def strongest_feeders(
    model: Model, heads: Sequence[Head], candidates: Sequence[Head]
) -> pd.DataFrame:
    """For each head, the earlier candidate with the highest composition into its keys."""
    rows = []
    for head in heads:
        found: tuple[str | None, float, float] = None, np.nan, np.nan
        if any(candidate.layer < head.layer for candidate in candidates):
            best = composition(model, candidates, [(head, "k")], raw=False).nlargest(1, "score")
            layer, number, _, score, chance = best.to_numpy()[0, :5]
            found = str(Head(layer, number)), score, chance
        rows.append((head.layer, head.head, *found))
    table = pd.DataFrame(rows, columns=["layer", "head", "fed_by", "score", "chance"])
    return table.assign(distance=0) if model.is_rotary else table

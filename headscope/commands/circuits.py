"""What do a head's weights say, before any text is run?"""

import math
from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from typing import Any, Unpack

import pandas as pd
import torch

from headscope.commands import composition
from headscope.commands.request import ModelLike, ModelOptions, Request
from headscope.errors import HeadscopeError, require_choice, require_count, warn
from headscope.front.model import Model
from headscope.front.record import RunRecord
from headscope.model.nodes import Head, HeadsLike, parse_heads
from headscope.model.vocabulary import EMBEDDINGS, TokenLike
from headscope.results.circuits import Circuits, Composition
from headscope.results.rows import head_columns

_TOKENS_LISTED = 10
_WRITES_AT_ONCE = 256


def circuits(
    model: ModelLike,
    *,
    into: HeadsLike | None = None,
    raw: bool = False,
    token: TokenLike | None = None,
    directions: int = 0,
    embedding: str = "extended",
    distance: int = 0,
    **options: Unpack[ModelOptions],
) -> Circuits | Composition:
    """Describe heads' QK and OV circuits, from the weights alone.

    Args:
        into: rank the earlier heads that feed an input: `"5.5:k"`, `"5.5"` for q, k and v, or
            `"all"` for every pair. `layer` and `heads` then choose the earlier heads.
        raw: leave the norms out.
        token: list what this token looks for, promotes and suppresses in each head.
        directions: list the tokens at this many top singular directions.
        embedding: for those lists: `extended` by the first MLP, or `plain`.
        distance: with rotary positions, how far the key lies before the query in QK circuits.
    """
    require_choice("embedding", embedding, EMBEDDINGS)
    directions = require_count("--directions", directions, least=0)
    distance = require_count("--distance", distance, least=0)
    if into is not None and (token is not None or directions):
        raise HeadscopeError("--into ranks pairs of heads; use --token and --directions without it")
    request = Request("circuits", model, None, options, ModelOptions)
    loaded, heads = request.model, request.heads
    if any(edit["edit"] != "replace" for edit in loaded.edits):
        warn("circuits reads the weights, which a view leaves alone; save the view and load that")
    if token is not None and not isinstance(token, str):
        token = loaded.vocabulary.id_of(token)
    settings: dict[str, Any] = {
        "raw": bool(raw),
        "token": token,
        "directions": directions,
        "embedding": embedding,
        "distance": distance,
    }
    if distance and not loaded.is_rotary:
        warn("--distance has no effect here; it goes with models that have rotary positions")
    if into is None:
        run = request.record(None, into=None, **settings)
        run["held_fixed"] = held_fixed(loaded, heads, distance)
        return request.deliver(_summarize(loaded, heads, **settings, run=run))
    receivers = composition.choose_receivers(loaded, into)
    run = request.record(
        None, into=into if isinstance(into, str) else ",".join(map(str, receivers)), **settings
    )
    run["held_fixed"] = held_fixed(loaded, [receiver.name for receiver in receivers], distance)
    rows = composition.composition(loaded, heads, receivers, raw, distance)
    return request.deliver(Composition(run, None, rows, {}))


def held_fixed(model: Model, heads: HeadsLike, distance: int = 0) -> list[str]:
    """What these heads' circuits leave out, since it depends on the text."""
    blocks = {head.layer: model.network.blocks[head.layer] for head in parse_heads(heads)}
    block, held = next(iter(blocks.values())), []
    if block.attention.qk_norms is not None:
        span = "across a layer's heads" if block.attention.norms_span_heads else "in each head"
        held.append(f"the divisors of the norms on q and k, taken {span}, count as 1 in QK")
    if block.attention.scoring.cap is not None:
        held.append("QK is before the soft cap on scores")
    if block.after_attention is not None:
        held.append("the divisor of the norm after attention counts as 1 in OV")
    rotary = block.attention.rotary
    if rotary is not None and rotary.long_frequencies is not None:
        size = "over" if distance >= rotary.short_length else "up to"
        held.append(f"QK turns as in a text of {size} {rotary.short_length:,} tokens (LongRoPE)")
    unturned = [str(layer) for layer, x in blocks.items() if x.attention.rotary is None]
    if unturned and model.is_rotary:
        held.append(f"QK is the same at any distance in the unturned layers {', '.join(unturned)}")
    return held


@torch.no_grad()
def _summarize(
    model: Model,
    heads: Sequence[Head],
    *,
    raw: bool,
    token: TokenLike | None,
    directions: int,
    embedding: str,
    distance: int,
    run: RunRecord,
) -> Circuits:
    rows, tokens, singular, has_logits = [], [], [], model.network.has_logits
    for name in heads:
        head, place = model.head(name, raw=raw), {"layer": name.layer, "head": name.head}
        qk, ov = head.qk(distance), head.ov
        if token is not None:
            for view in (qk.looks_for, *[ov.promotes, ov.suppresses] * has_logits):
                listed = view(token, _TOKENS_LISTED, embedding=embedding)
                tokens.append(_labelled(listed, **place, view=view.__name__))
        for label, circuit in (("qk", qk), *[("ov", ov)] * has_logits) if directions else ():
            listed = circuit.singular_tokens(directions, _TOKENS_LISTED, embedding=embedding)
            singular.append(_labelled(listed, **place, circuit=label))
        rows.append(
            {
                "copying": ov.copying(embedding="extended") if has_logits else math.nan,
                "copying_plain": ov.copying(embedding="plain") if has_logits else math.nan,
                "qk_norm": qk.norm(),
                "qk_rank": qk.effective_rank(),
                "ov_norm": ov.norm(),
                "ov_rank": ov.effective_rank(),
            }
        )
    parts = {"tokens": tokens, "directions": singular}
    tables = {
        name: pd.concat(listed, ignore_index=True) for name, listed in parts.items() if listed
    }
    return Circuits(run, None, _labelled(pd.DataFrame(rows), **head_columns(heads)), tables)


def _labelled(table: pd.DataFrame, **labels: Any) -> pd.DataFrame:
    return table.assign(**labels)[[*labels, *table.columns]]


@torch.no_grad()
def moved_tokens(
    model: Model, sources: Mapping[Head, Sequence[int]], count: int
) -> dict[Head, list[tuple[int, list[int], list[int]]]]:
    """`ov.promotes` and `ov.suppresses` for many heads and source tokens at once, as ids."""
    pairs = [(head, token) for head, tokens in sources.items() for token in tokens]
    listed: dict[Head, list[tuple[int, list[int], list[int]]]] = {head: [] for head in sources}
    vocabulary, circuit = model.vocabulary, lru_cache(1)(lambda head: model.head(head).ov)
    read = cache(lambda token, kind: vocabulary.source(token, kind, raw=False))
    for start in range(0, len(pairs), _WRITES_AT_ONCE):
        some = pairs[start : start + _WRITES_AT_ONCE]
        inputs = (read(token, vocabulary.embedding_for(h.layer, "extended")) for h, token in some)
        writes = [
            x @ circuit(h).left @ circuit(h).right for x, (h, _) in zip(inputs, some, strict=True)
        ]
        logits = vocabulary.written_by(torch.stack(writes, 1), raw=False).T
        ends = (
            logits.topk(min(count, logits.shape[1]), largest=up).indices.tolist()
            for up in (True, False)
        )
        for (head, token), promoted, suppressed in zip(some, *ends, strict=True):
            listed[head].append((token, promoted, suppressed))
    return listed

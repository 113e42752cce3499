"""What do a head's weights say, before any text is run?"""

from collections.abc import Mapping, Sequence
from functools import cache, lru_cache
from typing import Any

import pandas as pd
import torch

from headscope.front.model import Model
from headscope.model.nodes import Head
from headscope.model.vocabulary import TokenLike
from headscope.results.circuits import Circuits
from headscope.results.rows import head_columns

_TOKENS_LISTED = 10
_WRITES_AT_ONCE = 256


@torch.no_grad()
def summarize(
    model: Model,
    heads: Sequence[Head],
    *,
    raw: bool,
    token: TokenLike | None,
    directions: int,
    embedding: str,
    distance: int,
    run: dict[str, Any],
) -> Circuits:
    rows, tokens, singular = [], [], []
    for name in heads:
        head, place = model.head(name, raw=raw), {"layer": name.layer, "head": name.head}
        qk, ov = head.qk(distance), head.ov
        if token is not None:
            for view in (qk.looks_for, ov.promotes, ov.suppresses):
                found = view(token, _TOKENS_LISTED, embedding=embedding)
                tokens.append(_labelled(found, **place, view=view.__name__))
        for label, circuit in (("qk", qk), ("ov", ov)) if directions else ():
            found = circuit.singular_tokens(directions, _TOKENS_LISTED, embedding=embedding)
            singular.append(_labelled(found, **place, circuit=label))
        rows.append(
            {
                "copying": ov.copying(embedding="extended"),
                "copying_plain": ov.copying(embedding="plain"),
                "qk_norm": qk.norm(),
                "qk_rank": qk.effective_rank(),
                "ov_norm": ov.norm(),
                "ov_rank": ov.effective_rank(),
            }
        )
    parts = {"tokens": tokens, "directions": singular}
    tables = {name: pd.concat(found, ignore_index=True) for name, found in parts.items() if found}
    return Circuits(run, None, _labelled(pd.DataFrame(rows), **head_columns(heads)), tables)


def _labelled(table: pd.DataFrame, **labels: Any) -> pd.DataFrame:
    return table.assign(**labels)[[*labels, *table.columns]]


@torch.no_grad()
def moved_tokens(
    model: Model, sources: Mapping[Head, Sequence[int]], count: int
) -> dict[Head, list[tuple[int, list[int], list[int]]]]:
    """`ov.promotes` and `ov.suppresses` for many heads and source tokens at once, as ids."""
    pairs = [(head, token) for head, tokens in sources.items() for token in tokens]
    found: dict[Head, list[tuple[int, list[int], list[int]]]] = {head: [] for head in sources}
    vocabulary, circuit = model.vocabulary, lru_cache(1)(lambda head: model.head(head).ov)
    read = cache(lambda token, kind: vocabulary.source(token, kind, raw=False))
    for start in range(0, len(pairs), _WRITES_AT_ONCE):
        own = pairs[start : start + _WRITES_AT_ONCE]
        inputs = (read(token, vocabulary.embedding_for(h.layer, "extended")) for h, token in own)
        writes = [
            x @ circuit(h).left @ circuit(h).right for x, (h, _) in zip(inputs, own, strict=True)
        ]
        logits = vocabulary.written_by(torch.stack(writes, 1), raw=False).T
        ends = (
            logits.topk(min(count, logits.shape[1]), largest=up).indices.tolist()
            for up in (True, False)
        )
        for (head, token), promoted, suppressed in zip(own, *ends, strict=True):
            found[head].append((token, promoted, suppressed))
    return found

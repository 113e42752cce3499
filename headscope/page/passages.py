"""Where in a text does each head write most strongly?"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from einops import einsum
from torch import Tensor

from headscope.data.examples import Example, Tokens
from headscope.engine.batching import Budget, in_shards
from headscope.front.model import Model
from headscope.model.devices import fetch
from headscope.model.network import Hooks
from headscope.model.nodes import Head
from headscope.model.rows import Batch, Rows
from headscope.page.text import around

_COUNT, _BEFORE, _AFTER = 3, 12, 3


class Passage(NamedTuple):
    norm: float
    before: str
    token: str
    after: str


@torch.no_grad()
def strongest_passages(
    model: Model, examples: Sequence[Example], heads: Sequence[Head], budget: Budget
) -> dict[Head, list[Passage]]:
    """By the norm of the head's write; one position an example, and never the first."""
    network, layers = model.network, sorted({head.layer for head in heads})

    prompts = [example.tokens for example in examples]
    peaks: dict[int, Tensor] = {}

    def note(layer: int, outputs: Tensor, rows: Rows) -> Tensor:
        block, z = network.blocks[layer], outputs[0].float()
        gram = block.writers @ block.writers.mT
        squares = (einsum(z, gram, "row head d, head d e -> row head e") * z).sum(-1)
        norms = squares.clamp(min=0).sqrt() / block.divisor(z)[:, None]
        best = rows.as_queries((norms * (rows.positions > 0)[:, None])[None])[0].max(1)
        peaks[layer] = torch.stack([best.values, best.indices.float()])
        return outputs

    hooks: Hooks = {(layer, "out"): partial(note, layer) for layer in layers}
    strongest = np.zeros((2, len(heads), len(prompts)))
    for shard, attempt in in_shards([*map(len, prompts)], budget):
        with attempt:
            rows = Batch([examples[index] for index in shard], network.device).rows()
            network.forward(rows, hooks, layers=range(layers[-1] + 1))
            parts = [peaks[head.layer][..., network.index_of(head)] for head in heads]
            strongest[..., shard] = fetch(torch.stack(parts, 1))

    def passage(norm: float, place: int, tokens: Tokens) -> Passage:
        text = model.tokenizer.without_start(tokens)
        place = max(0, place - len(tokens) + len(text))
        return Passage(round(norm, 3), *around(model.tokenizer, text, place, _BEFORE, _AFTER))

    return {
        head: [
            passage(float(norms[index]), int(places[index]), prompts[index])
            for index in np.argsort(-norms, kind="stable")[:_COUNT]
        ]
        for head, norms, places in zip(heads, *strongest, strict=True)
    }

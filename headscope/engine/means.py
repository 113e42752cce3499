"""Each head's mean output over a reference set."""

from collections.abc import Collection, Sequence
from functools import partial

import numpy as np
from einops import einsum
from torch import Tensor

from headscope.data.examples import Tokens
from headscope.engine.batching import Budget, in_shards
from headscope.errors import HeadscopeError
from headscope.model.devices import send
from headscope.model.network import Hooks, Network
from headscope.model.rows import Batch, Rows


def position_sums(outputs: Tensor, rows: Rows, n_first: int, n_others: int) -> Tensor:
    """[2, head, d_head]: these prompts' part of the means over so many positions of each kind."""
    first = rows.host(rows.batch.positions) == 0
    others = ~first & (rows.host(rows.batch.branch) == 0)
    shares = np.stack([first / n_first, others / max(n_others, 1)]).astype(np.float32)
    return einsum(send(shares, outputs.device), outputs[0].float(), "kind row, row h d -> kind h d")


def head_means(
    network: Network,
    prompts: Sequence[Tokens],
    layers: Collection[int],
    budget: Budget,
    counts: tuple[int, int] | None = None,
) -> dict[int, Tensor]:
    """Per layer, [2, head, d_head]: the mean at first positions, and at all other real ones.

    The first position is the attention sink, and far from the rest; one mean for both would
    damage it in every example. With the `counts` of both kinds of position in a larger set,
    this gives these prompts' part of its means.
    """
    lengths = [len(prompt) for prompt in prompts]
    firsts, others = counts or (len(lengths), sum(lengths) - len(lengths))
    if not others:
        raise HeadscopeError("the reference set has no token past the first; give longer text")

    def shard_sums(shard: list[int]) -> dict[int, Tensor]:
        sums = {}

        def add_up(layer: int, outputs: Tensor, rows: Rows) -> Tensor:
            sums[layer] = position_sums(outputs, rows, firsts, others)
            return outputs

        rows = Batch([prompts[index] for index in shard], network.device).rows()
        hooks: Hooks = {(layer, "out"): partial(add_up, layer) for layer in layers}
        network.forward(rows, hooks, layers=range(max(layers) + 1))
        return sums

    means: dict[int, Tensor] = {}
    for _, sums in in_shards(lengths, budget, shard_sums):
        means = {layer: means.get(layer, 0) + part for layer, part in sums.items()}
    return means

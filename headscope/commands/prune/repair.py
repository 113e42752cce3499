"""Cutting heads out of a network, and making up for them."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from headscope.data.examples import Tokens
from headscope.engine.batching import Budget, in_shards
from headscope.engine.progress import OnProgress, silent
from headscope.errors import HeadscopeError
from headscope.model.devices import in_units, room_for_weights
from headscope.model.layers import Linear, Norm
from headscope.model.network import Block, Network, normed
from headscope.model.nodes import Head
from headscope.model.rows import Batch, Rows

# Times features per token, so that a fit on little data stays near the trained weights.
HEADS_RIDGE, _MLP_RIDGE = 0.1, 6.0
_GRAM_BLOCK = 384
_KEPT_BYTES = 400 << 20


def cut(network: Network, heads: Collection[Head]) -> Network:
    layers = {}
    for layer in {head.layer for head in heads}:
        attention = network.blocks[layer].attention
        kept = [number for number in attention.head_numbers if Head(layer, number) not in heads]
        layers[layer] = attention.keeping(kept)
    return network.with_attention(layers)


def _rounded(x: Tensor, like: Tensor, storage: torch.dtype) -> Tensor:
    """What is measured must be what is saved."""
    return x.to(storage).to(like.dtype)


def with_means(
    network: Network, heads: Collection[Head], means: Mapping[int, Tensor], storage: torch.dtype
) -> Network:
    """A bias is the same everywhere, so the first position gets the others' mean too."""
    smaller, layers = cut(network, heads), {}
    for layer in {head.layer for head in heads}:
        whole, left = network.blocks[layer].attention, smaller.blocks[layer].attention
        bias = whole.out.bias.float()
        for index in (network.index_of(head) for head in heads if head.layer == layer):
            bias = bias + means[layer][1, index] @ whole.W_O[index].float()
        out = Linear(left.out.weight, _rounded(bias, whole.out.bias, storage))
        layers[layer] = replace(left, out=out)
    return smaller.with_attention(layers)


def check_refit_fits(network: Network, n_tokens: int) -> None:
    """The full refit comes last, and holds one layer's activations on every token."""
    d_mlp = len(network.blocks[0].mlp.down.weight)
    needed = 4 * (n_tokens * (d_mlp + 7 * network.d_model) + 2 * d_mlp**2)
    if needed > (room := room_for_weights(network.device)):
        raise HeadscopeError(
            f"a refit on {n_tokens:,} tokens needs about {in_units(needed)}, and {network.device} "
            f"has {in_units(room)} free; lower --tokens, or use --repair mean"
        )


def regularized(gram: Tensor, ridge: float, n_tokens: int) -> Tensor:
    """In place. Each feature's penalty is halfway between its own variance and the average."""
    variances = gram.diagonal()
    share = max(ridge * len(gram) / n_tokens, 1e-3)  # the floor keeps float32 well conditioned
    variances += share * (variances + variances.mean()) / 2 + 1e-12
    return gram


def _regression(
    features: Sequence[Tensor],
    errors: Sequence[Tensor],
    weights: Sequence[Tensor],
    ridge: float,
    intercept: bool,
) -> Linear:
    """The weighted ridge regression of errors on features, each given shard by shard."""
    total = torch.cat(list(weights)).sum()
    mean_x, mean_y = (
        torch.stack([w @ part for w, part in zip(weights, parts, strict=True)]).sum(0)
        * (intercept / total)
        for parts in (features, errors)
    )
    size = len(mean_x)
    gram, cross = mean_x.new_zeros(size, size), mean_x.new_zeros(size, len(mean_y))
    for x, y, w in zip(features, errors, weights, strict=True):
        root = (w / total).sqrt()[:, None]
        x = (x - mean_x).mul_(root)
        for start in range(0, size, _GRAM_BLOCK):  # only the half that Cholesky reads
            block = slice(start, start + _GRAM_BLOCK)
            gram[start:, block].addmm_(x[:, start:].T, x[:, block])
        cross.addmm_(x.T, (y - mean_y).mul_(root))
    if size:
        factor = torch.linalg.cholesky(regularized(gram, ridge, sum(map(len, weights))).cpu())
        cross = torch.cholesky_solve(cross.cpu(), factor).to(cross.device)
    return Linear(cross, mean_y - mean_x @ cross)


@dataclass
class _Streams:
    """One shard's residual stream in the whole and in the pruned model, [row, d_model] each."""

    examples: tuple[int, ...]
    rows: Rows
    whole: Tensor
    pruned: Tensor


class Refit:
    """Refits each projection into the residual stream, in order, toward the whole model's stream.

    The result depends only on the heads and the prompts, not on the steps that led there.
    """

    def __init__(
        self,
        network: Network,
        prompts: Sequence[Tokens],
        budget: Budget,
        storage: torch.dtype,
        output_bias: bool,
        quick: bool,
    ) -> None:
        """A `quick` refit leaves the MLPs alone, and expects to be called again."""
        self._network, self._prompts, self._budget = network, prompts, budget
        self._storage, self._output_bias, self._quick = storage, output_bias, quick
        size = 8 * len(network.blocks) * network.d_model * sum(map(len, prompts))
        self._keeps = quick and size <= _KEPT_BYTES
        self._kept: dict[tuple[int, str, tuple[int, ...]], Tensor] = {}

    def _wanted(self, layer: int, part: str, shard: _Streams, work: Callable[[], Tensor]) -> Tensor:
        """What the whole model writes, which is the same for every set of heads."""
        key = layer, part, shard.examples
        found = self._kept[key] if key in self._kept else work()
        if self._keeps:
            self._kept[key] = found
        return found

    @torch.no_grad()
    def __call__(self, heads: Collection[Head], report: OnProgress = silent) -> Network:
        network, smaller, prompts = self._network, cut(self._network, heads), self._prompts
        first = min(head.layer for head in heads)

        def start(shard: list[int]) -> _Streams:
            rows = Batch([prompts[index] for index in shard], network.device).rows()
            residual = network.forward(rows, {}, layers=range(first))[0]
            return _Streams(tuple(shard), rows, residual, residual)

        budget = replace(self._budget, tokens=2 * self._budget.tokens)
        shards = [streams for _, streams in in_shards([*map(len, prompts)], budget, start)]
        blocks = list(smaller.blocks)
        for layer in range(first, len(blocks)):
            blocks[layer] = self._block(layer, smaller, shards)
            report((layer + 1 - first) / (len(blocks) - first))
        return replace(smaller, blocks=tuple(blocks))

    def _block(self, layer: int, smaller: Network, shards: list[_Streams]) -> Block:
        whole, block = self._network.blocks[layer], smaller.blocks[layer]

        def outputs(network: Network, residual: Tensor, rows: Rows) -> Tensor:
            return network.heads(layer, residual[None], rows, rows, {}, None)[0].flatten(1).float()

        def attention_of(shard: _Streams) -> Tensor:
            return whole.attention.out(outputs(self._network, shard.whole, shard.rows))

        def mlp_of(residual: Tensor) -> Tensor:
            return whole.mlp(whole.mlp_norm(residual))

        inputs = [(s.whole, s.pruned) for s in shards] if block.parallel else []
        wanted = [self._wanted(layer, "attention", s, partial(attention_of, s)) for s in shards]
        features = [outputs(smaller, s.pruned, s.rows) for s in shards]
        out = replace(block.attention.out, has_bias=self._output_bias)
        out = self._advance(shards, out, features, wanted, block.after_attention, HEADS_RIDGE)

        inputs = inputs or [(s.whole, s.pruned) for s in shards]
        pairs = zip(shards, inputs, strict=True)
        wanted = [self._wanted(layer, "mlp", s, partial(mlp_of, x)) for s, (x, _) in pairs]
        features = [block.mlp.hidden(block.mlp_norm(x)).float() for _, x in inputs]
        ridge = None if self._quick else _MLP_RIDGE
        down = self._advance(shards, block.mlp.down, features, wanted, block.after_mlp, ridge)
        return replace(
            block, attention=replace(block.attention, out=out), mlp=replace(block.mlp, down=down)
        )

    def _advance(
        self,
        shards: Sequence[_Streams],
        linear: Linear,
        features: Sequence[Tensor],
        wanted: Sequence[Tensor],
        after: Norm | None,
        ridge: float | None,
    ) -> Linear:
        """Refit `linear`, and add its output to the pruned streams and `wanted` to the whole."""
        errors = []
        for shard, x, target in zip(shards, features, wanted, strict=True):
            shard.whole = shard.whole + normed(target, after)
            if ridge is not None:
                # A norm after the projection hides the stream from it; then match the output.
                errors.append((shard.whole - shard.pruned if after is None else target) - linear(x))
        if ridge is not None:
            # Later norms divide by the stream's size, which is huge at the first position.
            weights = [self._network.final_norm.spread(shard.whole) ** -2 for shard in shards]
            change = _regression(
                features, [*map(Tensor.float, errors)], weights, ridge, linear.has_bias
            )
            weight = _rounded(linear.weight + change.weight, linear.weight, self._storage)
            bias = _rounded(linear.bias + change.bias, linear.bias, self._storage)
            linear = Linear(weight, bias, linear.has_bias)
        for shard, x in zip(shards, features, strict=True):
            shard.pruned = shard.pruned + normed(linear(x), after)
        return linear

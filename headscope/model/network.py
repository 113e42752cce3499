"""The one forward pass, which every model family and every experiment runs."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal, TypeAlias

import torch
from torch import Tensor

from headscope.model.attention import attend
from headscope.model.layers import MLP, Norm, soft_cap
from headscope.model.nodes import Head
from headscope.model.projections import Attention
from headscope.model.rows import Rows

# "residual" is a block's input, and "out" the heads' outputs before the output projection.
Site: TypeAlias = Literal["residual", "q", "k", "v", "pattern", "out", "mlp"]
Point: TypeAlias = tuple[int, Site]
# Gets an activation and the rows it holds, and returns the activation to go on with.
Hook: TypeAlias = Callable[[Tensor, Rows], Tensor]
Hooks: TypeAlias = Mapping[Point, Hook]


def constant_outputs(values: Tensor, rows: Rows) -> Tensor:
    """[2, head, d_head], for the first position and for the others → [1, row, head, d_head]."""
    return values.index_select(0, rows.positions.clamp(max=1))[None]


@dataclass(frozen=True, eq=False)
class Removal:
    """The heads that a view has switched off in one layer, and what they output instead."""

    mask: Tensor  # [head, 1]
    values: Tensor  # [2, head, d_head]


@dataclass(frozen=True, eq=False)
class Block:
    attention_norm: Norm
    attention: Attention
    mlp_norm: Norm
    mlp: MLP
    parallel: bool = False  # the MLP reads the block's input, not what attention made of it
    after_attention: Norm | None = None  # with these norms, heads do not add up linearly
    after_mlp: Norm | None = None
    removal: Removal | None = None

    def project(self, residual: Tensor, rows: Rows) -> tuple[Tensor, Tensor, Tensor]:
        return self.attention.project(self.attention_norm(residual), rows.positions)

    def finish(
        self,
        residual: Tensor,
        attention_output: Tensor,
        on_mlp: Callable[[Tensor], Tensor] = lambda x: x,
    ) -> Tensor:
        if self.parallel:  # added in transformers' order, since Pythia magnifies any rounding
            return on_mlp(self.mlp(self.mlp_norm(residual))).float() + attention_output + residual
        middle = residual + normed(attention_output, self.after_attention)
        return middle + on_mlp(normed(self.mlp(self.mlp_norm(middle)), self.after_mlp))

    @property
    def writers(self) -> Tensor:
        """W_O [head, d_head, d_model] in float32, times the gain of any norm after attention."""
        W_O = self.attention.W_O.float()
        return W_O if self.after_attention is None else W_O * self.after_attention.gain

    def divisor(self, outputs: Tensor) -> Tensor:
        """[…]: what that norm divides every head's write by, given all of their outputs."""
        if self.after_attention is None:
            return outputs.new_ones(outputs.shape[:-2], dtype=torch.float32)
        return self.after_attention.spread(self.attention.write(outputs).float())


def normed(x: Tensor, norm: Norm | None) -> Tensor:
    return x if norm is None else norm(x.float())


@dataclass
class Cache:
    """Activations kept from one pass, each as [1, row, …] with the rows it holds."""

    kept: dict[Point, tuple[Tensor, Rows]] = field(default_factory=dict)

    def keepers(self, points: Iterable[Point]) -> dict[Point, Hook]:
        return {point: partial(self._keep, point) for point in points}

    def _keep(self, point: Point, x: Tensor, rows: Rows) -> Tensor:
        self.kept[point] = x.contiguous(), rows  # a view of k would hold q and v too
        return x

    def at(self, point: Point, rows: Rows) -> Tensor:
        return rows.take(*self.kept[point])

    def around(self, point: Point, x: Tensor, rows: Rows) -> Tensor:
        """Keys or values as a grid: `x` at `rows`, and what was kept everywhere else."""
        kept, everywhere = self.kept[point]
        return everywhere.as_keys(rows.put(x, everywhere, kept))


@dataclass(frozen=True, eq=False)
class Network:
    embedding: Tensor  # [vocab, d_model]
    position_embedding: Tensor | None  # [pos, d_model]; None where positions are rotary
    blocks: tuple[Block, ...]
    final_norm: Norm
    unembedding: Tensor  # [vocab, d_model]
    embedding_scale: float = 1.0
    logit_cap: float | None = None

    @property
    def device(self) -> torch.device:
        return self.embedding.device

    @property
    def d_model(self) -> int:
        return self.embedding.shape[1]

    def index_of(self, head: Head) -> int:
        """Where a head sits on its layer's head axis."""
        return self.blocks[head.layer].attention.head_numbers.index(head.head)

    def with_attention(self, layers: Mapping[int, Attention]) -> "Network":
        blocks = [
            replace(block, attention=layers[layer]) if layer in layers else block
            for layer, block in enumerate(self.blocks)
        ]
        return replace(self, blocks=tuple(blocks))

    def token_vectors(self, tokens: Tensor | slice | int) -> Tensor:
        return self.embedding[tokens].float() * self.embedding_scale

    def embed(self, rows: Rows) -> Tensor:
        vectors = self.token_vectors(rows.tokens)
        if self.position_embedding is not None:
            vectors += self.position_embedding.index_select(0, rows.positions)
        return vectors[None]

    def logits(self, hidden: Tensor) -> Tensor:
        """From the final normed state, in float32 whatever the weights' dtype."""
        if self.unembedding.dtype == torch.float32:
            return soft_cap(hidden @ self.unembedding.T, self.logit_cap)
        parts = [hidden @ part.float().T for part in self.unembedding.split(8192)]
        return soft_cap(torch.cat(parts, -1), self.logit_cap)

    def forward(
        self,
        rows: Rows,
        hooks: Hooks,
        *,
        layers: range | None = None,
        cache: Cache | None = None,
        frozen: range = range(0),
        outputs: Rows | None = None,
    ) -> Tensor:
        """The residual stream after `layers`: [variant, row, d_model].

        A hook may widen the variant axis from 1, so what comes before it is computed once.
        `cache`, from an unedited pass, gives what is not recomputed: the residual stream at the
        first layer, keys and values outside `rows`, and the heads' outputs in `frozen` layers.
        The last layer runs only at `outputs`, a subset of `rows`.
        """
        layers = range(len(self.blocks)) if layers is None else layers
        if cache is None:
            residual = self.embed(rows)
        else:
            residual = cache.at((layers.start, "residual"), rows)
        for layer in layers:
            block = self.blocks[layer]
            queries = outputs if outputs is not None and layer == layers[-1] else rows
            residual = _hooked(hooks, (layer, "residual"), residual, rows)
            if cache is not None and layer in frozen:
                heads = cache.at((layer, "out"), queries)
            else:
                heads = self.heads(layer, residual, rows, queries, hooks, cache)
            heads = _hooked(hooks, (layer, "out"), heads, queries)
            on_mlp = partial(_hooked, hooks, (layer, "mlp"), rows=queries)
            residual = queries.take(residual, rows)
            residual = block.finish(residual, block.attention.write(heads), on_mlp)
        return residual

    def heads(
        self,
        layer: int,
        residual: Tensor,
        rows: Rows,
        queries: Rows,
        hooks: Hooks,
        cache: Cache | None,
    ) -> Tensor:
        """One layer's heads' outputs at `queries`: [variant, row, head, d_head]."""
        block = self.blocks[layer]
        q, k, v = block.project(residual, rows)
        q = _hooked(hooks, (layer, "q"), queries.take(q, rows), queries)
        k = _hooked(hooks, (layer, "k"), k, rows)
        v = _hooked(hooks, (layer, "v"), v, rows)
        if cache is None or rows.count == rows.batch.real.sum():
            k, v = rows.as_keys(k), rows.as_keys(v)
        else:
            k, v = cache.around((layer, "k"), k, rows), cache.around((layer, "v"), v, rows)
        heads = attend(q, k, v, queries, block.attention.scoring, hooks.get((layer, "pattern")))
        if block.removal is not None:
            instead = constant_outputs(block.removal.values, queries).to(heads.dtype)
            heads = torch.where(block.removal.mask, instead, heads)
        return heads


def _hooked(hooks: Hooks, point: Point, x: Tensor, rows: Rows) -> Tensor:
    return hooks[point](x, rows) if point in hooks else x

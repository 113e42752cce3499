"""The one forward pass, which every model family and every experiment runs."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor

from headscope.errors import HeadscopeError
from headscope.model.attention import attend
from headscope.model.edits import Edit, Shifted, apply, keep_of
from headscope.model.layers import MLP, Linear, Multiply, Norm, soft_cap
from headscope.model.nodes import Head, Node, Place, Site
from headscope.model.past import Past, Step
from headscope.model.projections import Attention
from headscope.model.rows import Rows

# Gets an activation and the rows it holds, and returns the activation to go on with.
Hook: TypeAlias = Callable[[Tensor, Rows], Tensor]
Hooks: TypeAlias = Mapping[Place, Hook]
Visit: TypeAlias = Callable[[Site, Tensor], Tensor]  # the same, within one block


@dataclass(frozen=True, eq=False)
class Block:
    attention_norm: Norm
    attention: Attention
    mlp_norm: Norm
    mlp: MLP
    parallel: bool = False  # the MLP reads the block's input, not what attention made of it
    after_attention: Norm | None = None  # with these norms, heads do not add up linearly
    after_mlp: Norm | None = None

    def project(
        self, residual: Tensor, rows: Rows, multiply: Multiply = Linear.__call__
    ) -> tuple[Tensor, Tensor, Tensor]:
        return self.attention.project(self.attention_norm(residual), rows, multiply)

    def finish(
        self,
        residual: Tensor,
        attention_output: Tensor,
        visit: Visit | None = None,
        multiply: Multiply = Linear.__call__,
    ) -> Tensor:
        visit = visit or (lambda site, x: x)
        attention = visit("attn", normed(attention_output, self.after_attention))
        middle = residual if self.parallel else residual + attention
        mlp = self.mlp(self.mlp_norm(visit("mlp_in", middle)), multiply)
        mlp = visit("mlp", normed(mlp, self.after_mlp))
        # Added in transformers' order, since Pythia magnifies any rounding.
        return mlp.float() + attention + residual if self.parallel else middle + mlp

    @property
    def linears(self) -> list[Linear]:
        attention, mlp = self.attention, self.mlp
        maps = attention.qkv, attention.pruned_qk, attention.out, mlp.gate, mlp.up, mlp.down
        return [x for x in maps if x]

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


class Products:
    """How a pass applies the blocks' linear maps: here, just as they are.

    Precision and back ends are subclasses of this, and stay out of the block's maths.
    """

    def multiply(self, layer: int, rows: Rows) -> Multiply:
        return Linear.__call__

    def project(self, block: Block, layer: int, residual: Tensor, rows: Rows) -> Sequence[Tensor]:
        return block.project(residual, rows, self.multiply(layer, rows))

    def finish(
        self,
        block: Block,
        layer: int,
        residual: Tensor,
        heads: Tensor,
        rows: Rows,
        visit: Visit | None,
    ) -> Tensor:
        multiply = self.multiply(layer, rows)
        return block.finish(residual, block.attention.write(heads, multiply), visit, multiply)


PLAIN = Products()


@dataclass
class Cache:
    """Activations kept from one pass, each as [1, row, …] with the rows it holds."""

    activations: dict[Place, tuple[Tensor, Rows]] = field(default_factory=dict)

    def keepers(self, places: Iterable[Place], after: Hooks | None = None) -> dict[Place, Hook]:
        """Hooks that fill this cache. They include the hooks `after`, and keep what those give."""
        edits = after or {}
        return {**edits, **{place: partial(self._keep, place, edits) for place in places}}

    def _keep(self, place: Place, after: Hooks, x: Tensor, rows: Rows) -> Tensor:
        x = _hooked(after, place, x, rows)
        self.activations[place] = x.contiguous(), rows  # a view of k would hold q and v too
        return x

    def at(self, place: Place, rows: Rows) -> Tensor:
        return rows.take(*self.activations[place])

    def around(self, place: Place, x: Tensor, rows: Rows) -> Tensor:
        """Keys or values as a grid: `x` at `rows`, and what was kept everywhere else."""
        unedited, everywhere = self.activations[place]
        return everywhere.as_keys(rows.put(x, everywhere, unedited))


@dataclass(frozen=True, eq=False)
class Network:
    embedding: Tensor  # [vocab, d_model]
    position_embedding: Tensor | None  # [pos, d_model]; None where positions are rotary
    blocks: tuple[Block, ...]
    final_norm: Norm
    unembedding: Tensor  # [vocab, d_model]; without rows in a model that predicts no tokens
    embedding_scale: float = 1.0
    logit_cap: float | None = None
    edits: tuple[Edit, ...] = ()  # of a view; every pass applies them, in order

    @property
    def device(self) -> torch.device:
        return self.embedding.device

    @property
    def d_model(self) -> int:
        return self.embedding.shape[1]

    @property
    def has_logits(self) -> bool:
        return len(self.unembedding) > 0

    def require_logits(self, purpose: str, name: str = "this model") -> None:
        if not self.has_logits:
            raise HeadscopeError(
                f"{name} is a classifier, or a base model without its unembedding, so it has no "
                f"logits over tokens, which {purpose} needs; use detect, circuits or the "
                "activations of model.run, or load the language model"
            )

    def index_of(self, head: Head) -> int:
        """Where a head sits on its layer's head axis."""
        return self.blocks[head.layer].attention.head_numbers.index(head.head)

    def heads_of(self, layer: int) -> tuple[int, ...]:
        return self.blocks[layer].attention.head_numbers if layer < len(self.blocks) else ()

    def reaches(self, sender: Node, receiver: Node) -> bool:
        """Whether the stream that `receiver` reads holds what `sender` wrote."""
        if sender.site == "embed" or sender.layer != receiver.layer:
            return sender.layer <= receiver.layer
        in_series = not self.blocks[sender.layer].parallel
        return in_series and sender.site != "mlp" and receiver.site == "mlp_in"

    def hooks_for(self, edits: Sequence[Edit]) -> dict[Place, Hook]:
        """Hooks that run these edits side by side, each as a variant."""
        places = {place for edit in edits for place in edit.places}
        return {place: partial(apply, edits, place, self.heads_of(place[0])) for place in places}

    def viewed(self, place: Place, x: Tensor, rows: Rows) -> Tensor:
        """`x` under the view's edits."""
        for edit in self.edits:
            if place in edit.places:
                x = apply([edit], place, self.heads_of(place[0]), x, rows)
        return x

    def view_keeps(self, place: Place, rows: Rows) -> Tensor | float:
        """[row]: the share of a layer's write, or of the stream, that the view lets through."""
        keep: Tensor | float = 1.0
        for edit in self.edits:
            if place in edit.places and not isinstance(edit.source, Shifted):
                keep = keep * keep_of([edit], place, (), rows)[0, :, 0]
        return keep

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
        self.require_logits("predicting a token")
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
        products: Products = PLAIN,
        past: Past | None = None,
    ) -> Tensor:
        """The residual stream after `layers`: [variant, row, d_model].

        A hook may widen the variant axis from 1, so what comes before it is computed once.
        `cache`, from an unedited pass, gives what is not recomputed: the residual stream at the
        first layer, keys and values outside `rows`, and the heads' outputs in `frozen` layers.
        The last layer runs only at `outputs`, a subset of `rows`. `past` is the KV cache of
        generation: it takes this pass's keys and values, and a `Step` attends to all it holds.
        """
        layers = range(len(self.blocks)) if layers is None else layers
        outputs = outputs or rows
        if cache is None:
            residual = self.viewed((0, "resid"), self.embed(rows), rows)
        else:
            residual = cache.at((layers.start, "resid"), rows if layers else outputs)
        for layer in layers:
            block, queries = self.blocks[layer], outputs if layer == layers[-1] else rows
            residual = _hooked(hooks, (layer, "resid"), residual, rows)
            if cache is not None and layer in frozen:
                heads = cache.at((layer, "out"), queries)
            else:
                heads = self.heads(layer, residual, rows, queries, hooks, cache, products, past)
            heads = _hooked(hooks, (layer, "out"), heads, queries)
            residual, visit = queries.take(residual, rows), self._visitor(hooks, layer, queries)
            residual = products.finish(block, layer, residual, heads, queries, visit)
            residual = self.viewed((layer + 1, "resid"), residual, queries)
        return _hooked(hooks, (layers.stop, "resid"), residual, outputs)

    def _visitor(self, hooks: Hooks, layer: int, rows: Rows) -> Visit | None:
        """None where nothing looks into the block, which may then run as one piece."""
        inside = {(layer, site) for site in ("attn", "mlp_in", "mlp")}
        if all(inside.isdisjoint(x) for x in (hooks, *(edit.places for edit in self.edits))):
            return None
        return lambda site, x: _hooked(
            hooks, (layer, site), self.viewed((layer, site), x, rows), rows
        )

    def heads(
        self,
        layer: int,
        residual: Tensor,
        rows: Rows,
        queries: Rows,
        hooks: Hooks,
        cache: Cache | None,
        products: Products = PLAIN,
        past: Past | None = None,
    ) -> Tensor:
        """One layer's heads' outputs at `queries`: [variant, row, head, d_head]."""
        block = self.blocks[layer]
        q, k, v = products.project(block, layer, residual, rows)
        q = _hooked(hooks, (layer, "q"), queries.take(q, rows), queries)
        k = _hooked(hooks, (layer, "k"), k, rows)
        v = _hooked(hooks, (layer, "v"), v, rows)
        if past is not None:
            past.add(layer, k, v, rows)
            if isinstance(rows.batch, Step):
                return self.viewed((layer, "out"), past.attend(layer, q), rows)
        if cache is None or rows.count == rows.batch.real.sum():
            k, v = rows.as_keys(k), rows.as_keys(v)
        else:
            k, v = cache.around((layer, "k"), k, rows), cache.around((layer, "v"), v, rows)
        heads = attend(q, k, v, queries, block.attention.scoring, hooks.get((layer, "pattern")))
        return self.viewed((layer, "out"), heads, queries)

    def not_finite(self) -> HeadscopeError:
        if self.embedding.dtype == torch.float32:
            return HeadscopeError(
                "the model computed NaN or infinity in float32; its weights are probably damaged"
            )
        return HeadscopeError(
            f"the model overflowed in {self.embedding.dtype} and computed NaN or infinity; "
            "use --dtype float32"
        )


def _hooked(hooks: Hooks, place: Place, x: Tensor, rows: Rows) -> Tensor:
    return hooks[place](x, rows) if place in hooks else x

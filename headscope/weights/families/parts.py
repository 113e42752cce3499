"""What the converters share: a config's shape, and a checkpoint's tensors as layers."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from headscope.errors import HeadscopeError, is_whole
from headscope.model.attention import Scoring
from headscope.model.layers import Linear, Norm, Rotary
from headscope.model.projections import Attention
from headscope.weights.checkpoint import Checkpoint

# The others change their frequencies with the length of the batch, and so would the results.
ROPE_TYPES = ("default", "linear", "llama3", "yarn", "proportional")
PRUNED_FORMAT_VERSION = 1


class Shape(NamedTuple):
    """Of the model before any pruning."""

    d_model: int
    n_layers: int
    n_heads: int
    group_size: int  # query heads per key/value head
    d_head: int
    d_mlp: int
    weights: int  # in matrices, which is nearly all of them

    def groups(self, heads: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(head // self.group_size for head in heads)


def shape_of(config: Any, name: str = "the model") -> Shape:
    d_model, n_layers = config.hidden_size, config.num_hidden_layers
    n_heads = n_kv_heads = config.num_attention_heads
    plain = config.model_type in ("gpt2", "gpt_neox")
    d_head = None if plain else getattr(config, "head_dim", None)
    if not plain:
        n_kv_heads = config.num_key_value_heads
    if (
        min(d_model, n_layers, n_heads, n_kv_heads) < 1
        or n_heads % n_kv_heads
        or (d_head is None and d_model % n_heads)
    ):
        raise HeadscopeError(
            f"{name} has width {d_model}, {n_layers} layers, {n_heads} heads and {n_kv_heads} "
            "key/value heads, which do not make a model; correct its config"
        )
    d_head = d_head or d_model // n_heads
    is_gpt2 = config.model_type == "gpt2"
    d_mlp = (config.n_inner or 4 * d_model) if is_gpt2 else config.intermediate_size
    inner = (2 if plain else 3) * d_mlp + 2 * (n_heads + n_kv_heads) * d_head
    weights = d_model * (n_layers * inner + config.vocab_size * (2 - config.tie_word_embeddings))
    return Shape(d_model, n_layers, n_heads, n_heads // n_kv_heads, d_head, d_mlp, weights)


def pruning_record(config: Any) -> dict[str, Any]:
    """The `headscope` entry of a pruned model's config; empty for any other model."""
    return getattr(config, "headscope", None) or {}


def kept_heads(config: Any, name: str) -> list[tuple[int, ...]]:
    """Per layer, the numbers of the heads that pruning has left."""
    shape, record = shape_of(config, name), pruning_record(config)
    every = range(shape.n_heads)
    if not record:
        return [tuple(every)] * shape.n_layers
    try:
        if record["format_version"] > PRUNED_FORMAT_VERSION:
            raise HeadscopeError(
                f"{name} has pruned-model format {record['format_version']}, and this headscope "
                f"reads up to {PRUNED_FORMAT_VERSION}; upgrade headscope"
            )
        kept = [tuple(layer) for layer in record["heads"]]
        whole = (
            len(kept) == shape.n_layers
            and all(is_whole(head) for layer in kept for head in layer)
            and all(list(layer) == sorted(set(layer) & set(every)) for layer in kept)
            and isinstance(record["dense"], bool)
            and all(
                {"model", "method", "data", "removed", "summary"} <= step.keys()
                and step["repair"] in ("none", "mean", "refit")
                for step in record["history"]
            )
        )
    except (KeyError, TypeError, AttributeError):
        whole = False
    if not whole:
        raise HeadscopeError(
            f"the entry headscope in the config of {name} is damaged; save the model again"
        )
    return kept


def unsupported_rope(settings: Mapping[str, Any]) -> str | None:
    for key in ("rope_scaling", "rope_parameters"):
        rope = settings.get(key) or {}
        if not isinstance(rope, dict) or any(isinstance(value, dict) for value in rope.values()):
            return key
        if rope.get("rope_type", rope.get("type", "default")) not in ROPE_TYPES:
            return key
    return None


class Parts:
    """Reads layers by name, with or without the family's `prefix` on the checkpoint's keys."""

    def __init__(self, config: Any, checkpoint: Checkpoint, prefix: str) -> None:
        self.config, self.checkpoint = config, checkpoint
        self.shape = shape_of(config, checkpoint.name)
        self.prefix = prefix if any(key.startswith(prefix) for key in checkpoint.unused) else ""
        # Whether heads are physically gone. Such a model always has an output bias.
        self.is_cut = bool(pruning_record(config)) and not pruning_record(config)["dense"]
        self._kept = kept_heads(config, checkpoint.name)

    def heads(self, layer: int) -> tuple[int, ...]:
        return self._kept[layer] if self.is_cut else tuple(range(self.shape.n_heads))

    def take(self, name: str, *shape: int) -> Tensor:
        return self.checkpoint.take(self.prefix + name, *shape)

    def ignore(self, *endings: str) -> None:
        """Buffers that older checkpoints hold, which follow from the config."""
        self.checkpoint.unused -= {key for key in self.checkpoint.unused if key.endswith(endings)}

    def linear(self, name: str, d_in: int, d_out: int, bias: bool = True) -> Linear:
        weight = self.take(f"{name}.weight", d_out, d_in).T
        offsets = self.take(f"{name}.bias", d_out) if bias else weight.new_zeros(d_out)
        return Linear(weight, offsets, bias)

    def layer_norm(self, name: str, eps: float) -> Norm:
        weight, bias = (self.take(f"{name}.{p}", self.shape.d_model) for p in ("weight", "bias"))
        return Norm(weight, bias, eps)

    def attention(
        self, layer: int, qkv: Linear, out: Linear, scoring: Scoring, **more: Any
    ) -> Attention:
        heads = self.heads(layer)
        groups = self.shape.groups(heads)
        return Attention(qkv, out, heads, groups, self.shape.d_head, scoring, **more)

    def embeddings(self, name: str, *outputs: str) -> tuple[Tensor, Tensor]:
        """Tied embeddings may be stored under either name, or both."""
        shape, key = (self.config.vocab_size, self.shape.d_model), self.prefix + name
        output = next((other for other in outputs if other in self.checkpoint), outputs[0])
        stored = [other for other in (key, output) if other in self.checkpoint]
        if self.config.tie_word_embeddings and len(stored) < 2:
            tied = self.checkpoint.take(stored[0] if stored else key, *shape)
            return tied, tied
        embedding, unembedding = (self.checkpoint.take(other, *shape) for other in (key, output))
        is_tied = self.config.tie_word_embeddings and torch.equal(embedding, unembedding)
        return embedding, embedding if is_tied else unembedding

    def rotary(self, partial: bool = False) -> Rotary:
        """`partial`: whether this family can leave some of a head's coordinates unturned."""
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        rope, d_head = self.config.rope_parameters, self.shape.d_head
        if rope["rope_type"] == "default":
            turned = int(d_head * rope.get("partial_rotary_factor", 1.0)) if partial else d_head
            steps = torch.arange(0, turned, 2, dtype=torch.float32, device="cpu")
            frequencies, factor = 1.0 / rope["rope_theta"] ** (steps / turned), 1.0
        else:
            frequencies, factor = ROPE_INIT_FUNCTIONS[rope["rope_type"]](self.config, "cpu")
        if 2 * len(frequencies) > d_head or (2 * len(frequencies) < d_head and not partial):
            raise HeadscopeError(
                f"{self.checkpoint.name} turns {2 * len(frequencies)} of a head's {d_head} "
                "coordinates, which its architecture cannot; correct partial_rotary_factor"
            )
        return Rotary(frequencies.to(self.checkpoint.device), float(factor))


def named_tensors(parts: Mapping[str, Linear | Norm | None], prefix: str) -> dict[str, Tensor]:
    """Layers as the tensors of torch's modules."""
    tensors = {}
    for name, part in parts.items():
        if part is not None:
            is_linear = isinstance(part, Linear)
            tensors[f"{prefix}{name}.weight"] = part.weight.T if is_linear else part.weight
            if part.has_bias if isinstance(part, Linear) else part.centres:
                tensors[f"{prefix}{name}.bias"] = part.bias
    return tensors

"""Llama and its kin: grouped heads, RMSNorm, rotary positions and a gated MLP.

Mistral adds a window. Qwen2 adds biases on q, k and v, and windows by layer; Qwen3 has norms on
q and k instead of the biases. Gemma 2 adds soft caps, and a norm after attention and the MLP.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from headscope.model.attention import Scoring
from headscope.model.layers import ACTIVATIONS, MLP, Linear, Norm
from headscope.model.network import Block, Network
from headscope.weights.checkpoint import Checkpoint
from headscope.weights.families.parts import Parts, named_tensors, unsupported_rope


def unsupported_option(settings: Mapping[str, Any]) -> str | None:
    kind = settings["model_type"]
    activation = "hidden_activation" if kind == "gemma2" else "hidden_act"
    if settings.get(activation, "silu") not in ACTIVATIONS:
        return activation
    if settings.get("use_bidirectional_attention"):
        return "use_bidirectional_attention"
    known = {"llama": ["full_attention"], "mistral": []}.get(kind)
    if known is None:
        slides = kind == "gemma2" or settings.get("use_sliding_window")
        has_window = slides and settings.get("sliding_window", 1)
        known = ["full_attention", *["sliding_attention"] * bool(has_window)]
    if any(layer not in known for layer in settings.get("layer_types") or ()):
        return "layer_types"
    return unsupported_rope(settings)


def _window(config: Any, layer: int) -> int | None:
    if config.model_type == "llama":
        return None
    slides = config.model_type == "mistral" or config.layer_types[layer] == "sliding_attention"
    return config.sliding_window if slides else None


def convert(config: Any, checkpoint: Checkpoint) -> Network:
    parts, kind = Parts(config, checkpoint, "model."), config.model_type
    parts.ignore(".inv_freq")
    shape, d_model, d_head = parts.shape, parts.shape.d_model, parts.shape.d_head
    rotary, is_gemma = parts.rotary(), kind == "gemma2"
    # A family ignores the options that its code does not read.
    out_bias = kind not in ("mistral", "qwen2") and config.attention_bias
    qkv_bias, mlp_bias = out_bias or kind == "qwen2", kind == "llama" and config.mlp_bias

    def norm(name: str, width: int = d_model) -> Norm:
        weight = parts.take(f"{name}.weight", width)
        return Norm(weight, torch.zeros_like(weight), config.rms_norm_eps, False, float(is_gemma))

    def block(layer: int) -> Block:
        name, heads = f"layers.{layer}", parts.heads(layer)
        n_kv_heads = len(set(shape.groups(heads)))
        qkv = [
            parts.linear(f"{name}.self_attn.{part}_proj", d_model, count * d_head, qkv_bias)
            for part, count in zip("qkv", (len(heads), n_kv_heads, n_kv_heads), strict=True)
        ]
        weight = torch.cat([part.weight.T for part in qkv]).T
        normed = "qk" if kind == "qwen3" else ""
        attention = parts.attention(
            layer,
            Linear(weight, torch.cat([part.bias for part in qkv]), qkv_bias),
            parts.linear(
                f"{name}.self_attn.o_proj", len(heads) * d_head, d_model, out_bias or parts.is_cut
            ),
            Scoring(
                (config.query_pre_attn_scalar if is_gemma else d_head) ** -0.5,
                config.attn_logit_softcapping if is_gemma else None,
                _window(config, layer),
            ),
            rotary=rotary,
            qk_norms=tuple(norm(f"{name}.self_attn.{p}_norm", d_head) for p in normed) or None,
        )
        mlp = MLP(
            gate=parts.linear(f"{name}.mlp.gate_proj", d_model, shape.d_mlp, mlp_bias),
            up=parts.linear(f"{name}.mlp.up_proj", d_model, shape.d_mlp, mlp_bias),
            activation=config.hidden_activation if is_gemma else config.hidden_act,
            down=parts.linear(f"{name}.mlp.down_proj", shape.d_mlp, d_model, mlp_bias),
        )
        first, second = norm(f"{name}.input_layernorm"), norm(f"{name}.post_attention_layernorm")
        if not is_gemma:
            return Block(first, attention, second, mlp)
        before, after = (norm(f"{name}.{side}_feedforward_layernorm") for side in ("pre", "post"))
        return Block(first, attention, before, mlp, after_attention=second, after_mlp=after)

    embedding, unembedding = parts.embeddings("embed_tokens.weight", "lm_head.weight")
    return Network(
        embedding=embedding,
        position_embedding=None,
        blocks=tuple(map(block, range(shape.n_layers))),
        final_norm=norm("norm"),
        unembedding=unembedding,
        embedding_scale=d_model**0.5 if is_gemma else 1.0,
        logit_cap=config.final_logit_softcapping if is_gemma else None,
    )


def state_dict(network: Network) -> dict[str, Tensor]:
    tensors = {
        "model.embed_tokens.weight": network.embedding,
        "model.norm.weight": network.final_norm.weight,
        "lm_head.weight": network.unembedding,
    }
    for layer, block in enumerate(network.blocks):
        attention, qkv = block.attention, block.attention.qkv
        sizes = [n * attention.d_head for n in (attention.n_heads, *[attention.n_kv_heads] * 2)]
        pieces = zip("qkv", qkv.weight.split(sizes, 1), qkv.bias.split(sizes), strict=True)
        q_norm, k_norm = attention.qk_norms or (None, None)
        tensors |= named_tensors(
            {
                "input_layernorm": block.attention_norm,
                **{f"self_attn.{p}_proj": Linear(w, b, qkv.has_bias) for p, w, b in pieces},
                "self_attn.q_norm": q_norm,
                "self_attn.k_norm": k_norm,
                "self_attn.o_proj": attention.out,
                "post_attention_layernorm": block.after_attention or block.mlp_norm,
                "pre_feedforward_layernorm": block.mlp_norm if block.after_attention else None,
                "mlp.gate_proj": block.mlp.gate,
                "mlp.up_proj": block.mlp.up,
                "mlp.down_proj": block.mlp.down,
                "post_feedforward_layernorm": block.after_mlp,
            },
            f"model.layers.{layer}.",
        )
    return tensors

"""One converter per model family, from a config and a checkpoint to the one `Network`."""

from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any, NamedTuple

from torch import Tensor

from headscope.errors import HeadscopeError
from headscope.model.network import Network
from headscope.weights.checkpoint import Checkpoint
from headscope.weights.families import gemma, gpt2, llama, neo, neox, olmo, phi
from headscope.weights.families.parts import kept_heads, pruning_record

PRUNED_CODE = "modeling_pruned"


class Family(NamedTuple):
    check: Callable[[Mapping[str, Any]], str | None]  # names an option it cannot honour
    convert: Callable[[Any, Checkpoint], Network]
    state_dict: Callable[[Network], dict[str, Tensor]]
    stock_class: str  # in transformers
    output_projection: str  # that module's name in transformers, where `check` hooks it
    allows_output_bias: bool  # in the stock class


def _family(module: ModuleType, stock_class: str, projection: str, bias: bool = True) -> Family:
    functions = module.unsupported_option, module.convert, module.state_dict
    return Family(*functions, stock_class, projection, bias)


_O_PROJ = "model.layers.{layer}.self_attn.o_proj"
FAMILIES = {
    "gpt2": _family(gpt2, "GPT2LMHeadModel", "transformer.h.{layer}.attn.c_proj"),
    "gpt_neox": _family(neox, "GPTNeoXForCausalLM", "gpt_neox.layers.{layer}.attention.dense"),
    "llama": _family(llama, "LlamaForCausalLM", _O_PROJ),
    "mistral": _family(llama, "MistralForCausalLM", _O_PROJ, bias=False),
    "qwen2": _family(llama, "Qwen2ForCausalLM", _O_PROJ, bias=False),
    "qwen3": _family(llama, "Qwen3ForCausalLM", _O_PROJ),
    "smollm3": _family(llama, "SmolLM3ForCausalLM", _O_PROJ),
    "gemma2": _family(gemma, "Gemma2ForCausalLM", _O_PROJ),
    "gemma3_text": _family(gemma, "Gemma3ForCausalLM", _O_PROJ),
    "olmo2": _family(olmo, "Olmo2ForCausalLM", _O_PROJ),
    "olmo3": _family(olmo, "Olmo3ForCausalLM", _O_PROJ),
    "phi3": _family(phi, "Phi3ForCausalLM", _O_PROJ, bias=False),
    "gpt_neo": _family(neo, "GPTNeoForCausalLM", "transformer.h.{layer}.attn.attention.out_proj"),
}


def check_supported(settings: Mapping[str, Any], name: str) -> None:
    """Refuse, by name, whatever would make our forward pass differ from the model's own."""
    kind = settings.get("model_type")
    if not isinstance(kind, str) or kind not in FAMILIES:
        raise HeadscopeError(
            f"{name} has the architecture {kind!r}, which headscope does not know; "
            f"it knows {', '.join(FAMILIES)}"
        )
    option = FAMILIES[kind].check(settings)
    option = next(
        (k for k in ("quantization_config", "per_layer_config") if settings.get(k)), option
    )
    if settings.get("is_causal") is False:
        option = "is_causal"
    own_code = settings.get("auto_map") or {}
    ours = settings.get("headscope") and all(PRUNED_CODE in str(c) for c in own_code.values())
    if any(key.startswith("AutoModel") for key in own_code) and not ours:
        option = "auto_map"  # the checkpoint's own code, which is never run
    if option is not None:
        raise HeadscopeError(
            f"{name} sets {option} = {repr(settings[option])[:160]}, which changes the maths in "
            "a way that headscope does not support; use a checkpoint without it"
        )


def convert(config: Any, checkpoint: Checkpoint) -> Network:
    kept = kept_heads(config, checkpoint.name)
    network = FAMILIES[config.model_type].convert(config, checkpoint)
    if not pruning_record(config).get("dense"):
        return network
    # A zero-filled head is gone, unless later training has given it something to write.
    layers = {}
    for layer, block in enumerate(network.blocks):
        heads = enumerate(block.attention.W_O)
        alive = [number for number, W_O in heads if number in kept[layer] or W_O.any()]
        layers[layer] = block.attention.keeping(alive)
    return network.with_attention(layers)

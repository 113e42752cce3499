"""A user's own module: the transformers model inside it, and what has been done to that."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from headscope.errors import HeadscopeError
from headscope.weights.adapters import adapted_layers
from headscope.weights.names import listed, without_wrappers


def language_model_in(outer: nn.Module) -> Any:
    """Under torch.compile, DataParallel, a PeftModel, a LightningModule or any other holder."""
    from transformers import PreTrainedModel

    models: dict[str, Any] = {}
    for path, part in outer.named_modules(prefix="model"):
        if isinstance(part, PreTrainedModel) and not any(path.startswith(f"{p}.") for p in models):
            models[path] = part
    if len(models) != 1:
        kind, several = type(outer).__name__, f"several, {listed(models)}; give one of them"
        raise HeadscopeError(
            f"cannot load a {kind}: headscope reads a transformers model, and this holds "
            + (several if models else "none; for nanoGPT, give the path of its ckpt.pt")
        )
    return models.popitem()[1]


def holders(outer: nn.Module, inner: nn.Module) -> list[nn.Module]:
    """From the outside in."""
    return [part for part in outer.modules() if part is not inner and inner in part.modules()]


def _is_hooked(module: nn.Module) -> bool:
    """transformers leaves hooks of its own, to collect outputs."""
    hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    makers = (str(getattr(hook, "__module__", "")) for hook in hooks)
    return any(not maker.startswith("transformers.") for maker in makers)


def left_outside(outer: nn.Module, inner: nn.Module) -> list[str]:
    """Hooks and weights of the holders, whose own forward passes cannot be run here."""
    around = holders(outer, inner)
    left = [f"a hook on the {type(part).__name__}" for part in around if _is_hooked(part)]
    used = {id(weight) for weight in inner.parameters()}
    others = [name for name, weight in outer.named_parameters() if id(weight) not in used]
    # An adapter may keep weights beside the model that all of its layers share.
    return left + ([] if adapted_layers(inner) else others)


def alterations(module: Any) -> list[str]:
    """What sets a module apart from a new one of its class: none of it lives in the weights."""
    stock_class = next(c for c in type(module).__mro__ if c.__module__.startswith("transformers"))
    expected: dict[str, type] = {}
    if stock_class is not type(module) and "forward" in vars(type(module)):
        expected[""] = stock_class
    if "PreTrainedModel" not in stock_class.__name__:
        with torch.device("meta"):
            new = stock_class(copy.deepcopy(module.config))
        expected |= {path: type(part) for path, part in new.named_modules() if path}
    adapted, altered = adapted_layers(module), []
    for path, part in module.named_modules():
        name = without_wrappers(f"{path}.").rstrip(".")
        place, is_compiled = name or "the model", hasattr(part, "_orig_mod")
        if _is_hooked(part):
            altered.append(f"a hook on {place}")
        if is_compiled or path in adapted:
            continue
        if expected.get(name, type(part)) is not type(part):
            altered.append(f"a {type(part).__name__} as {place}")
        elif "forward" in vars(part) and not hasattr(part, "_hf_hook"):  # accelerate's placement
            altered.append(f"a replaced forward on {place}")
    return altered


@contextmanager
def _evaluating(module: nn.Module) -> Iterator[None]:
    """Without dropout, and without compiling for an input that is run once."""
    modes = {part: part.training for part in module.modules()}
    try:
        with torch.no_grad(), torch.compiler.set_stance("force_eager"):
            module.eval()
            yield
    finally:
        for part, mode in modes.items():
            part.training = mode


def outputs_of(module: Any, tokens: tuple[int, ...], has_logits: bool) -> Tensor:
    """[pos, …]: the logits, or for a module that has none, the final states."""
    ids = torch.tensor([tokens], device=module.get_input_embeddings().weight.device)
    with _evaluating(module):
        outputs: Tensor = (module if has_logits else module.base_model)(ids, use_cache=False)[0]
    return outputs[0]

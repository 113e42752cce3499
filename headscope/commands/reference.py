"""The same model in transformers, in float32 on the CPU, for `check` to compare with."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from headscope.data.examples import Tokens
from headscope.front.model import Model
from headscope.model.nodes import Head
from headscope.weights.export import stock_config, zero_filled
from headscope.weights.families import FAMILIES
from headscope.weights.families.parts import pruning_record


class Reference:
    def __init__(self, model: Model) -> None:
        self._model, self._module = model, _load(model).requires_grad_(False)
        # The fused kernel leaves out a cap on scores, and some versions use it all the same.
        is_capped = any(block.attention.scoring.cap for block in model.network.blocks)
        self.has_two_kernels = bool(self._module._supports_sdpa) and not is_capped

    def _projection(self, layer: int) -> Any:
        name = FAMILIES[self._model.config.model_type].output_projection
        return self._module.get_submodule(name.format(layer=layer))

    def run(self, tokens: Tokens, kernel: str = "sdpa") -> Any:
        self._module.set_attn_implementation(kernel if self.has_two_kernels else "eager")
        ids = torch.tensor([tokens], device="cpu")
        return self._module(ids, output_attentions=kernel == "eager", use_cache=False)

    def with_patterns(self, tokens: Tokens) -> Any:
        """As transformers runs by default, with the patterns that only its explicit softmax gives.

        That softmax rounds otherwise, and Pythia magnifies the difference from layer to layer. So
        a second pass reads the patterns, while every layer goes on with the first's outputs.
        """
        outputs: dict[Any, Any] = {}
        with ExitStack() as hooks:
            for layer in range(self._model.n_layers):
                hooks.enter_context(
                    self._projection(layer).register_forward_pre_hook(outputs.setdefault)
                )
            self.run(tokens)
            return self.run(tokens, "eager")

    def log_prob(
        self, tokens: Tokens, start: int, gates: Mapping[Head, Tensor], at: slice = slice(None)
    ) -> Tensor:
        """Of the tokens from `start` on, with some heads' outputs scaled at the positions `at`."""
        with ExitStack() as hooks:
            for head, gate in gates.items():
                width = self._model.network.blocks[head.layer].attention.d_head

                def scaled(
                    _: Any, inputs: Any, head: Head = head, gate: Tensor = gate, width: int = width
                ) -> Tensor:
                    mask = torch.zeros_like(inputs[0], dtype=torch.bool)
                    mask[0, at, head.head * width : (head.head + 1) * width] = True
                    return torch.where(mask, inputs[0] * gate, inputs[0])

                hooks.enter_context(self._projection(head.layer).register_forward_pre_hook(scaled))
            log_probs: Tensor = self.run(tokens).logits[0, start - 1 : -1].log_softmax(-1)
        return (
            log_probs.gather(1, torch.tensor(tokens[start:], device="cpu")[:, None]).double().sum()
        )

    @contextmanager
    def rounded(self, dtype: torch.dtype) -> Iterator[None]:
        """With weights, and the products' inputs and outputs, rounded as `dtype` rounds them."""
        originals: dict[Tensor, Tensor] = {}

        def before(module: Any, inputs: Any) -> Any:
            for weight in module.parameters(recurse=False):
                originals[weight], weight.data = weight.data, weight.data.to(dtype).float()
            return inputs[0].to(dtype).float() if multiplies(module) else None

        def after(module: Any, inputs: Any, output: Tensor) -> Tensor | None:
            for weight in module.parameters(recurse=False):
                weight.data = originals.pop(weight)
            return output.to(dtype).float() if multiplies(module) else None

        def multiplies(module: Any) -> bool:
            is_product = type(module).__name__ in ("Linear", "Conv1D")
            return is_product and module is not self._module.get_output_embeddings()

        with ExitStack() as hooks:
            for module in self._module.modules():
                hooks.enter_context(module.register_forward_pre_hook(before))
                hooks.enter_context(module.register_forward_hook(after))
            yield


def _load(model: Model) -> Any:
    from transformers import AutoModelForCausalLM
    from transformers.utils import logging

    options = {"dtype": torch.float32, "attn_implementation": "eager", "trust_remote_code": False}
    if model.folder is None or pruning_record(model.config):
        config = stock_config(model.config)
        config.tie_word_embeddings = False
        reference = AutoModelForCausalLM.from_config(config, **options)
        network, family = zero_filled(model.network, config), FAMILIES[config.model_type]
        for layer, block in enumerate(network.blocks):
            if block.attention.out.has_bias:  # pruning gives one to families that have none
                projection = reference.get_submodule(family.output_projection.format(layer=layer))
                projection.bias = torch.nn.Parameter(torch.zeros(model.d_model, device="cpu"))
        tensors = family.state_dict(network)
        for name in ("lm_head.weight", "embed_out.weight"):  # versions differ on GPT-NeoX's
            tensors.pop(name, None)
        reference.base_model.load_state_dict({k.partition(".")[2]: x for k, x in tensors.items()})
        reference.get_output_embeddings().weight.copy_(network.unembedding)
        return reference.eval()
    had_bars = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        return AutoModelForCausalLM.from_pretrained(model.folder, **options).eval()
    finally:
        if had_bars:
            logging.enable_progress_bar()

"""Does headscope compute what transformers computes, on this machine?"""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, Unpack

import pandas as pd
import torch
from torch import Tensor

from headscope.commands.request import ModelLike, Options, Request
from headscope.data.examples import Example, Examples, Tokens
from headscope.data.sources import Data
from headscope.data.text import SAMPLE
from headscope.engine.batching import Budget
from headscope.engine.experiment import Experiment
from headscope.engine.loop import Loop
from headscope.engine.metrics import METRICS
from headscope.engine.progress import progress_bar
from headscope.engine.sweep import sweep
from headscope.errors import HeadscopeError
from headscope.front.model import Model
from headscope.model.edits import Edit
from headscope.model.nodes import Head, Node
from headscope.results.parity import Parity
from headscope.weights.export import stock_config, zero_filled
from headscope.weights.families import FAMILIES
from headscope.weights.families.parts import pruning_record

TOLERANCES = {"log_probs": 1e-3, "patterns": 1e-4, "effects": 1e-4}
_EFFECT_TOKENS = 128


@torch.no_grad()
def check(model: ModelLike, data: Data | None = None, **options: Unpack[Options]) -> Parity:
    """Compare log-probabilities, patterns and ablation effects with transformers, here.

    By default the data is one window of the bundled sample, of 1,024 tokens or the model's
    maximum. `.passed` says whether every error is within its tolerance.
    """
    request = Request("check", model, data, options)
    if not request.has_data:
        request.options.setdefault("context", min(1024, request.model.max_length))
        request.tokens = request.options.get("tokens", request.options["context"])
    examples = request.examples(SAMPLE)
    run = request.record(examples)
    return request.deliver(_compare(request.model, examples, request.heads, request.progress, run))


def _compare(
    model: Model,
    examples: Examples,
    heads: Sequence[Head],
    progress: bool | None,
    run: dict[str, Any],
) -> Parity:
    """The largest errors against transformers in float32 on the CPU."""
    if model.removed:
        raise HeadscopeError("transformers cannot run a view; check the model that it came from")
    reference = _reference(model)
    errors: dict[str, list[float]] = {name: [] for name in TOLERANCES}
    with progress_bar("Checking", progress) as bar:
        for done, tokens in enumerate(examples.prompts):
            bar(done / (len(examples) + 1))
            theirs = _with_patterns(reference, model, tokens)
            ours = model.run(tokens, heads)
            for a, b in zip(ours.logits.split(64), theirs.logits[0].split(64), strict=True):
                errors["log_probs"].append(_gap(a.log_softmax(-1), b.log_softmax(-1)))
            for head in heads:
                pattern = theirs.attentions[head.layer][0, head.head]
                errors["patterns"].append(_gap(ours.pattern(head), pattern))
            del ours, theirs
        spread = sorted({heads[0], heads[len(heads) // 2], heads[-1]})
        opening = max(examples.prompts, key=len)[:_EFFECT_TOKENS]
        errors["effects"] = _effect_errors(model, reference, opening, spread)

    rows = pd.DataFrame({"quantity": list(errors), "max_error": [max(e) for e in errors.values()]})
    exact = model.dtype == torch.float32  # half precision is reported, and promises nothing
    rows["tolerance"] = list(TOLERANCES.values()) if exact else float("nan")
    rows["passed"] = rows["max_error"] <= rows["tolerance"] if exact else None
    result = Parity(run, None, rows, {})
    if not result.passed and reference._supports_sdpa:
        run["kernel_gap"] = _kernel_gap(reference, examples.prompts[0])
    return result


def _run(reference: Any, tokens: Tokens, kernel: str) -> Any:
    reference.set_attn_implementation(kernel if reference._supports_sdpa else "eager")
    return reference(torch.tensor([tokens], device="cpu"), output_attentions=kernel == "eager")


def _with_patterns(reference: Any, model: Model, tokens: Tokens) -> Any:
    """transformers as it runs by default, with the patterns that only its explicit softmax gives.

    That softmax rounds otherwise, and Pythia magnifies the difference from layer to
    layer. So a second pass reads the patterns, while every layer goes on with the first's outputs.
    """
    outputs: dict[Any, Any] = {}
    name = FAMILIES[model.config.model_type].output_projection
    with ExitStack() as hooks:
        for layer in range(model.n_layers):
            projection = reference.get_submodule(name.format(layer=layer))
            hooks.enter_context(projection.register_forward_pre_hook(outputs.setdefault))
        _run(reference, tokens, "sdpa")
        return _run(reference, tokens, "eager")


def _kernel_gap(reference: Any, tokens: Tokens) -> float:
    """How far transformers' log-probabilities are from themselves, between its two kernels."""
    first, second = (_run(reference, tokens, k).logits.log_softmax(-1) for k in ("sdpa", "eager"))
    return _gap(first, second)


def _gap(ours: Tensor, theirs: Tensor) -> float:
    return float((ours.cpu() - theirs).abs().nan_to_num(torch.inf).max())


def _reference(model: Model) -> Any:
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


def _effect_errors(
    model: Model, reference: Any, tokens: Tokens, heads: Sequence[Head]
) -> list[float]:
    """Zero ablation by the engine, against a hook on the reference's output projection."""
    experiment = Experiment(
        [Example(tokens)], METRICS["loss"], [Edit((Node.of(h),)) for h in heads]
    )
    sums = sweep(Loop.here(model.network, Budget.of(model.network)), experiment)
    ours = ((sums.values - sums.baseline) / sums.weights)[:, 0]

    def loss() -> float:
        logits, ids = _run(reference, tokens, "sdpa").logits, torch.tensor(tokens, device="cpu")
        return float(torch.nn.functional.cross_entropy(logits[0, :-1], ids[1:]))

    baseline, errors = loss(), []
    for head, effect in zip(heads, ours, strict=True):
        width = model.network.blocks[head.layer].attention.d_head
        columns = torch.arange(head.head * width, (head.head + 1) * width, device="cpu")
        name = FAMILIES[model.config.model_type].output_projection.format(layer=head.layer)
        with reference.get_submodule(name).register_forward_pre_hook(
            lambda _, inputs, columns=columns: inputs[0].index_fill(-1, columns, 0)
        ):
            errors.append(abs(loss() - baseline - effect))
    return errors

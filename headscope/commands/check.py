"""Does headscope compute what transformers computes, on this machine?"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Unpack

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from headscope.commands.reference import Reference
from headscope.commands.request import ModelLike, Options, Request
from headscope.data.examples import Example, Examples, Tokens
from headscope.data.sources import Data
from headscope.data.text import SAMPLE
from headscope.engine.batching import Budget
from headscope.engine.estimates import gated, gradients
from headscope.engine.experiment import Experiment
from headscope.engine.intervals import Floats
from headscope.engine.loop import Loop
from headscope.engine.metrics import METRICS
from headscope.engine.progress import progress_bar
from headscope.engine.shard import Shard
from headscope.engine.sweep import sweep
from headscope.errors import HeadscopeError
from headscope.front.model import Model
from headscope.model.edits import Edit
from headscope.model.nodes import Head, Node, Place
from headscope.results.parity import Parity

TOLERANCES = {
    "log_probs": 1e-3,
    "patterns": 1e-4,
    "effects": 1e-4,
    "batched": 1e-3,
    "gradients": 1e-4,
}
_EFFECT_TOKENS, _BATCHED_TOKENS = 128, 16
_HALF_MARGIN = 4  # times the error that the same rounding causes in transformers


@torch.inference_mode(False)
@torch.no_grad()
def check(model: ModelLike, data: Data | None = None, **options: Unpack[Options]) -> Parity:
    """Compare log-probabilities, patterns, effects and gradients with transformers, here.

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
    if model.is_view:
        raise HeadscopeError("transformers cannot run a view; check the model that it came from")
    reference, is_half = Reference(model), model.dtype != torch.float32
    errors, rounding = dict.fromkeys(TOLERANCES, 0.0), dict.fromkeys(TOLERANCES, 0.0)
    opening = max(examples.prompts, key=len)[:_EFFECT_TOKENS]
    edits = _Edits(sorted({heads[0], heads[len(heads) // 2], heads[-1]}), opening)

    def note(largest: dict[str, float], name: str, a: Tensor | Floats, b: Tensor | Floats) -> None:
        largest[name] = max(largest[name], _gap(torch.as_tensor(a), torch.as_tensor(b)))

    def note_run(largest: dict[str, float], logits: Tensor, pattern: Any, theirs: Any) -> None:
        for a, b in zip(logits.split(64), theirs.logits[0].split(64), strict=True):
            note(largest, "log_probs", a.log_softmax(-1), b.log_softmax(-1))
        for head in heads:
            note(largest, "patterns", pattern(head), theirs.attentions[head.layer][0, head.head])

    with progress_bar("Checking", progress) as bar:
        for done, tokens in enumerate(examples.prompts):
            bar(done / (len(examples) + 1))
            theirs, ours = reference.with_patterns(tokens), model.run(tokens, heads)
            note_run(errors, ours.logits, ours.pattern, theirs)
            del ours
            if is_half:
                with reference.rounded(model.dtype):
                    rough = reference.run(tokens, "eager")
                note_run(
                    rounding,
                    rough.logits[0],
                    lambda h, x=rough: x.attentions[h.layer][0, h.head],
                    theirs,
                )
                del rough
            del theirs
        expected = edits.by_hooks(reference)
        for name, values in edits.by_the_engine(model).items():
            note(errors, name, values, expected[name])
        if is_half:
            with reference.rounded(model.dtype):
                for name, values in edits.by_hooks(reference).items():
                    note(rounding, name, values, expected[name])

    rows = pd.DataFrame({"quantity": list(errors), "max_error": list(errors.values())})
    rows["tolerance"] = [
        limit + _HALF_MARGIN * rounding[name] for name, limit in TOLERANCES.items()
    ]
    rows["passed"] = rows["max_error"] <= rows["tolerance"]
    result = Parity(run, None, rows, {})
    if not result.passed and reference.has_two_kernels:
        both = (reference.run(examples.prompts[0], kernel).logits for kernel in ("sdpa", "eager"))
        run["kernel_gap"] = _gap(*(logits.log_softmax(-1) for logits in both))
    return result


def _gap(ours: Tensor, theirs: Tensor) -> float:
    return float((ours.cpu() - theirs.cpu()).abs().nan_to_num(torch.inf).max())


class _Edits(NamedTuple):
    """Zero ablations of a few heads, and the slopes of the loss in their gates."""

    heads: Sequence[Head]
    tokens: Tokens

    @property
    def _prompts(self) -> list[Example]:
        """Of unequal lengths, and with answers of two tokens, so that attention needs a mask."""
        tokens = (self.tokens * _BATCHED_TOKENS)[:_BATCHED_TOKENS]
        right, wrong = tokens[-2:], (int(not tokens[-2]), tokens[0])
        ends = {max(1, min(len(self.tokens) - 2, length)) for length in (12, 5, 9)}
        return [Example(tokens[:end], answers=(right,), wrong=(wrong,)) for end in sorted(ends)]

    def by_the_engine(self, model: Model) -> dict[str, Floats]:
        network, text = model.network, [Example(self.tokens)]
        loop, count = Loop.here(network, Budget.of(network)), max(1, len(self.tokens) - 1)
        edits = [Edit((Node.of(head),)) for head in self.heads]
        alone = sweep(loop, Experiment(text, METRICS["loss"], edits))
        # Each twice, so that variants are stacked; and at the last token, so that keys are reused.
        at_end = [Edit((Node.of(head).at("END"),)) for head in self.heads for _ in range(2)]
        batched = sweep(loop, Experiment(self._prompts, METRICS["logit-diff"], at_end))
        gates: dict[Place, Tensor] = {
            (layer, "out"): torch.ones(
                len(network.heads_of(layer)), device=model.device, requires_grad=True
            )
            for layer in {head.layer for head in self.heads}
        }
        shard = Shard(loop.worker, Experiment(text, METRICS["loss"]), [0])
        slopes = dict(
            zip(
                gates,
                gradients(shard, gated(network, gates, None), [*gates.values()])[0],
                strict=True,
            )
        )
        return {
            "effects": (alone.values - alone.baseline)[:, 0] / count,
            "batched": (batched.values - batched.baseline)[1::2],
            "gradients": np.array(
                [float(slopes[h.layer, "out"][network.index_of(h)]) for h in self.heads]
            )
            / count,
        }

    def by_hooks(self, reference: Reference) -> dict[str, Floats]:
        zero, count = torch.zeros((), device="cpu"), max(1, len(self.tokens) - 1)

        def gap(example: Example, gates: dict[Head, Tensor]) -> float:
            end = len(example.tokens)
            right, wrong = (
                reference.log_prob(example.tokens + answer, end, gates, slice(end - 1, end))
                for answer in (*example.answers, *example.wrong)
            )
            return float(right - wrong)

        with torch.enable_grad():
            ones = {head: torch.ones((), device="cpu", requires_grad=True) for head in self.heads}
            whole = reference.log_prob(self.tokens, 1, ones)
            slopes = torch.autograd.grad(-whole, [*ones.values()])
        edited = [float(reference.log_prob(self.tokens, 1, {head: zero})) for head in self.heads]
        gaps = np.array(
            [
                [gap(e, gates) for e in self._prompts]
                for gates in [{}, *({h: zero} for h in self.heads)]
            ]
        )
        return {
            "effects": (float(whole.detach()) - np.array(edited)) / count,
            "batched": gaps[1:] - gaps[0],
            "gradients": np.array([*map(float, slopes)]) / count,
        }

"""Does headscope compute what transformers computes, on this machine?"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple, Unpack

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
from headscope.front.fidelity import difference, largest_gap, output_gap
from headscope.front.model import Model
from headscope.front.record import RunRecord
from headscope.model.attention import pattern_of
from headscope.model.edits import Edit
from headscope.model.network import Cache
from headscope.model.nodes import Head, Node, Place
from headscope.model.rows import Batch
from headscope.results.parity import Parity
from headscope.weights import in_memory

TOLERANCES = {
    "log_probs": 1e-3,
    "states": 1e-4,  # in their place, for a model without logits
    "patterns": 1e-4,
    "effects": 1e-4,
    "batched": 1e-3,
    "gradients": 1e-4,
}
_EFFECT_TOKENS, _BATCHED_TOKENS = 128, 16
_LOGITS_AT_ONCE = 1 << 22
_HALF_MARGIN = 4  # times the error that the same rounding causes in transformers


@torch.inference_mode(False)
@torch.no_grad()
def check(model: ModelLike, data: Data | None = None, **options: Unpack[Options]) -> Parity:
    """Compare log-probabilities, patterns, effects and gradients with transformers, here.

    By default the data is one window of the bundled sample, of 1,024 tokens or the model's
    maximum. A model from memory is also compared with the object that it was copied from.
    `.passed` says whether every error is within its tolerance.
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
    run: RunRecord,
) -> Parity:
    """The largest errors against transformers in float32 on the CPU."""
    if model.is_view:
        raise HeadscopeError("transformers cannot run a view; check the model that it came from")
    reference, is_half = Reference(model), model.dtype != torch.float32
    errors, rounding = _Largest(), _Largest()  # ours, and those of transformers in our dtype
    with progress_bar("Checking", progress) as bar:
        for done, tokens in enumerate(examples.prompts):
            bar(done / (len(examples) + 1))
            _compare_runs(model, reference, tokens, heads, errors, rounding)
        if model.network.has_logits:
            opening = max(examples.prompts, key=len)[:_EFFECT_TOKENS]
            edits = _Edits(sorted({heads[0], heads[len(heads) // 2], heads[-1]}), opening)
            expected = edits.by_hooks(reference)
            errors.note_all(edits.by_the_engine(model), expected)
            if is_half:
                with reference.rounded(model.dtype):
                    rounding.note_all(edits.by_hooks(reference), expected)

    limits = {
        name: (errors[name], limit + _HALF_MARGIN * rounding.get(name, 0.0))
        for name, limit in TOLERANCES.items()
        if name in errors
    }
    limits |= _against_the_original(model, examples, run)
    rows = pd.DataFrame(
        [(name, *pair) for name, pair in limits.items()],
        columns=["quantity", "max_error", "tolerance"],
    )
    rows["passed"] = rows["max_error"] <= rows["tolerance"]
    result = Parity(run, None, rows, {})
    if not result.passed and reference.has_two_kernels and model.network.has_logits:
        fused, eager = (reference.states(examples.prompts[0], k) for k in ("sdpa", "eager"))
        run["kernel_gap"] = _output_gap(model, fused, reference.logits, eager, reference)
    return result


class _Largest(dict[str, float]):
    def note(self, name: str, gap: float) -> None:
        self[name] = max(self.get(name, 0.0), gap)

    def note_all(self, values: Mapping[str, Floats], expected: Mapping[str, Floats]) -> None:
        for name in values:
            self.note(name, largest_gap(*map(torch.as_tensor, (values[name], expected[name]))))


def _compare_runs(
    model: Model,
    reference: Reference,
    tokens: Tokens,
    heads: Sequence[Head],
    errors: _Largest,
    rounding: _Largest,
) -> None:
    network, cache, rows = model.network, Cache(), Batch([Example(tokens)], model.device).rows()
    places: list[Place] = [(head.layer, site) for head in heads for site in ("q", "k")]
    ours = network.final_norm(network.forward(rows, cache.keepers(places)))[0]
    if not ours.isfinite().all():
        raise network.not_finite()
    name = "log_probs" if network.has_logits else "states"

    def compare_patterns(layer: int, patterns: Tensor) -> None:
        scoring = network.blocks[layer].attention.scoring
        for head in (head for head in heads if head.layer == layer):
            index = [network.index_of(head)]
            q, k = (cache.at((layer, site), rows)[:, :, index] for site in ("q", "k"))
            pattern = pattern_of(q, rows.as_keys(k), rows, scoring)[0, 0, 0]
            errors.note("patterns", largest_gap(pattern, patterns[head.head]))

    theirs = reference.with_patterns(tokens, compare_patterns)
    errors.note(name, _output_gap(model, ours, network.logits, theirs, reference))
    if model.dtype != torch.float32:
        rough, gap = reference.under_rounding(tokens, model.dtype, heads)
        rounding.note("patterns", gap)
        rough_logits = partial(reference.logits, dtype=model.dtype)
        rounding.note(name, _output_gap(model, rough, rough_logits, theirs, reference))


def _output_gap(
    model: Model,
    states: Tensor,
    to_logits: Callable[[Tensor], Tensor],
    theirs: Tensor,
    reference: Reference,
) -> float:
    if not model.network.has_logits:
        return output_gap(states, theirs, are_logits=False)
    size = max(1, _LOGITS_AT_ONCE // len(model.network.unembedding))
    parts = zip(states.split(size), theirs.split(size), strict=True)
    return max(output_gap(to_logits(a), reference.logits(b), are_logits=True) for a, b in parts)


def _against_the_original(
    model: Model, examples: Examples, run: RunRecord
) -> dict[str, tuple[float, float]]:
    """For a model from memory: the gap to the user's own object, and its tolerance."""
    provenance = model.provenance
    if provenance.difference is None:
        return {}
    gaps, module = [provenance.difference], provenance.original and provenance.original()
    if module is not None:
        gaps += [difference(model.network, module, tokens) for tokens in examples.prompts]
        run["alterations"] = in_memory.alterations(module)
    run["original_is_gone"] = module is None
    return {"original": max(gaps, key=lambda x: x.gap / x.tolerance)[:2]}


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

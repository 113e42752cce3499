"""Which products a sweep uses, and which of its variants are redone in float32.

docs/precision.md has the measurements that the limits rest on.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from headscope.engine.backends import OneDNN, convolved, onednn_is_faster
from headscope.engine.changes import bytes_per_token
from headscope.engine.experiment import Experiment
from headscope.engine.intervals import Floats
from headscope.engine.layout import fed_length
from headscope.engine.loop import Arrays, Loop, Worker
from headscope.engine.progress import OnProgress, silent
from headscope.engine.shard import Method, Shard, exactly
from headscope.model.devices import dtype_name, fast_dtype, fetch, room_for_weights, send
from headscope.model.edits import Edit

PRECISIONS = ("exact", "auto", "fast")  # from the strictest
PROMISE = 1e-4  # on each effect, under `auto`
_LEAST_VARIANTS = 8  # fewer do not repay the unedited pass's extra work
_LEAST_FLOPS = 3e11  # nor does less than a second or two of work on a CPU
# Corrected bfloat16 pays for a backward pass and for the KL. With few scored tokens most edits are
# redone all the same, and beside a fast oneDNN it gains only on text, with many edits to a shard.
_LEAST_SCORED, _LEAST_VARIANTS_BESIDE_ONEDNN = 128, 48
_TRIED, _AUDITED, _MOST_AVERAGED = 12, 2, 8
_CPU_ROOM, _MOST_ROOM = 160e6, 2e9  # bytes that a shard keeps: usually, and for one long example


def _corrects(dtype: torch.dtype, experiment: Experiment) -> bool:
    """KL has no first order to take out, and float16 rounds too little to need it."""
    return dtype == torch.bfloat16 and not experiment.metric.is_kl


def largest_change(dtype: torch.dtype, scored: int) -> float:
    """Up to this size of change, rounding over so many scored tokens stays within the promise.

    The worst errors seen were 0.2 · size / √tokens in corrected bfloat16, and 0.012 · √(size /
    tokens) in float16. The rounding of the weights is the same for every token and does not
    average out, hence the ceilings.
    """
    if dtype == torch.bfloat16:
        return min(0.02, PROMISE * math.sqrt(scored) / 0.2)
    return min(0.1, scored * (PROMISE / 0.012) ** 2)


@np.errstate(invalid="ignore")
def _sizes(shard: Shard, sums: Tensor) -> Floats:
    """[variant]: the mean KL. It overlooks a change in an unlikely answer, which half the squared
    effect does not. Sums that are not finite give NaN.
    """
    changes, layout = fetch(sums - shard.baseline), shard.layout
    kl = changes[..., 1].sum(1) / layout.kl_weights.sum()
    squares = (changes[..., 0] ** 2 / layout.weights).sum(1) / layout.weights.sum()
    sizes: Floats = np.maximum(kl, squares / 2 * layout.has_answers) + 0 * squares
    return sizes


@dataclass(frozen=True)
class Rounded:
    """A method like `exactly`, with low-precision products on the change."""

    keeps_promise: bool
    scored: int  # tokens, in the whole experiment
    redoes: bool = True  # a trial only asks which variants would be redone

    def __call__(
        self, shard: Shard, variants: Sequence[Edit], on_progress: OnProgress
    ) -> tuple[Tensor, Tensor]:
        dtype, too_large = fast_dtype(shard.network.device), shard.worker.too_large
        if dtype is None:  # the run began on another machine
            return exactly(shard, variants, on_progress)
        shard.scorer.with_kl |= self.keeps_promise
        shard.scorer.normalizes |= self.keeps_promise
        shard.prepare_rounding(dtype, self.keeps_promise and _corrects(dtype, shard.experiment))
        sums = shard.baseline.repeat(len(variants), 1, 1)

        def run(chosen: Sequence[int], rounded: bool) -> None:
            if chosen:
                edits = [variants[index] for index in chosen]
                _, part = exactly(shard, edits, on_progress if rounded else silent, rounded)
                sums.index_copy_(0, send(np.array(chosen), sums.device), part)

        def fits() -> list[bool]:
            limit = largest_change(dtype, self.scored) if self.keeps_promise else math.inf
            return list(_sizes(shard, sums) <= limit)

        # What was too large on the last shard most likely is on this one, and skips the attempt.
        tried = [index for index, edit in enumerate(variants) if edit.nodes not in too_large]
        run(tried, rounded=True)
        good = {index for index, fit in enumerate(fits()) if fit and index in tried}
        shard.rounded |= {variants[index] for index in good}
        redone = [index for index in range(len(variants)) if index not in good]
        if redone and self.redoes:
            run(redone, rounded=False)
            too_large -= {edit.nodes for edit in variants}
            too_large |= {edit.nodes for edit, fit in zip(variants, fits(), strict=True) if not fit}
        return shard.baseline, sums


@dataclass(frozen=True)
class ThroughOneDNN:
    """Another method, with oneDNN for its float32 products."""

    method: Method

    def __call__(
        self, shard: Shard, variants: Sequence[Edit], on_progress: OnProgress
    ) -> tuple[Tensor, Tensor]:
        if shard.network.device.type == "cpu":
            shard.products, shard.worker.readout.product = OneDNN(), convolved
        return self.method(shard, variants, on_progress)


def _on_back_end(method: Method, onednn: bool) -> Method:
    return ThroughOneDNN(method) if onednn else method


@dataclass(frozen=True)
class Trial:
    """A unit that tries the faster products on a little of an experiment, where they will run."""

    experiment: Experiment  # of a few examples, the longest among them, and a few variants
    method: Rounded
    n_variants: int  # in the whole experiment

    @torch.no_grad()
    def __call__(self, worker: Worker, on_progress: OnProgress) -> Arrays:
        dtype = fast_dtype(worker.network.device)
        worker.too_large.clear()
        shard_tokens = 0 if dtype is None else self._shard_tokens(worker, dtype)
        needs_float32 = self.method.keeps_promise or not shard_tokens
        onednn = needs_float32 and onednn_is_faster(worker) and self._back_ends_agree(worker)
        is_tried = shard_tokens and self.method.keeps_promise
        if is_tried and not (self._repays(dtype, onednn) and self._is_safe(worker, onednn)):
            shard_tokens = 0
            worker.copies.clear()
        name = np.frombuffer(dtype_name(dtype or torch.float32).encode(), np.uint8)
        return {
            "shard_tokens": np.array([shard_tokens]),
            "onednn": np.array([onednn]),
            "dtype": name,
        }

    def _shard(self, worker: Worker) -> Shard:
        return Shard(worker, self.experiment, range(len(self.experiment.examples)))

    def _shard_tokens(self, worker: Worker, dtype: torch.dtype) -> int:
        """How many tokens' activations there is room for; 0 if not for one example's."""
        experiment, network, example = self.experiment, worker.network, self.experiment.examples[0]
        corrects, metric = (
            self.method.keeps_promise and _corrects(dtype, experiment),
            experiment.metric,
        )
        if self.method.keeps_promise and (metric.reads_logits or not metric.is_smooth):
            return 0  # no limit on KL bounds what rounding does to these
        at_one_place = all(len(variant.places) == 1 for variant in experiment.variants)
        if corrects and not (at_one_place and experiment.route.to == "everywhere"):
            return 0  # the unedited gradient does not say how rounding spreads in such a pass
        fed, scored = bytes_per_token(network, corrects)
        per_token, spare = (
            fed + scored * (not example.answers),
            room_for_weights(network.device) / 4,
        )
        weights = sum(x.weight.numel() for block in network.blocks for x in block.linears)
        most = min(spare, _MOST_ROOM) if network.device.type == "cpu" else spare
        if per_token * fed_length(example, metric) > most or weights > spare:
            return 0
        return max(
            1, int((min(most, _CPU_ROOM) if network.device.type == "cpu" else most) / per_token)
        )

    def _repays(self, dtype: torch.dtype | None, onednn: bool) -> bool:
        if dtype != torch.bfloat16:
            return True
        is_text = not self.experiment.examples[0].answers
        beats_onednn = is_text and self.n_variants >= _LEAST_VARIANTS_BESIDE_ONEDNN
        return self.method.scored >= _LEAST_SCORED and (beats_onednn or not onednn)

    def _is_safe(self, worker: Worker, onednn: bool) -> bool:
        """Whether most variants can stay in low precision, and the largest of those really can."""
        shard, variants = self._shard(worker), self.experiment.variants
        sums = _on_back_end(replace(self.method, redoes=False), onednn)(shard, variants, silent)[1]
        if len(shard.rounded) <= len(variants) / 2:
            return False
        order = [int(i) for i in np.argsort(-_sizes(shard, sums)) if variants[i] in shard.rounded]
        exact = exactly(shard, [variants[index] for index in order[:_AUDITED]], silent)[1]
        errors = (fetch(sums)[order[:_AUDITED]] - fetch(exact))[..., 0].sum(
            1
        ) / shard.layout.weights.sum()
        # The whole experiment averages over more tokens than this.
        allowance = math.sqrt(
            min(self.method.scored / shard.layout.kl_weights.sum(), _MOST_AVERAGED)
        )
        return bool(np.abs(errors).max() < PROMISE * allowance)

    def _back_ends_agree(self, worker: Worker) -> bool:
        """Some models, such as Pythia, magnify any change in the order of float32 sums."""
        trial = replace(self, experiment=replace(self.experiment, with_kl=False))
        plain, other = trial._shard(worker), trial._shard(worker)
        other.products = OneDNN()
        gap = fetch(plain.baseline - other.baseline)[:, 0].sum() / plain.layout.weights.sum()
        return bool(abs(gap) < PROMISE / 10)


class Choice(NamedTuple):
    method: Method = exactly
    shard_tokens: int | None = None  # the most that a shard may have, beside the plan's limit
    low_precision: str | None = None  # the dtype's name, for a reader

    @property
    def onednn(self) -> bool:
        return isinstance(self.method, ThroughOneDNN)


def choose_products(
    loop: Loop, experiment: Experiment, first_shard: Sequence[int], stage: str
) -> Choice:
    """The outcome of the trial is a unit too, so a resumed run goes on as it began."""
    network, precision, variants = (
        loop.worker.network,
        loop.worker.budget.precision,
        experiment.variants,
    )
    lengths = [fed_length(example, experiment.metric) for example in experiment.examples]
    weights = sum(x.weight.numel() for block in network.blocks for x in block.linears)
    is_small = (
        len(variants) < _LEAST_VARIANTS or weights * sum(lengths) * len(variants) < _LEAST_FLOPS
    )
    if precision == "exact" or not variants or (precision == "auto" and is_small):
        return Choice()
    scored = sum(1 if e.answers else len(e.tokens) - e.scored_from for e in experiment.examples)
    method = Rounded(precision == "auto", scored)
    count = max(1, int(np.searchsorted(np.cumsum([lengths[i] for i in first_shard]), 128, "right")))
    spread = [variants[i] for i in np.unique(np.linspace(0, len(variants) - 1, _TRIED).astype(int))]
    sample = replace(experiment.for_examples(first_shard[:count]), variants=spread)
    outcome = loop.once("products", stage, Trial(sample, method, len(variants)))
    onednn = bool(outcome["onednn"][0])
    if shard_tokens := int(outcome["shard_tokens"][0]):
        name = outcome["dtype"].tobytes().decode()
        return Choice(_on_back_end(method, onednn), shard_tokens, name)
    return Choice(_on_back_end(exactly, onednn))

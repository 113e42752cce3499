"""Scoring the final states of a shard."""

import math
from collections.abc import Iterator
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from headscope.engine.layout import Layout
from headscope.engine.loop import Worker
from headscope.engine.metrics import Metric
from headscope.errors import HeadscopeError
from headscope.model.devices import send
from headscope.model.layers import soft_cap


class Scorer:
    """Turns final states at a layout's rows into a metric sum and a KL sum per example."""

    def __init__(self, worker: Worker, layout: Layout, metric: Metric, with_kl: bool) -> None:
        self.network, self.readout, device = worker.network, worker.readout, worker.network.device
        self.layout, self.metric, self.with_kl = layout, metric, with_kl or metric.is_kl
        self.normalizes = self.with_kl or metric.normalizes(layout)
        distinct, column = np.unique(layout.targets, return_inverse=True)
        self.vectors = self.readout.vectors(send(distinct, device))
        self.row, self.column = (
            send(layout.row, device),
            send(column.reshape(layout.row.shape), device),
        )
        self.used, self.counted = send(layout.used, device), send(layout.counted, device)
        self.right, self.wrong = send(layout.right, device), send(layout.wrong, device)

    def baseline(
        self, hidden: Tensor, draws: Tensor | None = None, out: Tensor | None = None
    ) -> Tensor:
        """Take note of the unedited final states, and score them.

        Gradients need `draws`. `out` gets the predicted distributions.
        """
        self.unedited = hidden
        if not (self.with_kl or (self.normalizes and not (draws is None and out is None))):
            return self(hidden)
        self.normalizer, self.expected, self.sampled = self.readout.describe(hidden, draws, out=out)
        return self(hidden, self.normalizer)

    def sample_only(self, hidden: Tensor, draws: Tensor) -> Tensor:
        """`baseline` for an estimate of KL alone, which scores no states: KL starts at 0."""
        self.unedited = hidden
        self.sampled = self.readout.describe(hidden, draws, with_mean=False)[2]
        return hidden.new_zeros(1, len(self.row), 2) + 0 * hidden.sum()  # NaN must get through

    def surprise(self, tokens: Tensor) -> Tensor:
        """A direction whose covariance is the Fisher matrix, from sampled tokens [row, n].

        It is one half of them against the other, in which the distribution's mean cancels.
        """
        vectors = self.readout.vectors(tokens.flatten()).unflatten(0, (1, len(tokens), 2, -1))
        if self.readout.cap is not None:
            vectors *= self.readout.slope((vectors * self.unedited[:, :, None, None]).sum(-1, True))
        plus, minus = vectors.sum(3).unbind(2)
        return torch.mul(plus - minus, self.counted[:, None] / math.sqrt(tokens.shape[1]))

    @torch.enable_grad()
    def gradient(self) -> Tensor:
        """Of the metric's sum, at the unedited final states."""
        hidden = self.unedited.clone().requires_grad_()
        normalizer = hidden.new_zeros(hidden.shape[:-1])
        if self.normalizes:  # its gradient is the expected unembedding
            normalizer = self.normalizer + ((hidden - self.unedited) * self.expected).sum(-1)
        no_gradient = HeadscopeError(
            f"this method needs the gradient of the metric {self.metric.name}; return a tensor "
            "computed with torch, not a float or an array"
        )
        try:
            total = self.metric.sums(Reading(self, hidden, normalizer)).sum()
        except RuntimeError as error:
            if "requires grad" in str(error):  # the metric called .numpy()
                raise no_gradient from error
            raise
        if not total.requires_grad:
            raise no_gradient
        return torch.autograd.grad(total, hidden)[0]

    def __call__(
        self, hidden: Tensor, normalizer: Tensor | None = None, row_kl: Tensor | None = None
    ) -> Tensor:
        """[variant, row, d_model] → [variant, batch, (metric, KL)]. The rest may be known."""
        if normalizer is None:
            normalize = self.readout.normalizer
            normalizer = normalize(hidden) if self.normalizes else torch.zeros_like(hidden[..., 0])
        reading = Reading(self, hidden, normalizer, row_kl)
        values = self.metric.sums(reading)
        return torch.stack([values, reading.kl if self.with_kl else torch.zeros_like(values)], -1)


class Reading:
    """What a metric may ask of some final states. Each part is computed when it is asked for."""

    def __init__(
        self, scorer: Scorer, hidden: Tensor, normalizer: Tensor, row_kl: Tensor | None = None
    ) -> None:
        self.scorer, self.hidden = scorer, hidden
        self._normalizer, self._row_kl = normalizer, row_kl

    @cached_property
    def _answers(self) -> Tensor:
        scorer = self.scorer
        if scorer.row.shape[1] == 1:  # text: one token a row, among thousands of different ones
            logits = (self.hidden[:, scorer.row] * scorer.vectors[scorer.column]).sum(-1)
        else:
            logits = (self.hidden @ scorer.vectors.T)[:, scorer.row, scorer.column]
        log_probs = soft_cap(logits, scorer.readout.cap) - self._normalizer[:, scorer.row]
        return (log_probs * scorer.used).sum(-1)

    @property
    def right(self) -> Tensor:
        """[variant, example]: log P(any answer). Plain text is one long answer."""
        return self._answers.masked_fill(~self.scorer.right, -torch.inf).logsumexp(-1)

    @property
    def wrong(self) -> Tensor:
        return self._answers.masked_fill(~self.scorer.wrong, -torch.inf).logsumexp(-1)

    @cached_property
    def kl(self) -> Tensor:
        """[variant, example]: from the unedited distribution, summed over the scored tokens."""
        scorer = self.scorer
        per_row = self._row_kl
        if per_row is None and scorer.readout.cap is None:
            # Σ p (log p − log p′) is linear in the logits, so it needs none of them.
            moved = ((self.hidden - scorer.unedited) * scorer.expected).sum(-1)
            per_row = self._normalizer - scorer.normalizer - moved
        elif per_row is None:
            moved = scorer.readout.capped_shift(self.hidden, scorer.unedited, scorer.normalizer)
            per_row = self._normalizer - scorer.normalizer - moved
        return scorer.layout.rows.as_queries(per_row * scorer.counted).sum(-1).clamp(min=0)

    @property
    def hits(self) -> Tensor:
        """[variant, example, answer, token]: whether each token is the likeliest one."""
        scorer = self.scorer
        likeliest = scorer.readout.likeliest(self.hidden)[:, scorer.row, 0]
        return likeliest == send(scorer.layout.targets, self.hidden.device)

    def logits(self) -> Iterator[tuple[Tensor, Tensor]]:
        """For each variant and example: its logits [pos, vocab], and its tokens."""
        layout = self.scorer.layout
        lengths = layout.batch.prompt_lengths.tolist()
        for variant in self.hidden:
            pairs = zip(variant.split(lengths), layout.rows.tokens.split(lengths), strict=True)
            yield from ((self.scorer.network.logits(states), tokens) for states, tokens in pairs)

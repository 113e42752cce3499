"""Scoring the final states of a shard."""

import math

import numpy as np
import torch
from torch import Tensor

from headscope.engine.layout import Layout
from headscope.engine.metrics import Metric
from headscope.engine.readout import Readout
from headscope.errors import HeadscopeError
from headscope.model.devices import send
from headscope.model.layers import soft_cap
from headscope.model.network import Network


class Scorer:
    """Turns final states at a layout's rows into a metric sum and a KL sum per example."""

    def __init__(
        self, network: Network, readout: Readout, layout: Layout, metric: Metric, with_kl: bool
    ) -> None:
        self._network, self._readout, self._metric = network, readout, metric
        self._with_kl = with_kl or metric.name == "kl"
        self.batch, self.rows = layout.batch, layout.rows
        device = network.device
        distinct, column = np.unique(layout.targets, return_inverse=True)
        self._targets = readout.vectors(send(distinct, device))
        self._row = send(layout.row, device)
        self._column = send(column.reshape(layout.row.shape), device)
        self._used, self.counted = send(layout.used, device), send(layout.counted, device)
        self._right, self._wrong = send(layout.right, device), send(layout.wrong, device)
        # Between single tokens at one position, the softmax's normalizer cancels.
        cancels = metric.name == "logit-diff" and layout.used.shape[-1] == 1
        self.normalizes = self._with_kl or (not cancels and metric.function is None)

    def baseline(self, hidden: Tensor, draws: Tensor | None = None) -> Tensor:
        """Take note of the unedited final states, and score them. Estimates pass `draws`."""
        self.unedited = hidden
        if not (self._with_kl or (draws is not None and self.normalizes)):
            return self(hidden)
        self._normalizer, self.expected, self.sampled = self._readout.describe(hidden, draws)
        return self._sums(hidden, self._normalizer)

    def sample_only(self, hidden: Tensor, draws: Tensor) -> Tensor:
        """`baseline` for an estimate of KL alone, which scores no states: KL starts at 0."""
        self.unedited = hidden
        self.sampled = self._readout.describe(hidden, draws, with_mean=False)[2]
        return hidden.new_zeros(1, self.batch.size, 2) + 0 * hidden.sum()  # NaN must get through

    def surprise(self, tokens: Tensor) -> Tensor:
        """A direction whose covariance is the Fisher matrix, from sampled tokens [row, n].

        It is one half of them against the other, in which the distribution's mean cancels.
        """
        vectors = self._readout.vectors(tokens.flatten()).unflatten(0, (1, len(tokens), 2, -1))
        if self._readout.cap is not None:
            vectors *= self._readout.slope(
                (vectors * self.unedited[:, :, None, None]).sum(-1, True)
            )
        plus, minus = vectors.sum(3).unbind(2)
        return torch.mul(plus - minus, self.counted[:, None] / math.sqrt(tokens.shape[1]))

    def gradient(self) -> Tensor:
        """Of the metric's sum, at the unedited final states."""
        with torch.enable_grad():
            hidden = self.unedited.clone().requires_grad_()
            normalizer = hidden.new_zeros(hidden.shape[:-1])
            if self.normalizes:  # its gradient is the expected unembedding
                normalizer = self._normalizer + ((hidden - self.unedited) * self.expected).sum(-1)
            no_gradient = HeadscopeError(
                f"--estimate needs the gradient of the metric {self._metric.name}; return a "
                "tensor computed with torch, not a float or an array"
            )
            try:
                total = self._values(hidden, normalizer).sum()
            except RuntimeError as error:
                if "requires grad" in str(error):  # the metric called .numpy()
                    raise no_gradient from error
                raise
            if not total.requires_grad:
                raise no_gradient
            return torch.autograd.grad(total, hidden)[0]

    def __call__(self, hidden: Tensor) -> Tensor:
        """[variant, row, d_model] → [variant, batch, (metric, KL)]."""
        if self.normalizes:
            return self._sums(hidden, self._readout.normalizer(hidden))
        return self._sums(hidden, hidden.new_zeros(hidden.shape[:-1]))

    def _sums(self, hidden: Tensor, normalizer: Tensor) -> Tensor:
        kl = hidden.new_zeros(len(hidden), self.batch.size)
        if self._with_kl:
            if self._readout.cap is None:
                # Σ p (log p − log p′) is linear in the logits, so it needs none of them.
                moved = ((hidden - self.unedited) * self.expected).sum(-1)
            else:
                moved = self._readout.capped_shift(hidden, self.unedited, self._normalizer)
            per_row = (normalizer - self._normalizer - moved) * self.counted
            kl = self.rows.as_queries(per_row).sum(-1).clamp(min=0)
        values = kl if self._metric.name == "kl" else self._values(hidden, normalizer)
        return torch.stack([values, kl], -1)

    def _values(self, hidden: Tensor, normalizer: Tensor) -> Tensor:
        if self._metric.function is not None:
            return self._custom(hidden)
        if self._row.shape[1] == 1:  # text: one token a row, among thousands of different ones
            logits = (hidden[:, self._row] * self._targets[self._column]).sum(-1)
        else:
            logits = (hidden @ self._targets.T)[:, self._row, self._column]
        log_probs = soft_cap(logits, self._readout.cap) - normalizer[:, self._row]
        answers = (log_probs * self._used).sum(-1)
        right = answers.masked_fill(~self._right, -torch.inf).logsumexp(-1)
        if self._metric.name == "loss":
            return -right
        wrong = answers.masked_fill(~self._wrong, -torch.inf).logsumexp(-1)
        return right - wrong if self._metric.name == "logit-diff" else right.exp() - wrong.exp()

    def _custom(self, hidden: Tensor) -> Tensor:
        lengths = self.batch.prompt_lengths.tolist()
        values = [
            self._metric.call(self._network.logits(states), tokens)
            for variant in hidden
            for states, tokens in zip(
                variant.split(lengths), self.rows.tokens.split(lengths), strict=True
            )
        ]
        return torch.stack(values).view(len(hidden), -1)

"""Whole passes that are not variants of one another: measuring a model, and its gradients."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from headscope.data.examples import Example
from headscope.engine.batching import Budget, in_shards
from headscope.engine.estimates import draws_for
from headscope.engine.intervals import Floats
from headscope.engine.layout import Layout, fed_length
from headscope.engine.metrics import Metric
from headscope.engine.readout import Readout
from headscope.engine.scoring import Scorer
from headscope.front.run import not_finite
from headscope.model.devices import fetch
from headscope.model.network import Hooks, Network


class Passes:
    def __init__(self, network: Network, metric: Metric, budget: Budget) -> None:
        self.network, self.metric, self.budget = network, metric, budget
        self._readout = Readout(network.unembedding, network.logit_cap)

    def lengths(self, examples: Sequence[Example]) -> list[int]:
        return [fed_length(example, self.metric) for example in examples]

    def _forward(self, examples: Sequence[Example], hooks: Hooks) -> tuple[Tensor, Layout, Scorer]:
        layout = Layout(examples, self.metric, self.network.device)
        residual = self.network.forward(layout.batch.rows(), hooks, outputs=layout.rows)
        scorer = Scorer(self.network, self._readout, layout, self.metric, with_kl=False)
        return self.network.final_norm(residual), layout, scorer

    @torch.no_grad()
    def measure(self, examples: Sequence[Example]) -> Floats:
        """[2, example]: the metric's sums, and their weights."""

        def work(shard: list[int]) -> list[Floats]:
            hidden, layout, scorer = self._forward([examples[index] for index in shard], {})
            return [fetch(scorer(hidden)[0, :, 0]), layout.weights]

        found = np.zeros((2, len(examples)))
        for shard, part in in_shards(self.lengths(examples), self.budget, work):
            found[:, shard] = part
        if not np.isfinite(found).all():
            raise not_finite(self.network)
        return found

    @torch.no_grad()
    def gradients(
        self,
        examples: Sequence[Example],
        hooks: Hooks,
        inputs: Sequence[Tensor],
        sampling_seed: int | None = None,
    ) -> tuple[Sequence[Tensor], float]:
        """Of the metric's sum, at `inputs`, which the hooks may add to; and the sum's weight.

        With a seed, of a number whose expected square is twice the KL that a change causes.
        """
        with torch.enable_grad():
            hidden, layout, scorer = self._forward(examples, hooks)
        passes = int(sampling_seed is not None)
        draws = draws_for(examples, layout.rows, passes, sampling_seed or 0)
        if passes:
            scorer.sample_only(hidden.detach(), draws)
            direction = scorer.surprise(scorer.sampled)
        else:
            scorer.baseline(hidden.detach(), draws)
            direction = scorer.gradient()
        return torch.autograd.grad(hidden, inputs, direction), float(layout.weights.sum())

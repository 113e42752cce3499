"""Every variant of a shard at once, from a few backward passes.

Each edit gets a gate, x + gate · (replacement − x), set to 0. The gradient at the gates is each
edit's first-order effect. KL has none, so it is taken in its Fisher form: half the squared
first-order effect on the log-probability of tokens sampled from the model. docs/patching.md
gives the reasons for the constants.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from headscope.data.examples import Example, digest_of
from headscope.engine.batching import Budget
from headscope.engine.experiment import Position
from headscope.engine.means import position_sums
from headscope.engine.progress import OnProgress
from headscope.engine.shard import Shard, shaped_for
from headscope.model.devices import send
from headscope.model.network import Hooks, Point, constant_outputs
from headscope.model.rows import Rows

_PASSES = 2  # backward passes for KL
_TOKENS_PER_PASS = 16  # averaged, so that a rare sampled token does not decide a pass
_WINDOW = 8  # positions over which first-order effects add up before they are squared
_POWER = 0.6  # of the mean over windows; below 1, a few huge windows count for less


class _Gates:
    """One differentiable pass with a gate on every head of the edited layers, at every row."""

    def __init__(self, shard: Shard) -> None:
        self._shard, experiment, scored = shard, shard.experiment, shard.layout.rows
        self._gates: list[tuple[int, Tensor, Rows]] = []  # a long pattern comes in parts
        points = [(layer, experiment.site) for layer in experiment.layers]
        hooks: Hooks = {point: partial(self._gate, point) for point in points}
        with torch.enable_grad():
            if experiment.path is None:
                rows = shard.batch.rows()
                outputs = rows if shard.is_reference else scored
                residual = shard.network.forward(rows, hooks, outputs=outputs)
                self.hidden = shard.network.final_norm(scored.take(residual, outputs))
            else:
                shard.scorer.unedited = shard.unedited()
                self.hidden = shard.edited(hooks, experiment.layers[0], None)

    def _gate(self, point: Point, x: Tensor, rows: Rows) -> Tensor:
        n_heads = self._shard.network.blocks[point[0]].attention.n_heads
        gate = x.new_zeros(1, rows.count, n_heads, dtype=torch.float32).requires_grad_()
        self._gates.append((point[0], gate, rows))
        if self._shard.is_reference:  # the means need no pass of their own
            lengths = rows.batch.prompt_lengths
            sums = position_sums(x.detach(), rows, len(lengths), lengths.sum() - len(lengths))
            values = constant_outputs(sums, rows)
        else:
            values = self._shard.supply.at(point, rows)
        return x + (shaped_for(point[1], gate, rows) * (values - x.detach())).to(x.dtype)

    def slopes(self, direction: Tensor) -> dict[int, Tensor]:
        """Per layer, [batch, pos, head]: how each gate moves the final states along `direction`."""
        gates = [gate for _, gate, _ in self._gates]
        gradients = torch.autograd.grad(self.hidden, gates, direction, retain_graph=True)
        slopes: dict[int, Tensor] = {}
        for gradient, (layer, _, rows) in zip(gradients, self._gates, strict=True):
            slopes[layer] = slopes.get(layer, 0) + rows.as_keys(gradient)[0]
        return slopes


def estimated(shard: Shard, budget: Budget, report: OnProgress, seed: int) -> tuple[Tensor, Tensor]:
    """Like `engine.exactly`, for variants of one head each."""
    experiment, scorer = shard.experiment, shard.scorer
    if not shard.live(None)[1].count:
        return shard.baseline, shard.baseline.repeat(len(experiment.variants), 1, 1)
    gates = _Gates(shard)
    is_kl, is_loss = experiment.metric.name == "kl", experiment.metric.name == "loss"
    passes = _PASSES if is_kl or is_loss or experiment.with_kl else 0
    start = scorer.sample_only if is_kl and shard.supply.final is None else scorer.baseline
    baseline = start(
        gates.hidden.detach(), draws_for(shard.examples, shard.layout.rows, passes, seed)
    )[0]
    report(2 / (passes + 3))
    first_order = {} if is_kl else gates.slopes(scorer.gradient())
    samples = []
    for done in range(passes):
        tokens = scorer.sampled[:, done * _TOKENS_PER_PASS : (done + 1) * _TOKENS_PER_PASS]
        samples.append(gates.slopes(scorer.surprise(tokens)))
        report((done + 4) / (passes + 3))

    found: dict[tuple[int, Position], Tensor] = {}  # [head, batch, (metric, KL)]
    for layer, position in {(v.first_layer, v.position) for v in experiment.variants}:
        cells = shard.batch.real
        if position is not None:
            cells = shard.batch.slots == shard.slots(position)[:, None]
        mask = send(cells[..., None], shard.network.device)
        n_heads = shard.network.blocks[layer].attention.n_heads
        kl = baseline.new_zeros(shard.batch.size, n_heads)
        if samples:
            kl = _fisher(torch.stack([sample[layer] for sample in samples]) * mask, shard, position)
        # The change in loss is exactly KL plus a term that is linear in the final states.
        change = kl if is_kl else (first_order[layer] * mask).sum(1) + kl * is_loss
        found[layer, position] = baseline + torch.stack([change.T, kl.T], -1)
    sums = [
        found[variant.first_layer, variant.position][shard.network.index_of(variant.heads[0])]
        for variant in experiment.variants
    ]
    return baseline, torch.stack(sums)


def draws_for(examples: Sequence[Example], scored: Rows, passes: int, seed: int) -> Tensor:
    """Uniform numbers [row, sample, 2], seeded by each example's tokens and not by its place."""
    draws = []
    for example, count in zip(examples, scored.chosen.sum(1), strict=True):
        rng = np.random.default_rng(list(digest_of(seed, example.tokens)[:16]))
        draws.append(rng.random((count, passes * _TOKENS_PER_PASS, 2), np.float32))
    return send(np.concatenate(draws), scored.batch.device)


def _smoothed(x: Tensor, window: Tensor) -> Tensor:
    """Weighted sums around each place of the last axis."""
    return F.conv1d(x.reshape(-1, 1, x.shape[-1]), window[None, None], padding="same").view(x.shape)


def _fisher(slopes: Tensor, shard: Shard, position: Position) -> Tensor:
    """[pass, batch, pos, head] → KL as [batch, head].

    Squaring the sum over all positions is unbiased. It is also right where there is one edited
    position or one answer, but in running text it is too noisy to rank by: edits far apart move
    different predictions, so their products are noise. There, sums are taken in windows.
    """
    if position is not None or shard.examples[0].answers:
        return slopes.sum(2).square().mean(0) / 2
    real = send(shard.layout.fed, slopes.device)
    places = torch.arange(-3 * _WINDOW, 3 * _WINDOW + 1, device=slopes.device)
    window = (-2 * (places / _WINDOW).square()).exp().float()
    # Scaled so that each position's own square is counted exactly once.
    coverage = _smoothed(real.float(), window.square()).clamp(min=1).sqrt()
    sums = _smoothed((slopes / coverage[..., None]).mT, window).mT
    local = sums.square().mean(0) * real[..., None] / 2
    count = real.sum(1, keepdim=True).clamp(min=1)
    steady = (local.pow(_POWER).sum(1) / count).pow(1 / _POWER) * count
    # That mean runs low; the layer's typical head says by how much.
    ratios = (local.sum(1) / steady).nan_to_num(1, 1).sort(-1).values
    return steady * ratios[:, ratios.shape[-1] // 2, None]

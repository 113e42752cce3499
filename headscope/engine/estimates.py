"""Every variant of a shard at once, from a few backward passes.

Each place gets an edit that keeps everything. The gradient in what it keeps is each variant's
first-order effect, with the sign turned. KL has none, so it is taken in its Fisher form: half the
squared first-order effect on the log-probability of tokens sampled from the model.

In running text, effects are summed in windows before they are squared. Squaring each position alone
overstates heads whose effects cancel between neighbours, and squaring a whole example's sum is too
noisy. The windows' power mean is scaled back by the layer's median head.
"""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from headscope.data.examples import digest_of
from headscope.engine.progress import OnProgress
from headscope.engine.shard import Shard
from headscope.model.devices import send
from headscope.model.edits import Edit, Source, Start
from headscope.model.network import Hook, Hooks, Network
from headscope.model.nodes import HEAD_SITES, Node, Place, Position
from headscope.model.rows import Rows

_PASSES = 2  # backward passes for KL
_TOKENS_PER_PASS = 16  # averaged, so that a rare sampled token does not decide a pass
_WINDOW = 8  # positions over which first-order effects add up before they are squared
_POWER = 0.6  # of the mean over windows; below 1, a few huge windows count for less


def gated(network: Network, keeps: dict[Place, Tensor], source: Source | None) -> dict[Place, Hook]:
    """Hooks that keep so much of each place: tensors that broadcast against [batch, pos, head]."""
    edits = [Edit((Node(site, layer),), keep, source) for (layer, site), keep in keeps.items()]
    return {place: hook for edit in edits for place, hook in network.hooks_for([edit]).items()}


def _differentiable(shard: Shard, hooks: Hooks) -> Tensor:
    """The final states at the scored rows, in a pass that gradients can go back through."""
    network, scored = shard.network, shard.layout.rows
    if shard.route.to == "everywhere":
        outputs = shard.batch.rows() if shard.feeds_all else scored
        with torch.enable_grad():
            residual = network.forward(shard.batch.rows(), shard.tapped(hooks), outputs=outputs)
            return network.final_norm(scored.take(residual, outputs))
    shard.scorer.unedited = shard.unedited()
    senders = {node for variant in shard.experiment.variants for node in variant.nodes}
    start = Start(min(node.layer for node in senders), True, frozenset([None]))
    with torch.enable_grad():
        return shard.edited(hooks, start, senders)


@torch.no_grad()
def gradients(
    shard: Shard, hooks: Hooks, inputs: Sequence[Tensor], sampling_seed: int | None = None
) -> tuple[Sequence[Tensor], Tensor]:
    """Of the metric's sum, at `inputs`, which the hooks may add to; and that sum.

    With a seed, of a number whose expected square is twice the KL that a change causes.
    """
    hidden, scorer = _differentiable(shard, hooks), shard.scorer
    draws = _draws(shard.layout.rows, int(sampling_seed is not None), sampling_seed or 0)
    if sampling_seed is None:
        sums, direction = scorer.baseline(hidden.detach(), draws), scorer.gradient()
    else:
        sums, direction = (
            scorer.sample_only(hidden.detach(), draws),
            scorer.surprise(scorer.sampled),
        )
    return torch.autograd.grad(hidden, inputs, direction), sums[..., 0].sum()


def estimated(
    shard: Shard, variants: Sequence[Edit], on_progress: OnProgress, seed: int
) -> tuple[Tensor, Tensor]:
    """Like `exactly`, for variants of one node each."""
    network, batch, scorer, metric = shard.network, shard.batch, shard.scorer, shard.scorer.metric
    if not shard.live(frozenset([None]))[1].count:
        return shard.baseline, shard.baseline.repeat(len(variants), 1, 1)
    gates = {}
    for layer, site in shard.experiment.places:
        shape = batch.size, batch.width, len(network.heads_of(layer)) if site in HEAD_SITES else 1
        gates[layer, site] = torch.ones(shape, device=network.device, requires_grad=True)
    hidden = _differentiable(shard, gated(network, gates, shard.supply.source))

    def slopes(direction: Tensor) -> dict[Place, Tensor]:
        """[batch, pos, head]: how replacing each cell moves the final states along `direction`."""
        parts = torch.autograd.grad(hidden, [*gates.values()], -direction, retain_graph=True)
        return dict(zip(gates, parts, strict=True))

    passes = _PASSES if scorer.with_kl or metric.is_loss else 0
    start = scorer.sample_only if metric.is_kl and shard.supply.final is None else scorer.baseline
    baseline = start(hidden.detach(), _draws(shard.layout.rows, passes, seed))[0]
    on_progress(2 / (passes + 3))
    first_order = {} if metric.is_kl else slopes(scorer.gradient())
    samples = []
    for done in range(passes):
        tokens = scorer.sampled[:, done * _TOKENS_PER_PASS : (done + 1) * _TOKENS_PER_PASS]
        samples.append(slopes(scorer.surprise(tokens)))
        on_progress((done + 4) / (passes + 3))

    nodes = [variant.nodes[0] for variant in variants]
    sums: dict[tuple[Place, Position], Tensor] = {}  # [head, batch, (metric, KL)]
    for place, position in {(node.place, node.position) for node in nodes}:
        cells = batch.real if position is None else batch.slots == batch.slots_of(position)[:, None]
        mask, kl = send(cells[..., None], network.device), torch.zeros_like(gates[place][:, 0])
        if samples:
            kl = _fisher(torch.stack([sample[place] for sample in samples]) * mask, shard, position)
        # The change in loss is exactly KL plus a term that is linear in the final states.
        change = kl if metric.is_kl else (first_order[place] * mask).sum(1) + kl * metric.is_loss
        sums[place, position] = baseline + torch.stack([change.T, kl.T], -1)
    columns = (0 if n.head is None else network.heads_of(n.layer).index(n.head) for n in nodes)
    pairs = zip(nodes, columns, strict=True)
    return baseline, torch.stack([sums[node.place, node.position][at] for node, at in pairs])


def _draws(scored: Rows, passes: int, seed: int) -> Tensor:
    """Uniform numbers [row, sample, 2], seeded by each example's tokens and not by its place."""
    draws = []
    for example, count in zip(scored.batch.examples, scored.chosen.sum(1), strict=True):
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
    if position is not None or shard.layout.has_answers:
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

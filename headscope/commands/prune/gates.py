"""Learned hard-concrete gates on frozen weights (Voita et al. 2019; Louizos et al. 2018)."""

import math
from functools import partial

import numpy as np
import torch
from torch import Tensor

from headscope.commands.prune.choice import Situation, Unit
from headscope.data.examples import spread_over
from headscope.model.devices import send
from headscope.model.network import Hooks
from headscope.model.rows import Rows

UPDATES, TOKENS_PER_UPDATE = 32, 256
_TEMPERATURE, _LOW, _HIGH = 2 / 3, -0.1, 1.1
_START, _RATE = 2.0, 0.2  # of the gates' log-odds
_PRICE = 0.02  # in the metric's units, of each open gate beyond the wanted number


def hard_concrete(log_odds: Tensor, uniform: Tensor) -> Tensor:
    """A gate in [0, 1] that is exactly 0, or exactly 1, with a probability of its own."""
    soft = torch.sigmoid((uniform.logit(1e-6) + log_odds) / _TEMPERATURE)
    return (soft * (_HIGH - _LOW) + _LOW).clamp(0, 1)


def open_probability(log_odds: Tensor) -> Tensor:
    return torch.sigmoid(log_odds - _TEMPERATURE * math.log(-_LOW / _HIGH))


def by_gates(now: Situation, count: int) -> list[Unit]:
    """Train a gate per unit, with `count` fewer open than there are, and take the most closed."""
    network, rng = now.passes.network, np.random.default_rng([now.seed, now.number])
    log_odds = torch.full([len(now.units)], _START, device=network.device, requires_grad=True)
    optimizer = torch.optim.Adam([log_odds], lr=_RATE)
    # Per layer and head: its unit. The one past the end is the gate that stays open.
    owners = {
        layer: np.full(network.blocks[layer].attention.n_heads, len(now.units))
        for layer in now.layers
    }
    for index, unit in enumerate(now.units):
        owners[unit[0].layer][now.places(unit)] = index
    closed = {layer: 0.0 if now.repair == "none" else now.means[layer][1] for layer in now.layers}

    def gated(gates: Tensor, layer: int, x: Tensor, rows: Rows) -> Tensor:
        gate = gates[send(owners[layer], x.device), None]
        return (gate * x + (1 - gate) * closed[layer]).to(x.dtype)

    sign = -1 if now.passes.metric.compares_answers else 1
    for _ in range(UPDATES):
        examples = spread_over(now.calibration, TOKENS_PER_UPDATE, int(rng.integers(1 << 30)))
        with torch.enable_grad():
            uniform = send(rng.random(len(now.units), np.float32), network.device)
            gates = torch.cat([hard_concrete(log_odds, uniform), uniform.new_ones(1)])
            excess = open_probability(log_odds).sum() - (len(now.units) - count)
            (price,) = torch.autograd.grad(_PRICE * excess.relu(), log_odds)
        hooks: Hooks = {(layer, "out"): partial(gated, gates, layer) for layer in now.layers}
        (slope,), weight = now.passes.gradients(examples, hooks, [log_odds])
        log_odds.grad = sign * slope / weight + price
        optimizer.step()
    return [now.units[index] for index in log_odds.argsort(stable=True)[:count].tolist()]

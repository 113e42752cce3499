"""Removing heads step by step, and measuring the damage on held-out examples."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from headscope.commands.prune import choice
from headscope.commands.prune.choice import Choose, Situation, Unit
from headscope.commands.prune.gates import by_gates
from headscope.commands.prune.repairer import Repairer
from headscope.commands.prune.split import Split
from headscope.commands.prune.unique import by_unique_part
from headscope.engine.batching import Budget
from headscope.engine.intervals import Floats, mean_interval
from headscope.engine.metrics import Metric
from headscope.engine.passes import Passes
from headscope.engine.progress import OnProgress, silent
from headscope.front.model import Model
from headscope.jobs.store import Store
from headscope.model.network import Network
from headscope.model.nodes import Head
from headscope.weights.export import with_output_biases

METHODS: dict[str, Choose] = {
    "unique": by_unique_part,
    "michel": choice.by_gradient,
    "gates": by_gates,
    "ablation": choice.by_ablation,
    "random": choice.at_random,
}
CONTROL_POINTS = 3
_KEPT_BY_DEFAULT = 0.9


@dataclass(frozen=True)
class Settings:
    method: str
    repair: str
    metric: Metric
    is_task: bool
    units: Sequence[Unit]
    most: int  # heads to remove
    limit: float | None  # on the damage; None for a task's default, and inf for none
    step: int | None
    controls: int
    seed: int
    output_bias: bool

    def step_size(self, n_heads: int, left: int) -> int:
        """A task's last heads each matter, so its steps shrink."""
        usual = math.ceil(n_heads / 12)
        return self.step or (max(1, min(usual, left // 6)) if self.is_task else usual)


class Point(NamedTuple):
    heads: list[Head]  # that are gone, in the order they went
    sums: Floats  # [2, example]: the held-out metric's sums, and their weights
    quick: bool  # whether a refit, if there is one, was of the quick kind


class Pruner:
    """Each choice and each measurement is kept in the store, so a rerun replays them at once."""

    def __init__(
        self, model: Model, data: Split, settings: Settings, budget: Budget, store: Store
    ) -> None:
        self.model, self.settings, self.store = model, settings, store
        self._data, self._budget = data, budget
        layers = {unit[0].layer for unit in settings.units}
        self.repairer = Repairer(
            model, settings.repair, layers, data.calibration, budget, settings.output_bias
        )
        self.gone: list[Head] = []
        self.whole = self.measured([]).sums
        self.points = [Point([], self.whole, quick=False)]

    def _passes(self, network: Network) -> Passes:
        return Passes(network, self.settings.metric, self._budget)

    def measured(self, heads: list[Head], full: bool = False, report: OnProgress = silent) -> Point:
        def measure() -> dict[str, Floats]:
            passes = self._passes(self.repairer(heads, full, report))
            return {"sums": passes.measure(self._data.held_out.items)}

        found = self.store.remembered("measure", self.repairer.key(heads, full), measure)
        return Point(heads, found["sums"], quick=not full)

    @property
    def baseline(self) -> float:
        return float(self.whole[0].sum() / self.whole[1].sum())

    @cached_property
    def has_behaviour(self) -> bool:
        """A share of a difference that may be zero, or points the wrong way, means nothing."""
        whole = mean_interval(self.whole[:1], self.whole[1])
        return not self.settings.metric.compares_answers or bool(
            np.fmin(whole.low, whole.mean)[0] > 0
        )

    @property
    def limit(self) -> float:
        if self.settings.limit is not None:
            return self.settings.limit
        if self.settings.metric.compares_answers:
            return abs(self.baseline) * (1 - _KEPT_BY_DEFAULT)
        return -math.log(_KEPT_BY_DEFAULT)

    def _is_within_limit(self, point: Point) -> bool:
        effect = point.sums[0].sum() / point.sums[1].sum() - self.baseline
        return bool(
            (abs(effect) if self.settings.metric.compares_answers else effect) <= self.limit
        )

    def _chosen(self, units: Sequence[Unit], count: int) -> list[Unit]:
        own = self.settings

        def choose() -> dict[str, Any]:
            # A random order needs no repaired model, and the only choice needs no method.
            is_blind = own.method == "random" or (count >= len(units) and self.limit == math.inf)
            whole = self._passes(self.model.network)
            passes = whole if is_blind else self._passes(self.repairer(self.gone, full=False))
            examples, number = self._data.calibration.items, len(self.points) - 1
            now = Situation(
                passes, whole, examples, units, own.repair, own.is_task, own.seed, number
            )
            chosen = METHODS["random" if is_blind else own.method](now, count)
            return {"units": np.array([units.index(unit) for unit in chosen])}

        found = self.store.remembered("choose", (self.gone, count), choose)
        return [units[index] for index in found["units"]]

    def steps(self) -> Iterator[int]:
        """Extends `gone` and `points`, and yields how many heads are gone after each step."""
        own, n_heads = self.settings, len(self.model.heads)
        ceiling, full = n_heads, False
        while units := [
            u for u in own.units if u[0] not in self.gone and len(self.gone) + len(u) <= own.most
        ]:
            count = len(self.gone)
            size = min(ceiling, own.step_size(n_heads, n_heads - count), own.most - count)
            chosen = self._chosen(units, max(1, size // max(map(len, units))))
            while chosen:
                heads = [*self.gone, *(head for unit in chosen for head in unit)]
                if len(heads) == own.most and self.limit == math.inf:
                    self.gone = heads  # `finish` measures it, after its full repair
                    return
                if self._is_within_limit(point := self.measured(heads, full)):
                    break
                if own.repair == "refit" and not full:  # near the limit, only the real thing tells
                    full = True
                    continue
                chosen = chosen[: len(chosen) // 2]
                ceiling = max(1, sum(map(len, chosen)))
            if not chosen:
                return
            self.gone = heads
            self.points.append(point)
            yield len(heads)

    def finish(self, report: OnProgress) -> Network:
        """The final model. Its full repair is dropped if only the quick one is within the limit."""
        last = self.measured(self.gone, True, report)
        if is_kept := self._is_within_limit(last):
            self.points = [*(point for point in self.points if point.heads != self.gone), last]
        network = self.repairer(self.gone, is_kept, report)
        return with_output_biases(network) if self.gone and self.settings.output_bias else network

    def control_sets(self) -> list[tuple[int, list[Head]]]:
        """Per random order and for a few of the steps: as many heads, taken in that order."""
        own = self.settings
        counts = sorted({len(self.gone), *(len(point.heads) for point in self.points)} - {0})
        places = {
            math.ceil(len(counts) * (i + 1) / CONTROL_POINTS) - 1 for i in range(CONTROL_POINTS)
        }
        sets = []
        for order in range(own.controls if counts else 0):
            shuffled = np.random.default_rng([own.seed, order]).permutation(len(own.units))
            units = [own.units[index] for index in shuffled]
            sets += [(order, _filled(units, counts[place])) for place in sorted(places)]
        return sets


def _filled(units: Sequence[Unit], count: int) -> list[Head]:
    """Up to `count` heads, in whole units. Groups differ in size once a model has been pruned."""
    heads: list[Head] = []
    for unit in units:
        if len(heads) + len(unit) <= count:
            heads += unit
    return heads

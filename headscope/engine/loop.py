"""The one loop: units of work go to a runner, and what they give goes to a sink.

By default the runner is this process and the sink keeps nothing. `jobs` has the others: Ray,
and a resume folder.
"""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol, TypeAlias

from numpy.typing import NDArray
from torch import Tensor

from headscope.engine.batching import Budget, in_shards
from headscope.engine.progress import OnProgress, silent, staged
from headscope.engine.readout import Readout
from headscope.model.network import Network

Arrays: TypeAlias = dict[str, NDArray[Any]]


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


@dataclass
class Worker:
    """What a unit runs on."""

    network: Network
    budget: Budget
    latest: dict[object, Any] = field(default_factory=dict)  # what the next unit may reuse
    copies: dict[object, Tensor] = field(default_factory=dict)  # of weights, for faster products
    too_large: set[object] = field(default_factory=set)  # edits, when last tried in low precision

    @cached_property
    def readout(self) -> Readout:
        self.network.require_logits("a metric")
        return Readout(self.network.unembedding, self.network.logit_cap)


# It carries all that it needs, so it can be sent to another process.
Unit: TypeAlias = Callable[[Worker, OnProgress], Arrays]


class Runner(Protocol):
    def run(
        self, names: Sequence[str], make: Callable[[str], Unit]
    ) -> Iterator[tuple[str, Arrays]]:
        """What each name's unit gave, once, in any order."""


class Sink:
    def get(self, name: str) -> Arrays | None:
        return None

    def put(self, name: str, arrays: Arrays) -> None:
        pass


@dataclass(frozen=True)
class Plan:
    """How work is cut. A resume folder keeps its first plan, whatever machine goes on with it."""

    tokens: int
    sequences: int | None
    passes: int  # in a unit

    @classmethod
    def of(cls, budget: Budget, passes: int = 16) -> "Plan":
        return cls(budget.tokens, budget.sequences, passes)

    def shards(self, lengths: Sequence[int], most: int | None = None) -> list[list[int]]:
        budget = Budget(self.tokens, self.sequences)
        return [shard for shard, _ in in_shards(lengths, budget.with_shards_of(most))]


@dataclass(frozen=True)
class Loop:
    worker: Worker
    plan: Plan
    sink: Sink = field(default_factory=Sink)
    runner: Runner | None = None

    @classmethod
    def here(cls, network: Network, budget: Budget) -> "Loop":
        return cls(Worker(network, budget), Plan.of(budget))

    def run(
        self,
        costs: Mapping[str, float],
        make: Callable[[str], Unit],
        on_progress: OnProgress = silent,
    ) -> Iterator[Arrays]:
        """What the units named in `costs` give. Those that the sink has are not run again."""
        missing = []
        for name in costs:
            if (arrays := self.sink.get(name)) is None:
                missing.append(name)
            else:
                yield arrays
        total, done = sum(costs[name] for name in missing), 0.0
        remote = self.runner and self.runner.run(missing, make)
        for name in missing:
            if remote:
                name, arrays = next(remote)
            else:
                part = staged(on_progress, done / total, (done + costs[name]) / total)
                arrays = make(name)(self.worker, part)
            self.sink.put(name, arrays)
            done += costs[name]
            on_progress(done / total)
            yield arrays
        self.worker.latest.clear()

    def once(self, kind: str, key: object, unit: Unit, on_progress: OnProgress = silent) -> Arrays:
        """A single unit, whose outcome depends on `key` alone."""
        (arrays,) = self.run({f"{kind}-{digest(key)[:16]}": 1}, lambda name: unit, on_progress)
        return arrays

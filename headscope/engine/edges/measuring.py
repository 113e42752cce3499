"""Circuits run exactly, as units for the loop: a shard of pairs × a group of circuits each."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from headscope.data.examples import Example
from headscope.engine.batching import in_shards
from headscope.engine.edges.circuit import run_circuit, wire
from headscope.engine.edges.graph import Graph
from headscope.engine.edges.pairs import Pairs
from headscope.engine.edges.scores import not_finite
from headscope.engine.intervals import Floats
from headscope.engine.layout import fed_length
from headscope.engine.loop import Arrays, Loop, Sink, Worker, digest
from headscope.engine.metrics import Metric
from headscope.engine.progress import OnProgress, silent
from headscope.engine.scoring import Scorer
from headscope.engine.sweep import check_same_values
from headscope.model.devices import fetch, send
from headscope.model.rows import Bools


class Outcome(NamedTuple):
    """Sums for each example."""

    values: Floats
    kl: Floats


@dataclass(frozen=True)
class CircuitUnit:
    """Its sums are [the whole model, the corrupt run, then circuits; example; (metric, KL)]."""

    graph: Graph
    examples: Sequence[Example]
    numbers: list[int]  # of the examples, among all
    metric: Metric
    circuits: Sequence[NDArray[np.uint8]]  # their working edges, as packed bits

    @torch.no_grad()
    def sums(self, worker: Worker, pairs: Pairs, on_progress: OnProgress = silent) -> torch.Tensor:
        scorer = Scorer(worker, pairs.layout, self.metric, with_kl=True)
        sums = [scorer.baseline(pairs.clean_final), scorer(pairs.corrupt_final)]
        for done, bits in enumerate(self.circuits, 1):
            working = np.unpackbits(bits, count=len(self.graph)).astype(bool)
            mask = send(working.astype(np.float32), worker.network.device)
            sums.append(scorer(run_circuit(pairs, wire(self.graph, working), mask)))
            on_progress(done / len(self.circuits))
        return torch.cat(sums)

    def __call__(self, worker: Worker, on_progress: OnProgress) -> Arrays:
        sums = np.zeros((len(self.circuits) + 2, len(self.examples), 2))
        weights = np.zeros((2, len(self.examples)))
        lengths = [fed_length(example, self.metric) for example in self.examples]
        for indices, attempt in in_shards(lengths, worker.budget):
            with attempt:
                pairs = Pairs(worker, self.graph, [self.examples[i] for i in indices], self.metric)
                sums[:, indices] = fetch(self.sums(worker, pairs, on_progress))
                weights[:, indices] = pairs.layout.weights, pairs.layout.kl_weights
        if not np.isfinite(sums).all():
            raise not_finite(worker.network, self.metric)
        return {"sums": sums, "weights": weights, "examples": np.array(self.numbers, np.int64)}


@dataclass
class Bench:
    """Runs circuits on one set of pairs. Those with the same working edges are run once."""

    loop: Loop
    graph: Graph
    examples: Sequence[Example]
    metric: Metric
    whole: Outcome = field(init=False)
    empty: Outcome = field(init=False)
    weights: Outcome = field(init=False)  # what the sums are divided by
    _outcomes: dict[str, Outcome] = field(default_factory=dict)

    def start(self, on_progress: OnProgress = silent) -> None:
        """Run the clean and the corrupt prompts."""
        is_resumed = self.loop.sink.get(f"{_stage({})}-0") is not None
        self._run({}, on_progress)
        if is_resumed and self.metric.reads_logits:  # a user's function may read anything
            fresh = Bench(replace(self.loop, sink=Sink()), self.graph, self.examples, self.metric)
            fresh.start()
            check_same_values(self.loop, self.whole.values, fresh.whole.values)
        self._outcomes[_name(np.packbits(np.zeros(len(self.graph), bool)))] = self.empty

    def measure(self, circuits: Iterable[Bools], on_progress: OnProgress = silent) -> list[Outcome]:
        packed = [np.packbits(self.graph.working(circuit)) for circuit in circuits]
        names = [*map(_name, packed)]
        if new := {
            n: bits for n, bits in zip(names, packed, strict=True) if n not in self._outcomes
        }:
            self._run(new, on_progress)
        return [self._outcomes[name] for name in names]

    def _run(self, circuits: dict[str, NDArray[np.uint8]], on_progress: OnProgress) -> None:
        shards = self.loop.plan.shards([fed_length(e, self.metric) for e in self.examples])
        by_name = {f"{_stage(circuits)}-{number}": shard for number, shard in enumerate(shards)}

        def make(name: str) -> CircuitUnit:
            examples = [self.examples[index] for index in by_name[name]]
            return CircuitUnit(
                self.graph, examples, by_name[name], self.metric, [*circuits.values()]
            )

        sums = np.zeros((len(circuits) + 2, len(self.examples), 2))
        weights = np.zeros((2, len(self.examples)))
        costs = {name: len(shard) for name, shard in by_name.items()}
        for unit in self.loop.run(costs, make, on_progress):
            sums[:, unit["examples"]], weights[:, unit["examples"]] = unit["sums"], unit["weights"]
        whole, empty, *outcomes = (Outcome(*part.T) for part in sums)
        self._outcomes |= zip(circuits, outcomes, strict=True)
        if not circuits:
            self.whole, self.empty, self.weights = whole, empty, Outcome(*weights)


def _stage(circuits: Iterable[str]) -> str:
    """Units are named after their circuits, so a resumed run can never take another's numbers."""
    return f"circuits{digest([*circuits])[:16]}"


def _name(bits: NDArray[np.uint8]) -> str:
    return hashlib.sha256(bits.tobytes()).hexdigest()

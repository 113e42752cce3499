"""Sweeping the members of a circuit, with everything outside it ablated."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from headscope.engine.loop import Worker
from headscope.engine.progress import OnProgress, staged
from headscope.engine.replacements import Fixed
from headscope.engine.scoring import Scorer
from headscope.engine.shard import Shard, exactly
from headscope.model.edits import Edit


class _AgainstWhole(Scorer):
    """Scores a view's states with the whole model's scorer, which is where KL is taken from."""

    def __init__(self, whole: Scorer) -> None:
        self._whole = whole

    def baseline(self, hidden: Tensor, *_: object, **__: object) -> Tensor:
        self.unedited = hidden
        return self._whole(hidden)

    def __call__(self, hidden: Tensor, *_: object, **__: object) -> Tensor:
        return self._whole(hidden)


def within_circuit(
    shard: Shard, variants: Sequence[Edit], on_progress: OnProgress, n_sets: int
) -> tuple[Tensor, Tensor]:
    """A `Method` whose variants are a circuit, `n_sets` − 1 other sets, and then its members.

    The circuit is run as a view, so a member's removal restarts at that member's own layer and
    position, and costs a small part of a pass.
    """
    circuit, others, members = variants[0], variants[1:n_sets], variants[n_sets:]
    split = n_sets / (n_sets + len(members) / 4)
    baseline, of_others = exactly(shard, others, staged(on_progress, 0, split))

    source, examples = shard.supply.source, shard.batch.examples
    view = replace(shard.network, edits=(*shard.network.edits, replace(circuit, source=source)))
    worker = Worker(view, shard.worker.budget)
    worker.readout = shard.worker.readout
    part = replace(shard.experiment, examples=examples, variants=members, replacement=Fixed(source))
    inside = Shard(worker, part, range(len(examples)))
    inside.scorer = _AgainstWhole(shard.scorer)
    of_circuit, of_members = exactly(inside, members, staged(on_progress, split, 1))
    return baseline, torch.cat([of_circuit[None], of_others, of_members])

"""Low-precision products on the change that an edit makes.

For each linear map, the unedited pass leaves its input x and output y in float32. An edited pass
then takes y′ = y + W·(x′ − x) in low precision, so rounding scales with the change and not with
the activation. Norms, attention and activations stay in float32.
"""

import math
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from headscope.engine.loop import Worker
from headscope.engine.scoring import Scorer
from headscope.model.devices import cpu_multiplies
from headscope.model.layers import Linear, Multiply, soft_cap
from headscope.model.network import Network, Products
from headscope.model.rows import Rows

_VOCABULARY_TILE = 256  # the vocabulary is padded to whole ones, which GPUs need for full speed
_CPU_SLICE, _GPU_SLICE = 512, 4096


def _product(change: Tensor, weight: Tensor) -> Tensor:
    """change @ weight.T. A CPU without the instructions gets the same rounding by emulation."""
    if weight.is_cpu and not cpu_multiplies(weight.dtype):
        return F.linear(change.float(), weight.float()).to(weight.dtype)
    return F.linear(change, weight)


def _row_dots(x: Tensor, vectors: Tensor) -> Tensor:
    """[variant, row, n] and [1, row, n] → [variant, row], without a temporary of x's size.

    With the vectors on the right, the same product takes several times as long on a CPU.
    """
    return torch.bmm(vectors[0, :, None], x.permute(1, 2, 0))[:, 0].T


def bytes_per_token(network: Network, corrects: bool) -> tuple[int, int]:
    """What the blocks keep of each token that is fed, and the readout of each that is scored."""
    widths = sum(sum(linear.weight.shape) for block in network.blocks for linear in block.linears)
    return 4 * widths * (1 + corrects), 4 * len(network.unembedding) * (1 + bool(network.logit_cap))


@dataclass(frozen=True)
class _Known:
    """One linear map in the unedited pass. Each tensor is [1, row, …]."""

    rows: Rows
    x: Tensor
    y: Tensor
    slopes: tuple[Tensor, ...] = ()  # of the metric, at x (through this map alone) and at y

    def at(self, rows: Rows) -> "_Known":
        x, y, *slopes = (rows.take(part, self.rows) for part in (self.x, self.y, *self.slopes))
        return _Known(rows, x, y, tuple(slopes))


class Recording(Products):
    """The unedited pass, which notes every map from the layer `first` on."""

    def __init__(self, first: int, products: Products) -> None:
        self._first, self._products, self.known = first, products, dict[Linear, _Known]()

    def multiply(self, layer: int, rows: Rows) -> Multiply:
        multiply = self._products.multiply(layer, rows)
        return multiply if layer < self._first else partial(self._note, multiply, rows)

    def _note(self, multiply: Multiply, rows: Rows, linear: Linear, x: Tensor) -> Tensor:
        if not linear.weight.numel():
            return linear(x)
        if torch.is_grad_enabled():
            x = x.view_as(x) if x.requires_grad else x.detach().requires_grad_()
        y = multiply(linear, x)
        self.known[linear] = _Known(rows, x, y)
        return y if y.requires_grad else y.clone()  # an activation function may overwrite it

    def add_slopes(self, hidden: Tensor, direction: Tensor) -> None:
        ends = [end for known in self.known.values() for end in (known.x, known.y)]
        with torch.enable_grad():  # as `grad_outputs`, the direction would import all of SymPy
            total = (hidden * direction).sum()
        slopes = torch.autograd.grad(total, ends, materialize_grads=True) if ends else ()
        for index, (linear, known) in enumerate(self.known.items()):
            both = tuple(slopes[2 * index : 2 * index + 2])
            self.known[linear] = replace(known, x=known.x.detach(), y=known.y.detach(), slopes=both)


class ChangedProducts(Products):
    """One edited pass.

    To first order, a map's rounding adds g_y·Δy − g_x·Δx to the metric. Where the slopes g are
    known, `rounding` [variant, example] adds those up, to be subtracted.
    """

    def __init__(self, worker: Worker, recording: Recording, dtype: torch.dtype) -> None:
        self._copies, self._known, self._dtype = worker.copies, recording.known, dtype
        self.rounding: Tensor | float = 0.0

    def multiply(self, layer: int, rows: Rows) -> Multiply:
        return partial(self._changed, rows)

    def _weight(self, linear: Linear) -> Tensor:
        if (linear, self._dtype) not in self._copies:
            self._copies[linear, self._dtype] = linear.weight.T.to(self._dtype).contiguous()
        return self._copies[linear, self._dtype]

    def _changed(self, rows: Rows, linear: Linear, x: Tensor) -> Tensor:
        if linear not in self._known:
            return linear(x)
        known, weight = self._known[linear].at(rows), self._weight(linear)
        # Float16 is a GPU's, which mixes types in one pass over memory; a CPU would make copies.
        if self._dtype == torch.float16 and not known.slopes:
            change = torch.sub(x, known.x, out=torch.empty_like(x, dtype=self._dtype))
            return known.y + _product(change, weight)
        change = x - known.x
        moved = _product(change.to(self._dtype), weight).float()
        if known.slopes:
            error = _row_dots(moved, known.slopes[1]) - _row_dots(change, known.slopes[0])
            self.rounding = self.rounding + rows.as_queries(error).sum(-1)
        return moved.add_(known.y)


class ChangedReadout:
    """The normalizer and KL of edited final states, from the change δ in their logits.

    With p the unedited distribution, the normalizer rises by log Σ p·exp(δ), and KL is that less
    Σ p·δ. The first-order part is known in float32, so only what is left of it is rounded. A δ
    too large for this form gives infinity or NaN, and its variant is redone.
    """

    def __init__(self, worker: Worker, scorer: Scorer, dtype: torch.dtype) -> None:
        size = math.ceil(len(worker.network.unembedding) / _VOCABULARY_TILE) * _VOCABULARY_TILE
        if ("unembedding", dtype) not in worker.copies:
            worker.copies["unembedding", dtype] = worker.readout.centred(size, dtype)
        self._weights, self._scorer = worker.copies["unembedding", dtype], scorer
        self.probabilities = worker.readout.centre.new_zeros(scorer.layout.rows.count, size)
        self._logits: Tensor | None = None  # before a cap, if there is one
        self._total: Tensor | None = None

    def __call__(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """[variant, row, d_model] → two of [variant, row]."""
        scorer, change = self._scorer, hidden - self._scorer.unedited
        if self._total is None:
            self._total = self.probabilities.sum(-1)  # 1, but for rounding
        excess, moved, linear = self._sums(change.to(self._weights.dtype))
        rise = torch.log1p(excess / self._total)
        first_order = _row_dots(change, scorer.expected)
        return scorer.normalizer + (rise - linear + first_order), rise - moved

    def _sums(self, change: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Σ p·(exp(δ) − 1), Σ p·δ, and the part of the latter that is linear under a cap."""
        readout, size = self._scorer.readout, _CPU_SLICE if change.is_cpu else _GPU_SLICE
        if readout.cap is not None and self._logits is None:
            unembedding = readout.centred(len(self._weights), torch.float32)
            self._logits = self._scorer.unedited @ unembedding.T
        excess, moved, linear = change.new_zeros(3, *change.shape[:2], dtype=torch.float32)
        for start in range(0, len(self._weights), size):
            columns = slice(start, start + size)
            p = self.probabilities[None, :, columns]
            delta = _product(change, self._weights[columns]).float()
            if self._logits is not None:
                before = self._logits[..., columns]
                linear += _row_dots(delta, p * readout.slope(before))
                delta = soft_cap(before + delta, readout.cap) - soft_cap(before, readout.cap)
            moved += _row_dots(delta, p)
            excess += _row_dots(delta.mul_(1 / math.log(2)).exp2_().sub_(1), p)
        return excess, moved, moved if self._logits is None else linear

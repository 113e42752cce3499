"""Float32 products through oneDNN, which some CPUs do far faster than PyTorch's default BLAS."""

import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from headscope.engine.loop import Worker
from headscope.model.layers import Linear, Multiply
from headscope.model.network import Products
from headscope.model.rows import Rows

_ROWS, _TURNS, _GAIN = 1024, 3, 1.15


def convolved(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x @ weight.T + bias. As a 1 × 1 convolution it reaches oneDNN with no change of layout."""
    image = x.reshape(1, -1, 1, x.shape[-1]).permute(0, 3, 1, 2)
    mapped = F.conv2d(image, weight[:, :, None, None], bias)
    return mapped.permute(0, 2, 3, 1).reshape(*x.shape[:-1], len(weight))


class OneDNN(Products):
    def __init__(self, worker: Worker) -> None:
        self._copies = worker.copies

    def multiply(self, layer: int, rows: Rows) -> Multiply:
        return self._multiply

    def _multiply(self, linear: Linear, x: Tensor) -> Tensor:
        if not linear.weight.numel():  # a layer without heads
            return linear(x)
        if linear not in self._copies:  # only GPT-2's layout makes this a copy
            self._copies[linear] = linear.weight.T.contiguous()
        return convolved(x, self._copies[linear], linear.bias if linear.has_bias else None)


def onednn_is_faster(worker: Worker) -> bool:
    """By a brief timing on one of this model's own maps, taken in turns against drift."""
    linear = worker.network.blocks[-1].mlp.up
    if not linear.weight.is_cpu or linear.weight.dtype != torch.float32:
        return False
    x, weight = linear.weight.new_ones(_ROWS, len(linear.weight)), linear.weight.T.contiguous()

    def seconds(product: Callable[[], Tensor]) -> float:
        start = time.perf_counter()
        product()
        return time.perf_counter() - start

    turns = [
        (seconds(lambda: linear(x)), seconds(lambda: convolved(x, weight, linear.bias)))
        for _ in range(_TURNS)
    ]
    default, onednn = (min(times) for times in zip(*turns, strict=True))
    return bool(default > _GAIN * onednn)

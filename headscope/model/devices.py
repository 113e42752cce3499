"""Choosing a device and a dtype, and moving host data to the device."""

import contextlib
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch
from numpy.typing import NDArray
from torch import Tensor

from headscope.errors import HeadscopeError, require_choice

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def dtype_name(dtype: str | torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def choose_dtype(dtype: str | torch.dtype | None) -> torch.dtype:
    name = "float32" if dtype is None else dtype_name(dtype)
    require_choice("dtype", name, DTYPES)
    return DTYPES[name]


def choose_device(device: str | torch.device | None) -> torch.device:
    """The named device, or else CUDA, else MPS, else the CPU."""
    counts = {
        "cuda": torch.cuda.device_count() if torch.cuda.is_available() else 0,
        "mps": int(torch.backends.mps.is_available()),
        "cpu": 1,
    }
    present = [kind for kind, count in counts.items() if count]
    # Older versions of PyTorch have bugs that give wrong results on MPS, without a word.
    usual = next(kind for kind in present if kind != "mps" or torch.__version__ >= "2.13")
    kind, colon, number = str(usual if device is None else device).lower().partition(":")
    if kind not in counts or (colon and not number.isdecimal()):
        raise HeadscopeError(f"unknown device {device!r}; write cpu, cuda, cuda:1 or mps")
    if int(number or 0) >= counts[kind]:
        raise HeadscopeError(
            f"device {str(device)!r} is absent: PyTorch {torch.__version__} sees {counts[kind]} "
            f"{kind} devices here; use --device {' or '.join(present)}"
        )
    if kind == "cuda":
        return torch.device(kind, int(number) if number else torch.cuda.current_device())
    return torch.device(kind)


@cache
def cpu_multiplies(dtype: torch.dtype) -> bool:
    """Without hardware support, PyTorch's half-precision products are up to 100× slower."""
    probe = "_is_avx512_bf16_supported" if dtype == torch.bfloat16 else "_is_amx_fp16_supported"
    return bool(getattr(torch.cpu, probe, lambda: False)())


def fast_dtype(device: torch.device) -> torch.dtype | None:
    """The dtype whose products this device does several times faster than float32's, if any."""
    if device.type == "cuda":  # as fast there as bfloat16, and eight times as precise
        return torch.float16 if torch.cuda.get_device_capability(device) >= (7, 0) else None
    return torch.bfloat16 if device.type == "cpu" and cpu_multiplies(torch.bfloat16) else None


def allows_tf32() -> bool:
    """Whether this process lets CUDA round the inputs of float32 products to 11 bits."""
    # Where PyTorch has this newer setting, reading the older one may raise.
    if hasattr(torch.backends, "fp32_precision"):
        return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")
    return bool(torch.backends.cuda.matmul.allow_tf32)


def free_memory(device: torch.device) -> int | None:
    """Bytes that an accelerator can still give; None where the cache, not memory, sets sizes."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    return None


def room_for_weights(device: torch.device) -> int:
    """Bytes that can still be allocated, within a container's limit if there is one."""
    if (free := free_memory(device)) is not None:
        return free
    room = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        room = min(room, limit - psutil.Process().memory_info().rss)
    return room


def in_units(size: float) -> str:
    """Bytes, for a reader.

    >>> in_units(73_728), in_units(2.8e10)
    ('73.7 kB', '28.0 GB')
    """
    power = min(4, (len(str(int(size))) - 1) // 3)
    return f"{size / 1000**power:.{min(power, 1)}f} {' kMGT'[power].strip()}B"


def is_out_of_memory(error: RuntimeError) -> bool:
    # Only CUDA has an exception type for this.
    signs = ("out of memory", "can't allocate memory")
    return isinstance(error, torch.OutOfMemoryError) or any(sign in str(error) for sign in signs)


@contextlib.contextmanager
def naming_out_of_memory(message: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise HeadscopeError(message) from None


def for_algebra(x: Tensor) -> Tensor:
    """Where decompositions and float64 are to be had: MPS lacks both."""
    return x if x.is_cuda else x.cpu()


def send(array: NDArray[Any], device: torch.device) -> Tensor:
    """A host array on the device, without making the host wait for a GPU."""
    tensor = torch.from_numpy(np.ascontiguousarray(array))
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def fetch(tensor: Tensor) -> NDArray[np.float64]:
    """A result on the host. This waits for the device, so it stays outside loops."""
    return tensor.detach().cpu().double().numpy()

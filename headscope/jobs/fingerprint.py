"""A hash of a user's function, with the functions and the data that it reads."""

import contextlib
import hashlib
import inspect
import io
import pickle
from collections.abc import Callable
from types import CodeType
from typing import Any

import cloudpickle
import numpy as np
import torch

_PLAIN = ("builtins", "collections", "functools", "types")  # modules whose objects are only data


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def persistent_id(self, thing: Any) -> object:
        """Stands in for what two processes would pickle differently."""
        if isinstance(thing, CodeType):  # without its file and line numbers
            return thing.co_code, thing.co_consts, thing.co_names
        if isinstance(thing, set | frozenset):
            return sorted(map(repr, thing))
        if isinstance(thing, torch.Tensor):
            return thing.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes()
        if isinstance(thing, np.ndarray | np.generic):
            return thing.tolist()
        if isinstance(thing, str) and thing.endswith(".py"):
            return ""
        if isinstance(thing, type):
            return thing.__qualname__
        # Models, tokenizers and the like hold caches and addresses.
        return None if type(thing).__module__ in _PLAIN else type(thing).__qualname__


def fingerprint(function: Callable[..., Any]) -> str | None:
    """None for a function that cannot be pickled."""
    module = inspect.getmodule(getattr(function, "func", function))
    with contextlib.ExitStack() as stack, contextlib.suppress(TypeError, pickle.PicklingError):
        if module:  # or else an importable function is pickled as its name
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        _Pickler(pickled := io.BytesIO()).dump(function)
        return hashlib.sha256(pickled.getvalue()).hexdigest()[:16]
    return None

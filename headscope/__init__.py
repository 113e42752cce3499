"""What each attention head of a language model does, and which ones matter.

Names are imported on first use, so that `headscope --help` does not wait for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from headscope.errors import HeadscopeError, HeadscopeWarning
from headscope.heads import Head

if TYPE_CHECKING:
    from headscope import tasks
    from headscope.api import (
        ablate,
        attribute,
        check,
        circuits,
        compare,
        detect,
        patch,
        prune,
        read,
        report,
    )
    from headscope.model.factored import Factored
    from headscope.model.loader import load
    from headscope.model.model import Model
    from headscope.model.multi_head import MultiHeadAttention
    from headscope.model.run import Run
    from headscope.results.base import Result

__version__ = "0.1.0"
__all__ = [
    "Factored",
    "Head",
    "HeadscopeError",
    "HeadscopeWarning",
    "Model",
    "MultiHeadAttention",
    "Result",
    "Run",
    "ablate",
    "attribute",
    "check",
    "circuits",
    "compare",
    "detect",
    "load",
    "patch",
    "prune",
    "read",
    "report",
    "tasks",
]

_HOMES = {
    "Factored": "model.factored",
    "Model": "model.model",
    "MultiHeadAttention": "model.multi_head",
    "Result": "results.base",
    "Run": "model.run",
    "load": "model.loader",
}

if not TYPE_CHECKING:  # hidden, or a type checker would accept every misspelt name

    def __getattr__(name: str) -> Any:
        if name == "tasks":
            return import_module("headscope.tasks")
        if name in __all__:
            return getattr(import_module(f"headscope.{_HOMES.get(name, 'api')}"), name)
        raise AttributeError(f"module 'headscope' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__

"""What each attention head of a language model does, and which ones matter.

Names are imported on first use, so that `headscope --help` does not wait for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from headscope.errors import HeadscopeError, HeadscopeWarning
from headscope.model.nodes import Head

if TYPE_CHECKING:
    from headscope import tasks
    from headscope.commands.ablate import ablate
    from headscope.commands.attribute import attribute
    from headscope.commands.check import check
    from headscope.commands.circuits import circuits
    from headscope.commands.compare import compare
    from headscope.commands.detect.command import detect
    from headscope.commands.generate import generate
    from headscope.commands.lens import lens
    from headscope.commands.patch import patch
    from headscope.commands.prune.command import prune
    from headscope.commands.read import read
    from headscope.commands.report import report
    from headscope.commands.trace.command import trace
    from headscope.front.loader import load
    from headscope.front.model import Model
    from headscope.front.multi_head import MultiHeadAttention
    from headscope.front.run import Run
    from headscope.model.factored import Factored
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
    "generate",
    "lens",
    "load",
    "patch",
    "prune",
    "read",
    "report",
    "tasks",
    "trace",
]

_HOMES = {
    "Factored": "model.factored",
    "Model": "front.model",
    "MultiHeadAttention": "front.multi_head",
    "Result": "results.base",
    "Run": "front.run",
    "detect": "commands.detect.command",
    "load": "front.loader",
    "prune": "commands.prune.command",
    "trace": "commands.trace.command",
}

if not TYPE_CHECKING:  # hidden, or a type checker would accept every misspelt name

    def __getattr__(name: str) -> Any:
        if name == "tasks":
            return import_module("headscope.tasks")
        if name in __all__:
            home = _HOMES.get(name, f"commands.{name}")
            return getattr(import_module(f"headscope.{home}"), name)
        raise AttributeError(f"module 'headscope' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__

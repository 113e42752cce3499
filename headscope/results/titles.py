"""How a figure names its model and data, for readers who never saw the call."""

import textwrap
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

from headscope.data.examples import quoted
from headscope.weights.card import describe_edits


def data_title(run: Mapping[str, Any], key: str = "data") -> str:
    """A file goes by its name alone, and data from memory by its first words."""
    summary, source = str(run[key]["summary"]), run[key].get("source", "")
    if opening := run["data"].get("opening"):
        return f"{summary.removeprefix(source).lstrip(',: ')}, such as {quoted(opening)}"
    if source and summary.startswith(source):
        return (PurePath(source).name or source) + summary.removeprefix(source)
    return summary


def subtitle(run: Mapping[str, Any], key: str = "data") -> str:
    model = str(run["model"]["name"])
    model = PurePath(model).name if PurePath(model).is_absolute() else model
    if edits := run["model"].get("edits"):
        model += f" ({textwrap.shorten(describe_edits(edits), 70, placeholder='…')})"
    data = f" on {data_title(run, key)}" if run[key] else ""
    return "PARTIAL: " * ("partial" in run) + model + data

"""The numbers that a page's overview can be coloured, sorted and filtered by."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from headscope.errors import HeadscopeError, warn
from headscope.front.model import Model
from headscope.results.base import Result
from headscope.results.detection import Detection
from headscope.results.effects import Effects
from headscope.results.files import records
from headscope.results.pruning import Pruning
from headscope.results.rows import row_names

_MOST_POSITIONS = 8


def _measure(
    name: str, kind: str, rows: pd.DataFrame, columns: Sequence[str], **more: Any
) -> dict[str, Any]:
    """`columns` names the value, and then its bounds."""
    values = ([*row.values()] for row in records(rows[list(columns)]))
    signed = bool((rows[columns[0]] < 0).any())
    by_head = dict(zip(row_names(rows), values, strict=True))
    return {"name": name, "kind": kind, "signed": signed, "values": by_head, **more}


def scores(found: Detection) -> list[dict[str, Any]]:
    return [
        _measure(
            name.replace("_", " "),
            "score",
            found.df,
            [name, f"{name}_low", f"{name}_high"],
            chance=chance,
        )
        for name, chance in zip(found.chance["score"], found.chance["chance"], strict=True)
        if pd.notna(chance)
    ]


def effects(result: Effects) -> list[dict[str, Any]]:
    options = result.run["options"]
    how = "estimated" if options["estimate"] else "exact"
    return [
        _measure(
            f"effect on {options['metric']} ({how})", "effect", result.df, ["effect", "low", "high"]
        ),
        _measure(f"KL ({how})", "effect", result.df, ["kl"]),
    ]


def check_addable(result: Result, model: Model) -> None:
    if not isinstance(result, Effects | Pruning):
        kind = "a dry run" if result.run.get("dry_run") else f"a result of {result.run['command']}"
        raise HeadscopeError(
            f"{kind} cannot be added to a report; give results of ablate, patch or prune"
        )
    theirs, ours = result.run["model"], model.record()
    if any(theirs[key] != ours[key] for key in ("family", "layers")):
        raise HeadscopeError(
            f"a result is of {theirs['name']}, whose heads are not those of {model.name}; "
            "give results of this model"
        )
    keys = ["revision", "heads"] + ["name"] * (not model.revision)
    if key := next((key for key in keys if theirs.get(key) != ours[key]), None):
        warn(f"a result may be of another model: its {key} is {theirs.get(key)}, not {ours[key]}")
    elif theirs.get("edits") != ours.get("edits"):
        warn("a result was measured under other edits than this report's model has")


def added(result: Result, label: str) -> list[dict[str, Any]]:
    """A saved result's numbers for single heads. One of a set of heads has none."""
    label += " (partial)" * ("partial" in result.run)
    if isinstance(result, Pruning):
        order = {head: [place] for place, head in enumerate(result.removed, 1)}
        name = f"{label}: place in the pruning order"
        return [
            {
                "name": name,
                "kind": "added",
                "signed": False,
                "values": order,
                "absent": "kept",
                "ascending": True,
            }
        ]
    rows, columns, options = result.df, ["effect", "low", "high"], result.run["options"]
    if "head" not in rows:
        return []
    rows = rows.dropna(subset="head")
    if "node" in rows and len(rows):
        at = rows["node"].str.partition("@")[2]
        rows = rows.drop(columns="node")
        rows = rows.assign(position=at.replace("", "all positions")) if at.any() else rows
    name = f"{label}: {result.run['command']}, {options['metric']}"
    if "exact" in rows and not rows["exact"].all():
        name += " (estimated)" if not rows["exact"].any() else " (estimated; the top ones exact)"
    rows = rows.assign(scale=rows["scale"].map("× {:g}".format)) if "scale" in rows else rows
    keys = [key for key in ("site", "position", "scale") if key in rows]
    if "position" in rows and rows["position"].nunique() > _MOST_POSITIONS:
        keys.remove("position")
        rows = rows.sort_values("effect", key=abs, ascending=False)
        rows, name = (
            rows.drop_duplicates(["layer", "head", *keys]),
            f"{name}, at its strongest position",
        )
    if not keys:
        return [_measure(name, "added", rows, columns)] if len(rows) else []
    return [
        _measure(f"{name}, at {' '.join(map(str, place))}", "added", part, columns)
        for place, part in rows.groupby(keys, sort=False)
    ]

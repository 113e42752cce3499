"""Results that are added to a page. Each gets a tab, with a figure and its printed tables."""

import base64
import io
from dataclasses import dataclass
from typing import Any

from headscope.data.tokenizer import printable
from headscope.errors import HeadscopeError, warn
from headscope.front.model import Model
from headscope.page import circuit, hints, maps, measures
from headscope.results.base import SHOWN_ROWS, Result
from headscope.results.effects import Effects
from headscope.results.generation import Generation
from headscope.results.lens import Lens
from headscope.results.pruning import Pruning
from headscope.results.retrieval import Retrieval
from headscope.results.sheet import Sheet
from headscope.results.trace import Trace


@dataclass(frozen=True)
class Tab:
    label: str
    sheet: Sheet
    data: dict[str, Any]  # for the page's scripts
    figure: str = ""  # a PNG in base64, for what the scripts do not draw


def check_addable(result: Result, label: str, model: Model) -> None:
    if not isinstance(result, Effects | Pruning | Trace | Lens | Generation | Retrieval):
        kind = f"{'dry run' if result.run.get('dry_run') else 'result'} of {result.run['command']}"
        raise HeadscopeError(
            f"{label} is a {kind}, which cannot be added to a report; give results of ablate, "
            "patch or prune, of trace, lens or generate, or of detect on the retrieval task"
        )
    if isinstance(result, Trace) and "rank" not in result.df:
        raise HeadscopeError(f"{label} lacks the column rank; give the file as trace wrote it")
    theirs, ours = result.run["model"], model.record()
    if any(theirs[key] != ours[key] for key in ("family", "layers")):
        raise HeadscopeError(
            f"{label} is of {theirs['name']}, whose heads are not those of {model.name}; "
            "give results of this model"
        )
    keys = ["revision", "heads"] + ["name"] * (not model.revision)
    if key := next((key for key in keys if theirs.get(key) != ours[key]), None):
        warn(f"a result may be of another model: its {key} is {theirs.get(key)}, not {ours[key]}")
    # Texts are generated in order to try edits, and their tab names them.
    elif theirs.get("edits") != ours.get("edits") and not isinstance(result, Generation):
        warn("a result was measured under other edits than this report's model has")


def tab_of(result: Result, label: str) -> Tab:
    label = printable(label) + " (partial)" * ("partial" in result.run)
    sheet = hints.for_page(result._sheet(SHOWN_ROWS))
    data: dict[str, Any] = {"label": label, "measures": measures.added(result)}
    if isinstance(result, Trace):
        return Tab(label, sheet, {**data, "circuit": circuit.circuit_of(result)})
    if maps.can_map(result):
        return Tab(label, sheet, {**data, "maps": maps.maps_of(result)})
    if isinstance(result, Generation):
        return Tab(label, sheet, data)
    stream = io.BytesIO()
    result._write_figure(stream, "png", dpi=110)
    return Tab(label, sheet, data, base64.b64encode(stream.getvalue()).decode())

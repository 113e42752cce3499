"""A saved result, as the class that wrote it."""

from pathlib import Path

from headscope.errors import HeadscopeError
from headscope.results import files
from headscope.results.attribution import Attribution
from headscope.results.base import Result
from headscope.results.changes import Changes
from headscope.results.circuits import Circuits, Composition
from headscope.results.comparison import Comparison
from headscope.results.detection import Detection
from headscope.results.doses import Doses
from headscope.results.effects import Effects
from headscope.results.forecast import Forecast
from headscope.results.generation import Generation
from headscope.results.lens import Lens
from headscope.results.parity import Parity
from headscope.results.pruning import Pruning, PruningForecast
from headscope.results.retrieval import Retrieval
from headscope.results.sufficiency import Sufficiency
from headscope.results.trace import Trace, TraceForecast

_BY_COMMAND: dict[str, type[Result]] = {
    "ablate": Effects,
    "attribute": Attribution,
    "check": Parity,
    "circuits": Circuits,
    "compare": Comparison,
    "detect": Detection,
    "generate": Generation,
    "lens": Lens,
    "patch": Effects,
    "prune": Pruning,
    "trace": Trace,
}


def read_file(path: Path, parquet: bytes | None = None) -> Result:
    contents = files.decode(path, parquet)
    command = contents.run.get("command")
    if command == "report":
        raise HeadscopeError(f"{path} lists a report's rows and not its page; open the .html file")
    if command not in _BY_COMMAND:
        raise HeadscopeError(
            f"{path} comes from the unknown command {command!r}; upgrade headscope"
        )
    if contents.run.get("dry_run"):
        forecasts: dict[str, type[Forecast]] = {"trace": TraceForecast, "prune": PruningForecast}
        return forecasts.get(command, Forecast)(*contents)
    if command == "ablate" and "kept" in contents.rows:
        return Sufficiency(*contents)
    if command == "compare" and "base" in contents.run:
        return Changes(*contents)
    if command == "detect" and "answers" in contents.tables:
        return Retrieval(*contents)
    if command == "ablate" and "scale" in contents.rows:
        return Doses(*contents)
    is_composition = command == "circuits" and "into" in contents.rows
    return (Composition if is_composition else _BY_COMMAND[command])(*contents)

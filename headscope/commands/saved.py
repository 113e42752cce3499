"""The verbs for results that were saved."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TypeAlias

from headscope.commands.ablation import with_controls_apart
from headscope.commands.effects import unfinished
from headscope.data.writing import PathLike, check_writable
from headscope.errors import HeadscopeError
from headscope.jobs.store import Store, read_manifest
from headscope.results import files
from headscope.results.base import FIGURE_SUFFIXES, Result
from headscope.results.comparison import Comparison, line_up
from headscope.results.reader import read_file

ResultLike: TypeAlias = Result | PathLike


def read(path: PathLike) -> Result:
    """Open what `.save`, `--out` or `--json` wrote, or a `--resume` folder.

    The result of an unfinished run has `run["partial"]`, and says so wherever it is shown.
    """
    path = Path(path).expanduser()
    if not path.is_dir():
        return read_file(path)
    store = Store(path, read_manifest(path))
    if kept := store.get("result"):
        return read_file(path / "result.parquet", kept["parquet"].tobytes())
    result = unfinished(store)
    return with_controls_apart(result) if "heads" in result.df else result


def as_result(source: ResultLike) -> Result:
    if isinstance(source, Result):
        return source
    if not isinstance(source, str | Path) and not hasattr(source, "__fspath__"):
        raise HeadscopeError(
            f"a {type(source).__name__} is not a result; give results or their files"
        )
    return read(source)


def compare(
    results: Iterable[ResultLike] | Mapping[str, ResultLike],
    *,
    by: str | None = None,
    out: PathLike | None = None,
    plot: PathLike | None = None,
) -> Comparison:
    """Line up results across checkpoints, data sets or methods: a column for each.

    Args:
        results: results or their files. A mapping gives their names; otherwise each is named
            by what sets it apart.
        by: the column to compare; by default, what the first result ranks by.
    """
    wanted = (out, files.SUFFIXES), (plot, FIGURE_SUFFIXES)
    outputs = [check_writable(path, suffixes) for path, suffixes in wanted if path is not None]
    names = [*map(str, results)] if isinstance(results, Mapping) else None
    sources = results.values() if isinstance(results, Mapping) else results
    listed = [sources] if isinstance(sources, Result | str | Path) else list(sources)
    for source in listed:
        if isinstance(source, str | Path) and Path(source).resolve() in map(Path.resolve, outputs):
            raise HeadscopeError(f"{source} is also an input; write to another file")
    comparison = line_up([*map(as_result, listed)], names, by)
    for path in outputs:
        comparison.save(path)
    return comparison

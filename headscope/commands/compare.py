"""What changes between checkpoints, data sets or methods?"""

from collections.abc import Iterable, Mapping
from pathlib import Path

from headscope.commands.read import ResultLike, as_result
from headscope.data.writing import PathLike, check_writable
from headscope.errors import HeadscopeError
from headscope.results import files
from headscope.results.base import FIGURE_SUFFIXES, Result, save_all
from headscope.results.comparison import Comparison, line_up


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
    save_all(comparison, outputs)
    return comparison

"""The result of a dry run."""

from datetime import timedelta
from typing import TYPE_CHECKING, ClassVar

from headscope.data.examples import counted
from headscope.errors import HeadscopeError
from headscope.model.devices import in_units
from headscope.results.base import Result
from headscope.results.sheet import Sheet, for_notebook

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Forecast(Result):
    """One row: the work that a sweep would do, and estimates of its memory and time."""

    ranked_by: ClassVar[str] = "seconds"

    def _work(self) -> str:
        variants, examples, tokens, units = (
            counted(int(self.df[f"{noun}s"].iloc[0]), noun)
            for noun in ("variant", "example", "token", "unit")
        )
        return f"{variants} × {examples} ({tokens}): {units}"

    def _sheet(self, rows: int) -> Sheet:
        row = self.df.iloc[0]
        memory = in_units(row["working_bytes"])
        if "result_bytes" in row:
            memory += f", and {in_units(row['result_bytes'])} of results"
        facts = [
            ("work", f"{self._work()}, {row['flops']:.2g} FLOPs"),
            ("memory", f"about {memory}"),
            ("time", f"about {timedelta(seconds=round(row['seconds']))} in one process"),
        ]
        rate = row["flops_per_second"] / 1e9
        note = f"the time is scaled from one piece, which ran at {rate:,.0f} GFLOP/s"
        return Sheet(f"Dry run of {self.run['command']}", self._facts() + facts, [], [note])

    def _draw(self, ax: "Axes", by: str) -> None:
        raise HeadscopeError("a dry run has no figure; print it")

    def _repr_html_(self) -> str:
        return for_notebook(self._sheet(1))

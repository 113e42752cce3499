"""Generated examples. Pass one as the data of any command."""

from collections.abc import Callable, Sequence
from typing import Any

from headscope.data import greater_than as _greater_than
from headscope.data import ioi as _ioi
from headscope.data.columns import Columns, ColumnsLike
from headscope.data.retrieval import Retrieval
from headscope.data.task import Induction, Task

__all__ = ["Task", "greater_than", "induction", "ioi", "retrieval"]


def induction(n: int = 16, *, seed: int = 0, length: int = 50) -> Task:
    """`length` different random tokens, twice over, scored on the second copy."""
    return Induction(n, seed, length)


def ioi(
    n: int = 48,
    *,
    seed: int = 0,
    corrupt: str = "repeated",
    templates: str | Sequence[str] = _ioi.TEMPLATES,
) -> Task:
    """Indirect objects: "When Mary and John got to the park, John handed a book to" → Mary.

    The positions IO, S1, S2 and END are named. `corrupt="repeated"` puts the other name at S2,
    which flips the answer; `"all"` puts three new names. A template holds {A}, {B} and {S}.
    """
    return _ioi.IOI(n, seed, corrupt, _as_tuple(templates))


def greater_than(
    n: int = 48, *, seed: int = 0, templates: str | Sequence[str] = _greater_than.TEMPLATES
) -> Task:
    """Year spans: "The siege ran from the year 1732 to the year 17" → any of 33 to 99.

    The positions YY and END are named. The corrupt prompt starts from the year 01.
    """
    return _greater_than.GreaterThan(n, seed, _as_tuple(templates))


def retrieval(
    n: int = 16,
    *,
    seed: int = 0,
    context: int | None = None,
    text: Any = None,
    columns: ColumnsLike | None = None,
) -> Task:
    """A fact at varied depths in filler: The password for the mill is "the amber moon tiger".

    The prompt then asks for it, through the chat template if there is one. With its answer it has
    `context` tokens, by default 256. `text` is the filler, as `--text` takes it. The positions KEY,
    ANSWER_START, ANSWER_END, QUERY and END are named. The corrupt prompt has another password.
    """
    return Retrieval(n, seed, context, text, Columns.parse(columns))


def _as_tuple(templates: str | Sequence[str]) -> tuple[str, ...]:
    return (templates,) if isinstance(templates, str) else tuple(templates)


BY_NAME: dict[str, Callable[..., Task]] = {
    "induction": induction,
    "ioi": ioi,
    "greater-than": greater_than,
    "retrieval": retrieval,
}

"""A progress bar on stderr, with the time left."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeAlias

from tqdm import tqdm

# Called with the share of the work that is done, from 0 to 1.
OnProgress: TypeAlias = Callable[[float], None]


def silent(share: float) -> None:
    """The report of work that nobody watches."""


def is_watched(show: bool | None) -> bool:
    """With `show` None, progress appears in terminals and notebooks, and stays out of logs."""
    return (sys.stderr.isatty() or "ipykernel" in sys.modules) if show is None else show


@contextmanager
def progress_bar(label: str, show: bool | None) -> Iterator[OnProgress]:
    with tqdm(
        total=1.0,
        desc=label,
        disable=not is_watched(show),
        leave=False,
        miniters=0,
        smoothing=0,
        bar_format="{desc} {percentage:3.0f}%|{bar:30}| {elapsed} gone, {remaining} left",
    ) as bar:
        yield lambda share: bar.update(min(share, 1.0 - 1e-9) - bar.n)


def staged(on_progress: OnProgress, start: float, end: float) -> OnProgress:
    """The report of a stage that runs from `start` to `end` of the whole."""
    return lambda share: on_progress(start + share * (end - start))

"""From whatever a user passes as data to examples."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import pandas as pd
from numpy.typing import NDArray
from torch import Tensor

from headscope.data import tables
from headscope.data.examples import Examples
from headscope.data.prompt_rows import table_examples
from headscope.data.prompts import prompt_examples
from headscope.data.task import Task
from headscope.data.text import text_windows
from headscope.data.tokenizer import Tokenizer
from headscope.errors import HeadscopeError

Prompt: TypeAlias = str | Sequence[int] | Tensor | NDArray[Any]


class PromptFile(NamedTuple):
    """A file of prompts, even if it is a .txt."""

    path: Path


class TextFile(NamedTuple):
    """Running text, even if it is a .csv."""

    path: Path


Data: TypeAlias = (
    Prompt | Iterable[Prompt] | os.PathLike[str] | Task | pd.DataFrame | PromptFile | TextFile
)


def by_suffix(path: str | os.PathLike[str]) -> PromptFile | TextFile:
    is_table = Path(path).suffix.lower() in tables.SUFFIXES
    return PromptFile(Path(path)) if is_table else TextFile(Path(path))


def to_examples(
    data: Data,
    tokenizer: Tokenizer,
    *,
    bos: bool = True,
    context: int | None = None,
    tokens: int | str | None = None,
) -> Examples:
    if isinstance(data, os.PathLike):
        data = by_suffix(data)
    if isinstance(data, Task):
        return data.examples(tokenizer, bos)
    if isinstance(data, TextFile):
        path = data.path.expanduser()
        return text_windows(path, tokenizer, context=context, tokens=tokens, bos=bos)
    if isinstance(data, PromptFile):
        table = tables.from_file(data.path.expanduser())
        return table_examples(table, str(data.path), tokenizer, bos)
    if isinstance(data, list) and data and all(isinstance(row, dict) for row in data):
        data = pd.DataFrame(data, dtype=object)
    if isinstance(data, pd.DataFrame):
        return table_examples(tables.from_frame(data), "the DataFrame", tokenizer, bos)
    if isinstance(data, Mapping | bytes | set):
        raise HeadscopeError(
            f"cannot use a {type(data).__name__} as data; give a list of strings, a DataFrame, "
            "a task or a Path"
        )
    return prompt_examples(data, tokenizer, bos)

"""From whatever a user passes as data to examples."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import IO, Any, NamedTuple, TypeAlias

import pandas as pd
from numpy.typing import NDArray
from torch import Tensor

from headscope.data import tables
from headscope.data.chat import is_chat
from headscope.data.columns import Columns, Record
from headscope.data.corpus import corpus_of_files, corpus_of_table, is_list_of_paths
from headscope.data.decoding import InputFile, is_file_like
from headscope.data.examples import Example, Examples, counted, quoted
from headscope.data.prompt_rows import table_examples
from headscope.data.prompts import encode_prompts, prompt_examples, unmasked, warn_if_padded
from headscope.data.records import BY_SUFFIX
from headscope.data.tables import RecordSource, as_list
from headscope.data.task import Task
from headscope.data.text import text_windows
from headscope.data.tokenizer import Tokenizer
from headscope.errors import HeadscopeError, is_whole, warn

Prompt: TypeAlias = str | Sequence[int] | Tensor | NDArray[Any]


class AsPrompts(NamedTuple):
    """Prompts, even if it is a .txt. A string names a file."""

    source: Any


class AsText(NamedTuple):
    """Running text, even if it is a .csv or a list. A string names a file."""

    source: Any


Data: TypeAlias = (
    Prompt
    | Iterable[Prompt | Mapping[str, Any] | Sequence[Mapping[str, Any]]]
    | os.PathLike[str]
    | IO[Any]
    | Task
    | pd.DataFrame
    | Mapping[str, Any]
    | AsPrompts
    | AsText
)


@dataclass(frozen=True)
class ReadOptions:
    """The options that say how data is read."""

    bos: bool = True
    context: int | None = None
    tokens: int | str | None = None
    columns: Columns = field(default_factory=Columns)
    answers: str = "auto"
    chat: bool = False
    strings_are_text: bool = False  # in a JSON list, where nothing else says what they are


def to_examples(data: Data, tokenizer: Tokenizer, **options: Any) -> Examples:
    """`options` are those of `ReadOptions`."""
    how = ReadOptions(**options)
    if isinstance(data, Task):
        return data.examples(tokenizer, how.bos)
    stated = type(data) if isinstance(data, AsPrompts | AsText) else None
    given: Any = data.source if isinstance(data, AsPrompts | AsText) else data
    if isinstance(given, str) and stated is None:
        given = [given]
    windows: dict[str, Any] = {"context": how.context, "tokens": how.tokens, "bos": how.bos}
    files = [*map(InputFile.of, given)] if is_list_of_paths(given) else []
    files = [InputFile.of(given)] if is_file_like(given) else files
    if len(files) > 1 or (files and files[0].is_folder):
        name = files[0].name if len(files) == 1 else "the files"
        if stated is AsPrompts:
            raise HeadscopeError(f"prompts come from one file, and not from {name}; name it")
        corpus = corpus_of_files(name, files, how.columns, tokenizer)
        return text_windows(corpus, tokenizer, **windows)
    source = tables.from_file(files[0], how.columns) if files else _in_memory(given, how.columns)
    if stated is None and source.file and source.kind == "text" and hasattr(given, "read"):
        source = _in_memory(list(source.file.lines()), how.columns)  # an iterable of strings
    if stated is AsText or (stated is None and _is_corpus(source, how)):
        _warn_of_file_names(source)
        corpus = corpus_of_table(source, how.columns, tokenizer)
        return text_windows(corpus, tokenizer, **windows)
    return _prompts(source, tokenizer, how)


def _in_memory(data: Any, columns: Columns) -> RecordSource:
    """One prompt's token ids, or one chat, become a list of one."""
    source = tables.from_memory(data, columns)
    first = source.sample[0] if source.sample else None
    if first and (is_whole(as_list(first.item)) or _is_message(first)):
        items = [as_list(record.item) for record in source.records()]
        return replace(tables.from_memory([items], columns), is_one=True)
    return source


def _is_message(record: Record) -> bool:
    return {"role", "content"} <= set(record.columns)


def _is_corpus(source: RecordSource, how: ReadOptions) -> bool:
    if source.kind == "text":
        return True
    sample = source.sample
    if how.strings_are_text and sample and isinstance(sample[0].item, str):
        return True
    return not tables.has_token_ids(sample) and how.columns.is_corpus(sample, source.name)


def _warn_of_file_names(source: RecordSource) -> None:
    first = source.sample[0].values[0] if source.file is None and source.sample else None
    if isinstance(first, str) and os.path.isfile(first):  # noqa: PTH113 (Path raises if it is long)
        warn(f"{quoted(first)} is read as text; to read the files, pass a list of Paths")


def _bare_prompts(source: RecordSource, tokenizer: Tokenizer, columns: Columns) -> list[Any] | None:
    """Strings and token ids that come without a table's other fields; None for a table."""
    sample = source.sample
    if source.file is None and not sample:
        raise HeadscopeError("the list of prompts is empty; give at least one")
    if tables.has_token_ids(sample) and not columns.holds_prompts(sample, source.name):
        prompts = [unmasked(record, source.name) for record in tables.within_limit(source)]
    elif source.file is None and sample[0].is_bare and not is_chat(sample[0].item):
        prompts = [as_list(record.item) for record in tables.within_limit(source)]
    else:
        return None
    if "attention_mask" not in sample[0].columns:
        warn_if_padded([p for p in prompts if isinstance(p, list | tuple) and p], tokenizer)
    return prompts


def _prompts(source: RecordSource, tokenizer: Tokenizer, how: ReadOptions) -> Examples:
    if source.file and source.kind == "text" and source.file.suffix not in (".txt", ".text", ""):
        raise HeadscopeError(
            f"cannot tell the format of {source.name}; end it in {', '.join(BY_SUFFIX)} or .txt"
        )
    if (prompts := _bare_prompts(source, tokenizer, how.columns)) is not None:
        return prompt_examples(prompts, tokenizer, how.bos, how.chat)
    return table_examples(
        source, tokenizer, bos=how.bos, columns=how.columns, answers=how.answers, chat=how.chat
    )


def prompts_to_run(data: Any, tokenizer: Tokenizer, **options: Any) -> tuple[Examples, bool]:
    """For a model's own methods: prompts, never running text; and whether `data` was just one."""
    how = ReadOptions(**options)

    def bare(prompts: Sequence[Any]) -> Examples:
        items = [*map(Example, encode_prompts(prompts, tokenizer, how.bos, how.chat))]
        return Examples(items, counted(len(items), "prompt"))

    if isinstance(data, str):
        return bare([data]), True
    if isinstance(data, Task) or is_file_like(data):
        given = AsPrompts(data) if isinstance(data, os.PathLike) else data
        return to_examples(given, tokenizer, **options), False
    source = _in_memory(data, how.columns)
    if (prompts := _bare_prompts(source, tokenizer, how.columns)) is not None:
        return bare(prompts), source.is_one
    return _prompts(source, tokenizer, how), source.is_one

"""Which column of a table is which field: by `--columns`, by its name, or by a public layout."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple, Self, TypeAlias

import pandas as pd

from headscope.data.layouts import LAYOUTS, SPELLINGS, Layout
from headscope.errors import HeadscopeError

ColumnsLike: TypeAlias = str | Sequence[str] | Mapping[str, str]
_MAIN_FIELDS = ("prompt", "messages", "text")  # a table has one of these at least
POSITION_FIELD = re.compile(r"(?i)at_(\w*[^\W\d]\w*)")


class Record(NamedTuple):
    place: str  # for messages: "row 3", as a spreadsheet or an editor counts
    columns: tuple[Any, ...]  # (None,) for a bare string
    values: Sequence[Any]

    @classmethod
    def of(cls, place: str, item: Any) -> Self:
        if isinstance(item, Mapping):
            return cls(place, tuple(item), tuple(item.values()))
        return cls(place, (None,), (item,))

    @property
    def is_bare(self) -> bool:
        return self.columns == (None,)

    @property
    def item(self) -> Any:
        """What `of` was given."""
        return self.values[0] if self.is_bare else dict(zip(self.columns, self.values, strict=True))


@lru_cache(4096)
def plain(column: object) -> str:
    """A column's name, whatever its case, number and punctuation.

    >>> plain(" Wrong answers") == plain("wrong_answer")
    True
    """
    return re.sub(r"[\W_]+", "_", str(column).lower()).strip("_").removesuffix("s")


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip(" \t\xa0")
    return value is None or (pd.api.types.is_scalar(value) and bool(pd.isna(value)))


def listed(columns: Iterable[object]) -> str:
    return ", ".join(repr(str(column).strip()[:30]) for column in list(columns)[:12])


@lru_cache(4096)
def locate(
    columns: tuple[Any, ...], paths: tuple[str, ...]
) -> tuple[tuple[int, tuple[str, ...]], ...]:
    """For each column that one of `paths` leads into: its index, and the keys to follow in it."""
    matches = []
    for path in paths:
        keys = tuple(path.split("."))
        for cut in range(len(keys), 0, -1):  # a flattened table has dots in its names
            name = ".".join(keys[:cut])
            alike = [i for i, column in enumerate(columns) if plain(column) == plain(name)]
            exact = [i for i in alike if len(paths) == 1 and columns[i] == name]
            matches += [(index, keys[cut:]) for index in exact or alike]
            if alike:
                break
    return tuple(dict.fromkeys(matches))


def value_at(value: Any, keys: Sequence[str]) -> Any:
    for key in keys:
        if isinstance(value, Mapping):
            value = value.get(key, next((v for k, v in value.items() if plain(k) == key), None))
        elif key.isdecimal() and pd.api.types.is_list_like(value) and int(key) < len(value):
            value = value[int(key)]
        else:
            return None
    return value


def cell_of(record: Record, name: str, paths: tuple[str, ...], source: str) -> Any:
    """The value of the field `name`; None if it is blank or absent."""
    matches = locate(record.columns, paths)
    if record.is_bare:
        matches = ((0, ()),) if name in ("prompt", "text") else ()
    if len(matches) > 1:
        first, second = (record.columns[index] for index in sorted(i for i, _ in matches)[:2])
        raise HeadscopeError(
            f"in {source}, both {first!r} and {second!r} could be the {name} column; rename one, "
            "or choose with --columns"
        )
    value = value_at(record.values[matches[0][0]], matches[0][1]) if matches else None
    return None if is_blank(value) else value


class Assignment(NamedTuple):
    paths: Mapping[str, tuple[str, ...]]  # by field: the columns that may hold it
    chosen: Mapping[str, str]  # those that --columns or the layout named
    layout: Layout | None = None


@dataclass(frozen=True)
class Columns:
    """What `--columns` said. An empty name leaves its field out."""

    named: Mapping[str, str] = field(default_factory=dict)
    required: bool = True  # a second data set need not have the columns of the first

    @classmethod
    def parse(cls, option: ColumnsLike | None) -> Self:
        if option is None or isinstance(option, Mapping):
            pairs = [(name, "=", column) for name, column in (option or {}).items()]
        else:
            text = ",".join(map(str, option)) if isinstance(option, list | tuple) else str(option)
            pairs = [part.partition("=") for part in re.split(r",(?=[^,=]*=)", text.strip(", "))]
        named: dict[str, str] = {}
        for name, equals, column in pairs:
            fields = [known for known in SPELLINGS if _spells(known, name)]
            fields += filter(None, [_lining_up(name)])
            if not equals or not fields:
                raise HeadscopeError(
                    f"cannot read {f'{name}{equals}{column}'!r} in --columns; write FIELD=COLUMN, "
                    f"as in prompt=question, where FIELD is one of {', '.join(SPELLINGS)}, "
                    "template or at_NAME"
                )
            if fields[0] in named:
                raise HeadscopeError(f"--columns names the {fields[0]} twice; keep one")
            named[fields[0]] = "" if column is None else str(column).strip()
        return cls(named)

    def rank(self, names: Iterable[object]) -> tuple[int, int]:
        """How much a row looks like a header; (0, 0) if it names no prompt or text."""
        names = [name for name in names if isinstance(name, str) and len(name) < 200]
        if not self._names(_MAIN_FIELDS) & set(map(plain, names)):
            return 0, 0
        # Between equals the singular wins, since a title may well read "Prompts".
        singular = sum(name.strip().lower() in _MAIN_FIELDS for name in names)
        return sum(map(self.knows, names)), singular

    def knows(self, column: object) -> bool:
        return plain(column) in self._names(tuple(SPELLINGS))

    def is_main(self, column: object) -> bool:
        return plain(column) in self._names(_MAIN_FIELDS)

    def _names(self, fields: tuple[str, ...]) -> frozenset[str]:
        return _known_names(fields, tuple(self.named.get(name, "") for name in fields))

    def _in_use(
        self, fields: Iterable[str], sample: Sequence[Record], source: str
    ) -> dict[str, str]:
        named = {name: self.named[name] for name in fields if name in self.named}
        for name, path in list(named.items()):
            if path and not _holds(sample, (path,)):
                if self.required:
                    raise HeadscopeError(
                        f"--columns names {path!r} as the {name}, and {source} has no values "
                        f"there; its columns are {listed(_paths_in(sample[0]))}"
                    )
                del named[name]
        return named

    def text_paths(self, sample: Sequence[Record], source: str) -> tuple[str, ...]:
        """Where a corpus holds its text."""
        return (self._in_use(["text"], sample, source).get("text") or "text",)

    def is_corpus(self, sample: Sequence[Record], source: str) -> bool:
        """Whether a table that was given without a word on its kind is running text."""
        if self.named.get("text") and _holds(sample, (self.named["text"],)):
            return True
        return _holds(sample, ("text",)) and not self.holds_prompts(sample, source)

    def holds_prompts(self, sample: Sequence[Record], source: str) -> bool:
        paths, _, layout = self.assign(sample, source)
        if layout and layout.columns.get("prompt") == "text":
            return _holds(sample, paths["answer"])
        return _holds(sample, paths["prompt"] + paths["messages"])

    def _lining_up(self, sample: Sequence[Record]) -> dict[str, tuple[str, ...]]:
        """The fields `template` and `at_NAME`, and the columns of those names."""
        columns = dict.fromkeys(column for record in sample for column in record.columns)
        paths = {_lining_up(name): () for name in self.named} | {
            _lining_up(column): (str(column),)
            for column in columns
            if column not in self.named.values()
        }
        return {name: path for name, path in paths.items() if name}

    def assign(self, sample: Sequence[Record], source: str) -> Assignment:
        """The fields of a table of prompts, judged by its first records."""
        fields = [name for name in SPELLINGS if name != "text"]
        optional = self._lining_up(sample)
        named = self._in_use([*fields, *optional], sample, source)
        # A column that names a position may be the subject or the answer as well.
        taken = {plain(path) for name, path in named.items() if name in fields}
        paths = {
            name: tuple(s for s in SPELLINGS[name] if plain(s) not in taken) for name in fields
        }
        paths |= optional | {name: (path,) if path else () for name, path in named.items()}
        missing = {n for n in fields if n not in named and not _holds(sample, paths[n])}
        # A chat is the prompt, unless the table has a whole question of its own.
        lacks_question = "prompt" not in named and {"prompt", "answer"} & missing
        if _holds(sample, paths["messages"]) and ("messages" in named or lacks_question):
            return Assignment(paths | {"prompt": paths["messages"], "messages": ()}, named)
        paths["messages"] = ()
        layout = next((each for each in LAYOUTS if _fits(each, sample, missing, taken)), None)
        for name, path in layout.columns.items() if layout else ():
            if name in missing and plain(path) not in taken:
                paths[name], named[name] = (path,), path
        if "subject" in missing and (parent := "".join(paths["prompt"][:1]).rpartition(".")[0]):
            paths["subject"] = (f"{parent}.subject",)
        return Assignment(paths, named, layout)


def _lining_up(column: object) -> str | None:
    if position := POSITION_FIELD.fullmatch(str(column).strip()):
        return f"at_{position[1]}"
    return "template" if plain(column) == "template" else None


def _spells(name: str, column: object) -> bool:
    return plain(column) in map(plain, SPELLINGS[name])


@lru_cache(64)
def _known_names(fields: tuple[str, ...], named: tuple[str, ...]) -> frozenset[str]:
    paths = [spelling for name in fields for spelling in SPELLINGS[name]] + [*filter(None, named)]
    paths += [layout.columns[n] for layout in LAYOUTS for n in fields if n in layout.columns]
    return frozenset(plain(name) for path in paths for name in (path, path.split(".")[0]))


def _holds(sample: Sequence[Record], paths: tuple[str, ...]) -> bool:
    return any(
        not is_blank(value_at(record.values[index], keys))
        for record in sample
        for index, keys in locate(record.columns, paths)
    )


def _fits(layout: Layout, sample: Sequence[Record], missing: set[str], taken: set[str]) -> bool:
    if not missing & layout.columns.keys() & {"prompt", "answer"}:
        return False
    if "prompt" in missing and "prompt" not in layout.columns:
        return False
    if layout.unless and _holds(sample, (layout.unless,)):
        return False
    needed = [layout.columns.get(name) for name in {"prompt"} | (missing & {"answer"})]
    if "answer" in missing and plain(layout.columns.get("answer")) in taken:
        return False
    return all(_holds(sample, (path,)) for path in needed if path)


def _paths_in(record: Record) -> list[str]:
    paths = []
    for column, value in zip(record.columns, record.values, strict=False):
        inner = [f"{column}.{key}" for key in value] if isinstance(value, Mapping) else []
        paths += inner or [str(column)]
    return paths


def no_column(name: str, record: Record, source: str) -> HeadscopeError:
    paths = _paths_in(record)
    return HeadscopeError(
        f"{source} has no column named {name}, only {listed(paths)}; say which it is, as in "
        f"--columns {name}={paths[0].strip()[:30] if paths else 'NAME'}"
    )

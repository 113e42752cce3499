"""Tokens as the text that was written, and prompts as entries of a menu."""

import codecs
import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from headscope.data.examples import counted
from headscope.data.tokenizer import Tokenizer, printable, shared_length

_PARTIAL = "◌"  # stands for bytes that make no whole character
_KEPT = "\u200c\u200d"  # the joiners, which spell Persian and emoji
_MARKS = {"\n": "↵", "\t": "⇥"}
_ENTRY, _OPENING, _LEAD_IN, _FOLLOW_ON = 100, 24, 12, 20


class Run(NamedTuple):
    """The fewest tokens that make whole characters: most often, one."""

    text: str
    shares: list[float]  # of its width, for each token


def as_written(text: str) -> str:
    return "".join(c if c in _KEPT else _MARKS.get(c) or printable(c) for c in text)


def _run(pieces: Sequence[bytes]) -> Run:
    text = b"".join(pieces).decode(errors="surrogateescape")
    widths = []  # of each byte
    for char in text:
        size = len(char.encode(errors="surrogateescape"))
        widths += [(1 + (unicodedata.east_asian_width(char) in "WF")) / size] * size
    remaining = iter(widths)
    shares = [sum(next(remaining) for _ in piece) / (sum(widths) or 1) for piece in pieces]
    return Run(
        as_written(re.sub("[\udc80-\udcff]+", _PARTIAL, text)), [round(x, 3) for x in shares]
    )


def runs_of(tokenizer: Tokenizer, ids: Sequence[int]) -> Iterator[Run]:
    decoder, pieces = codecs.getincrementaldecoder("utf-8")("ignore"), []
    for token in ids:
        pieces.append(tokenizer.bytes_of(token))
        decoder.decode(pieces[-1])
        if not decoder.getstate()[0]:
            yield _run(pieces)
            pieces = []
    if pieces:
        yield _run(pieces)


def around(
    tokenizer: Tokenizer, ids: Sequence[int], place: int, before: int, after: int
) -> tuple[str, str, str]:
    """The text before the token at `place`, its own whole characters, and the text after it."""
    start = max(0, place - before)
    parts, first = ["", "", ""], start
    for run in runs_of(tokenizer, ids[start : place + 1 + after]):
        last = first + len(run.shares) - 1
        parts[(last >= place) + (first > place)] += run.text
        first = last + 1
    own = parts[1].strip(_PARTIAL) or _PARTIAL
    return parts[0].lstrip(_PARTIAL), own, parts[2].rstrip(_PARTIAL)


def _excerpt(text: str, differences: Sequence[int]) -> str:
    """The opening, and the surroundings of each difference; the last has what room is left."""
    spans = [[0, _OPENING]]
    for place in sorted(differences):
        start = max(0, place - _LEAD_IN)
        start = max(text.rfind(" ", max(0, start - _LEAD_IN), start) + 1, 0) or start
        if start <= spans[-1][1] + _LEAD_IN:
            spans[-1][1] = max(spans[-1][1], place + _FOLLOW_ON)
        else:
            spans.append([start, place + _FOLLOW_ON])
    spans[-1][1] += max(0, _ENTRY - sum(end - start for start, end in spans))
    parts = (as_written(text[start:end]) for start, end in spans)
    # A menu would swallow these spaces.
    shown = re.sub(r"^ +| +$|  +", lambda spaces: "␣" * len(spaces[0]), "…".join(parts))
    return shown + "…" * (spans[-1][1] < len(text))


def menu_entries(texts: Sequence[str], lengths: Sequence[int]) -> list[str]:
    """Each shows where it parts from the prompts that are most like it.

    >>> menu_entries(["word " * 40 + "cat", "word " * 40 + "dog"], [41, 41])[1]
    '2. word word word word word…word word word dog (41 tokens)'
    """
    order = sorted({*texts})
    near = {text: order[max(0, i - 1) : i] + order[i + 1 : i + 2] for i, text in enumerate(order)}
    return [
        f"{number}. " * (len(texts) > 1)
        + _excerpt(text, [shared_length(text, other) for other in near[text]])
        + f" ({counted(length, 'token')})"
        for number, (text, length) in enumerate(zip(texts, lengths, strict=True), 1)
    ]


def prompt_data(tokenizer: Tokenizer, prompts: Sequence[Sequence[int]]) -> list[dict[str, Any]]:
    texts = [
        tokenizer.decode(tokenizer.without_start(ids)).strip(
            "\ufffd"
        )  # a window may cut a character
        if tokenizer.backend
        else " ".join(tokenizer.labels(ids))
        for ids in prompts
    ]
    entries = menu_entries(texts, [*map(len, prompts)])
    return [
        {
            "labels": tokenizer.labels(ids),
            "text": text,
            "entry": entry,
            "runs": [run if run.shares[1:] else run.text for run in runs_of(tokenizer, ids)],
        }
        for ids, text, entry in zip(prompts, texts, entries, strict=True)
    ]

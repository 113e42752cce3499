"""The columns that say how prompts line up: `at_NAME` names a position, and `template` a group."""

import hashlib
import itertools
import numbers
import re
import unicodedata
from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

from headscope.data.cells import text_in
from headscope.data.columns import POSITION_FIELD
from headscope.data.examples import Example, quoted
from headscope.data.tokenizer import Tokenizer
from headscope.errors import HeadscopeError, warn

_NUMBER = re.compile(r"-?[0-9]{1,9}(?:\.0+)?")  # pandas writes many whole numbers as floats
# Not those of scripts that are written without spaces between words.
_LETTER = r"[^\W\u0e00-\u0eff\u2e80-\U0010ffff]"


class _Prompt(NamedTuple):
    """As the model is fed it, which a subject slot or a chat template may have changed."""

    example: Example
    spell: Callable[[int], bytes]
    start_token: int | None

    def last_token_of(self, piece: str, whole_words: bool) -> int | None:
        tokens = self.example.tokens
        parts = [self.spell(t) * (i > 0 or t != self.start_token) for i, t in enumerate(tokens)]
        text = b"".join(parts).decode(errors="surrogateescape")
        for spelling in (piece, unicodedata.normalize("NFC", piece)):  # as some tokenizers do
            pattern = re.escape(spelling)
            if whole_words:
                pattern = f"(?<!{_LETTER})" * bool(re.match(_LETTER, spelling)) + pattern
                pattern += f"(?!{_LETTER})" * bool(re.match(_LETTER, spelling[-1]))
            if match := re.match(f"(?s).*{pattern}", text):
                end = len(match[0].encode(errors="surrogateescape"))
                return bisect_left([*itertools.accumulate(map(len, parts))], end)
        return None

    def by_piece(self, piece: str, field: str) -> int:
        """Whole words come first, since Ann does not mean the start of a later Anna."""
        for whole_words in (True, False):
            if (slot := self.last_token_of(piece, whole_words)) is not None:
                return slot
        raise HeadscopeError(
            f"{field} in {self.example.origin} is {quoted(piece)}, which is not in its prompt; "
            f"copy a piece of the prompt, give a number, or leave it out with --columns {field}="
        )

    def has_slot(self, number: str) -> bool:
        return -len(self.example.tokens) <= float(number) < len(self.example.tokens)

    def by_number(self, number: str, field: str) -> int:
        length = len(self.example.tokens)
        if not self.has_slot(number):
            raise HeadscopeError(
                f"{field} in {self.example.origin} is {number}, and that prompt has positions 0 "
                f"to {length - 1}, or -{length} to -1; count tokens, or give a piece of the prompt"
            )
        return int(float(number)) % length


def _slots(field: str, cells: Sequence[str], prompts: Sequence[_Prompt]) -> list[int]:
    """Digits may be a position's number, or text such as a year. The whole column decides."""
    pairs = list(zip(cells, prompts, strict=True))
    digits = [(cell, prompt) for cell, prompt in pairs if _NUMBER.fullmatch(cell)]
    fit_text = all(prompt.last_token_of(cell, False) is not None for cell, prompt in digits)
    fit_slots = all(prompt.has_slot(cell) for cell, prompt in digits)
    are_text = fit_text and not (fit_slots and len(digits) == len(pairs))
    if fit_text and not are_text:
        warn(
            f"{field} is read as the numbers of positions, although each is in its prompt as text "
            f"too, such as {cells[0]} in {prompts[0].example.origin}; to mean that text, write the "
            "word before it too"
        )
    return [
        prompt.by_piece(cell, field)
        if are_text or not _NUMBER.fullmatch(cell)
        else prompt.by_number(cell, field)
        for cell, prompt in pairs
    ]


def _check_distinct(slots: Mapping[str, Sequence[int]], items: Sequence[Example]) -> None:
    for example, slot in zip(items, slots.get("END", ()), strict=False):
        if slot != len(example.tokens) - 1:
            raise HeadscopeError(
                f"at_END in {example.origin} is not the prompt's last token, which END always is; "
                "give the column another name"
            )
    for first, second in itertools.combinations([name for name in slots if name != "END"], 2):
        if slots[first] == slots[second]:
            warn(
                f"at_{first} and at_{second} are the same token in every prompt, since a piece "
                "stands for its last occurrence; for an earlier one, write the words before it too"
            )


def _template(cell: Any) -> str | None:
    if isinstance(cell, numbers.Real) and not isinstance(cell, bool):
        return text_in(cell, "a template")
    return None if cell is None else str(cell).strip()


def lined_up(
    items: Sequence[Example], rows: Sequence[Mapping[str, Any]], tokenizer: Tokenizer
) -> Sequence[Example]:
    """The examples with the positions and templates that their rows' cells name."""
    fields = sorted(filter(POSITION_FIELD.fullmatch, rows[0]))
    if not fields and "template" not in rows[0]:
        return items
    spell = cache(tokenizer.bytes_of)
    prompts, slots = [_Prompt(e, spell, tokenizer.start_token) for e in items], {}
    for field in fields:
        cells = [
            text_in(row[field], f"{field} in {example.origin}").strip(" \t\xa0")
            for row, example in zip(rows, items, strict=True)
        ]
        slots[field.removeprefix("at_")] = _slots(field, cells, prompts)
    _check_distinct(slots, items)
    # In the order of the first prompt, as on an axis.
    slots = dict(sorted(slots.items(), key=lambda named: named[1][0]))
    slots |= {"END": [len(example.tokens) - 1 for example in items]} if slots else {}
    return [
        replace(
            example,
            named={name: column[index] for name, column in slots.items()},
            template=_template(row.get("template")),
        )
        for index, (example, row) in enumerate(zip(items, rows, strict=True))
    ]


def positions_record(items: Sequence[Example]) -> dict[str, Any]:
    if not items[0].named:
        return {}
    digest = hashlib.sha256(repr([example.named for example in items]).encode())
    return {"positions": list(items[0].named), "positions_sha256": digest.hexdigest()}


def position_notes(first: Example, tokenizer: Tokenizer) -> list[str]:
    labels = tokenizer.labels(first.tokens) if first.named else []
    shown = [f"{name} = {slot} {labels[slot]}" for name, slot in first.named.items()]
    return [f"its positions: {', '.join(shown)}"] if shown else []

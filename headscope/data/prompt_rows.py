"""From rows of prompts, corrupt prompts and answers to examples."""

import ast
import contextlib
import numbers
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from headscope.data.answers import encode_answers
from headscope.data.examples import Example, Examples, counted
from headscope.data.fields import Row, Table, Verbatim
from headscope.data.prompts import check_length, encode_prompt, quoted, warn_trailing_space
from headscope.data.tokenizer import Tokenizer
from headscope.errors import HeadscopeError, warn

_ITEM = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|-?\d+(?:\.\d+)?"""
_LIST = re.compile(rf"\s*(?:\[|\((?=['\"].*,))\s*(?:(?:{_ITEM})(?:[\s,]+|(?=[\])])))+[\])]\s*")


def _unlisted(cell: str, what: str) -> str | list[str]:
    """A cell may spell a list, as pandas writes lists, tuples and arrays to CSV."""
    if _LIST.fullmatch(cell):
        with contextlib.suppress(SyntaxError, ValueError):
            items = re.findall(_ITEM, cell)
            return [ast.literal_eval(item) if item[0] in "'\"" else item for item in items]
    if re.fullmatch(r"\s*\[.+,.+\]\s*", cell):
        warn(f"{what}, {quoted(cell)}, is read as one answer; for a list, quote each item")
    return cell


def _text(value: Any, what: str) -> str:
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        return str(int(float(value))) if float(value).is_integer() else str(value)
    if not isinstance(value, str) or not value:
        raise HeadscopeError(f"{what} is {repr(value)[:50]}, which is not text; give a string")
    return str(value)


def _answers(value: Any, what: str) -> list[str]:
    if isinstance(value, str) and not isinstance(value, Verbatim):
        value = _unlisted(value, what)
    value = value.tolist() if hasattr(value, "tolist") else value
    if value is None:
        return []
    if isinstance(value, list | tuple) and not value:
        raise HeadscopeError(f"{what} is an empty list; give at least one")
    return [_text(item, what) for item in (value if isinstance(value, list | tuple) else [value])]


def make_example(
    prompt: str,
    corrupt: str | None,
    answers: Sequence[str],
    wrong: Sequence[str],
    tokenizer: Tokenizer,
    bos: bool,
    origin: str,
) -> Example:
    tokens = encode_prompt(prompt, tokenizer, bos, f"the prompt in {origin}")
    right, others = (encode_answers(prompt, texts, tokenizer) for texts in (answers, wrong))
    if same := set(right) & set(others):
        raise HeadscopeError(
            f"{origin} has {quoted(tokenizer.decode(same.pop()))} as both an answer and a wrong "
            "one; change one of them"
        )
    longest = max(map(len, right + others), default=1)
    check_length(len(tokens) + longest - 1, tokenizer, f"{origin}, with its answer,")
    other = corrupt and encode_prompt(corrupt, tokenizer, bos, f"the corrupt prompt in {origin}")
    return Example(tokens, answers=right, wrong=others, corrupt=other or None, origin=origin)


def table_examples(table: Table, name: str, tokenizer: Tokenizer, bos: bool) -> Examples:
    given = {field for row in table.rows for field, value in row.cells.items() if value is not None}
    if "wrong" in given and "answer" not in given:
        raise HeadscopeError(f"{name} has wrong answers and no right ones; add the column answer")
    items = [_example(row, given | {"prompt"}, name, tokenizer, bos) for row in table.rows]
    texts = [str(row.cells.get(field)) for row in table.rows for field in ("prompt", "corrupt")]
    if spaced := next((text for text in texts if text.endswith(" ")), None):
        warn_trailing_space(spaced)
    if odd := next((text for text in texts if text.startswith(" ") or "\xa0" in text), None):
        warn(
            f"the prompt {quoted(odd)} starts with a space or holds a no-break space; it is run "
            "as it is, with other tokens than the same words typed plainly"
        )
    notes = answer_notes(items, tokenizer)
    if table.ignored:
        notes.append(f"columns left unused: {', '.join(map(quoted, table.ignored[:8]))}")
    summary = f"{name}, {counted(len(items), 'prompt')}"
    return Examples(items, summary, {"kind": "prompts", "source": name}, notes)


def _example(row: Row, given: set[str], name: str, tokenizer: Tokenizer, bos: bool) -> Example:
    origin, cells = f"{row.place} of {name}", row.cells
    for field in sorted(given):
        if cells.get(field) is None:
            hint = ""
            if name == "the DataFrame":
                hint = " (pandas reads NA as missing unless keep_default_na=False)"
            raise HeadscopeError(
                f"{origin} has no {field}, and other rows do; fill it in or remove the row{hint}"
            )
    prompt = _text(cells["prompt"], f"the prompt in {origin}")
    corrupt = _text(cells["corrupt"], f"corrupt in {origin}") if "corrupt" in given else None
    answers, wrong = (_answers(cells.get(f), f"{f} in {origin}") for f in ("answer", "wrong"))
    return make_example(prompt, corrupt, answers, wrong, tokenizer, bos, origin)


def answer_notes(items: Sequence[Example], tokenizer: Tokenizer) -> list[str]:
    """How answers were read, shown on the first and on the longest."""
    answers = [answer for item in items for answer in item.answers + item.wrong]
    if not answers:
        return []
    first, longest = (quoted(tokenizer.decode(a)) for a in (answers[0], max(answers, key=len)))
    spaced = sum(n for a, n in Counter(answers).items() if tokenizer.decode(a).startswith(" "))
    notes = [
        f"answers continue the prompt, as in {first}; {spaced} of {len(answers)} after a space"
    ]
    if several := sum(len(answer) > 1 for answer in answers):
        notes.append(f"{several} have several tokens and are scored whole, such as {longest}")
    return notes

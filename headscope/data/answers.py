"""Answers, tokenized as continuations of their prompt."""

import re
import unicodedata
from collections.abc import Sequence

from headscope.data.examples import Tokens
from headscope.data.tokenizer import Tokenizer

_SPACES = " \xa0"
_ENDS_PROSE = re.compile(r"""(?:[,;:!?)\]%”’…]|[^\s(\[{=]["'])$""")
_STARTS_WORD = re.compile(r"""[^\W_]|[$£€]\d|[-+−]\d|["“][^\W_]""")


def _starts_new_word(prompt: str, answer: str) -> bool:
    last, first = prompt[-1], answer[0]
    unspaced_script = unicodedata.east_asian_width(last) in "WF" or "\u0e00" <= last <= "\u0eff"
    if unspaced_script or not _STARTS_WORD.match(answer):
        return False
    if last.isdigit() and not first.isalpha():  # 17|32, 2|-1
        return False
    if last in ".,:" and prompt[-2:-1].isdigit() and first.isdigit():
        # 10:|30 and 1,|000 go on, unless the prompt lists numbers with spaces: 1, 2,| 3
        return bool(re.search(rf"\d{re.escape(last)} \d", prompt))
    if last == ".":  # a new sentence, but not os.|path
        return not first.islower()
    return last.isalnum() or bool(_ENDS_PROSE.search(prompt[-2:]))


def continuation(prompt: str, answer: str) -> str:
    """The answer as it would be typed after the prompt. docs/data.md lists the rules.

    >>> [continuation(*pair) for pair in [("to", "Mary"), ("in 17", "32"), ("Hi", "!")]]
    [' Mary', '32', '!']
    """
    word = answer.strip(_SPACES)  # spreadsheets collect stray spaces, which would be tokens
    if not word or not prompt:
        return answer
    if prompt.endswith("\n"):  # here they are indentation
        return answer.rstrip(_SPACES)
    if prompt[-1].isspace():
        return word
    return f" {word}" if answer[0] in _SPACES or _starts_new_word(prompt, word) else word


def encode_answers(prompt: str, answers: Sequence[str], tokenizer: Tokenizer) -> tuple[Tokens, ...]:
    """The prompt keeps its tokens. Answers that another one is the start of are left out."""
    texts = [continuation(prompt, answer) for answer in answers]
    tail = prompt[-200:]  # tokens do not depend on text further back
    before, anchor, *joined = tokenizer.encode_all([tail, "\n", *(tail + text for text in texts)])
    encoded: dict[Tokens, None] = {}
    for text, ids in zip(texts, joined, strict=True):
        if ids[: len(before)] == before and len(ids) > len(before):
            own = ids[len(before) :]
        else:
            # The two would merge. After a line break, no tokenizer adds a space of its own.
            ids = tokenizer.encode(f"\n{text}")
            own = ids[len(anchor) :] if ids[: len(anchor)] == anchor else tokenizer.encode(text)
        encoded[tuple(own)] = None
    # P(any answer) would count such an answer twice.
    return tuple(a for a in encoded if not any(a[:end] in encoded for end in range(1, len(a))))

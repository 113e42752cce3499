"""Prompts, given as strings or as token ids."""

from collections.abc import Sequence
from typing import Any

from headscope.data.examples import Example, Examples, Tokens, counted
from headscope.data.tokenizer import Tokenizer
from headscope.errors import HeadscopeError, is_whole, warn

_RECORDED_CHARACTERS = 4000  # more would overflow the spreadsheet cell that holds the record


def quoted(text: str) -> str:
    return repr(text if len(text) <= 50 else text[:49] + "…")


def check_length(length: int, tokenizer: Tokenizer, name: str) -> None:
    if length > tokenizer.max_length:
        raise HeadscopeError(
            f"{name} has {length:,} tokens, more than this model's maximum of "
            f"{tokenizer.max_length:,}; shorten it, or give it as --text to cut it into windows"
        )


def encode_prompt(prompt: object, tokenizer: Tokenizer, bos: bool, name: str) -> Tokens:
    """Text gets its start token; token ids are taken as they are."""
    if isinstance(prompt, str):
        tokens = tokenizer.begin(tokenizer.encode(prompt), bos) if prompt else ()
    elif isinstance(prompt, Sequence) and all(map(is_whole, prompt)):
        tokens = tuple(map(int, prompt))
        tokenizer.check_ids(tokens)
    else:
        raise HeadscopeError(
            f"{name} is {repr(prompt)[:50]}, neither text nor token ids; give a string"
        )
    if not tokens:
        raise HeadscopeError(f"{name} is empty; give it some text")
    check_length(len(tokens), tokenizer, name)
    return tokens


def as_prompts(data: Any) -> tuple[list[Any], bool]:
    """A list of prompts, and whether `data` was a single one."""
    data = data.tolist() if hasattr(data, "tolist") else data
    if isinstance(data, str):
        return [data], True
    try:
        prompts = [row.tolist() if hasattr(row, "tolist") else row for row in data]
    except TypeError as error:
        raise HeadscopeError(
            f"cannot use {repr(data)[:50]} as data; give strings, token ids, a task or a Path"
        ) from error
    if not prompts:
        raise HeadscopeError("the list of prompts is empty; give at least one")
    return ([prompts], True) if is_whole(prompts[0]) else (prompts, False)


def prompt_examples(data: Any, tokenizer: Tokenizer, bos: bool) -> Examples:
    prompts, _ = as_prompts(data)
    items = [
        Example(encode_prompt(prompt, tokenizer, bos, f"prompt {number}"))
        for number, prompt in enumerate(prompts, 1)
    ]
    texts = [prompt for prompt in prompts if isinstance(prompt, str)]
    if spaced := [text for text in texts if text.endswith(" ")]:
        warn_trailing_space(spaced[0])
    if len(texts) == 1 and texts[0].endswith((".txt", ".csv", ".tsv", ".json", ".jsonl")):
        warn(f"{quoted(texts[0])} is run as a prompt; to read a file, pass a Path or use --text")
    if texts in (["induction"], ["ioi"], ["greater-than"]):
        warn(f"{texts[0]!r} is run as a prompt; for the task, pass task={texts[0]!r}")
    name = quoted(texts[0]) if len(prompts) == len(texts) == 1 else counted(len(items), "prompt")
    details: dict[str, Any] = {"kind": "prompts"}
    if texts and len(ascii(texts)) <= _RECORDED_CHARACTERS:
        details["prompts"] = texts
    total = sum(len(item.tokens) for item in items)
    return Examples(items, f"{name}, {counted(total, 'token')}", details)


def warn_trailing_space(prompt: str) -> None:
    warn(
        f"the prompt {quoted(prompt)} ends in a space, which becomes a token of its own; "
        "words usually carry the space before them, so remove it"
    )

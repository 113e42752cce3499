"""Examples to choose and repair by, and others to measure on."""

import math
import random
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from headscope.data.examples import Example, Examples, counted
from headscope.errors import HeadscopeError, warn

CALIBRATION_TOKENS, HELD_OUT_TOKENS = 16384, 4096
_TOKENS_PER_DIMENSION, _FEWEST_EXAMPLES, _FEWEST_HELD_OUT = 10, 16, 100


class Split(NamedTuple):
    calibration: Examples
    held_out: Examples


def _part(whole: Examples, items: Sequence[Example], which: str) -> Examples:
    tokens = sum(len(example.tokens) for example in items)
    noun = "window" if whole.details["kind"] == "text" else "example"
    source = whole.summary.rsplit(", ", 2)[0] if noun == "window" else whole.summary
    total = f" of {whole.details['text_tokens']:,}" if noun == "window" else ""
    summary = f"{source}: {which}{counted(len(items), noun)}, {tokens:,}{total} tokens"
    summary += f", --context {whole.details['context']}" if total else ""
    details = {k: value for k, value in whole.details.items() if k != "text_tokens_used"}
    return Examples(items, summary, details, whole.notes)


def divided(examples: Examples, wanted: int | None = None, to_hold: int | None = None) -> Split:
    """The end of a text, which shares the least with the rest; or a random quarter of prompts.

    For text, `wanted` and `to_hold` count windows. Where it is short of both, a fifth is held out.
    """
    items = list(examples)
    if examples.details["kind"] == "text":
        spare = len(items) - (len(items) if wanted is None else wanted)
        held = min(to_hold or len(items), max(spare, math.ceil(len(items) / 5)))
        names = "first ", "last "
    else:
        random.Random(0).shuffle(items)
        held, names = math.ceil(len(items) / 4), ("", "another ")
    if len(items) < 2:
        raise HeadscopeError(
            "there is one example, and pruning needs others to measure on; give more data, or "
            "--eval-text"
        )
    if examples.details["kind"] == "text" and held == 1 and len(items) > 2:
        held += len(items[-1].tokens) < len(items[0].tokens)  # a last window may be a stub
    parts = items[:-held], items[-held:]
    return apart(*(_part(examples, part, name) for part, name in zip(parts, names, strict=True)))


def same_file(first: Examples, second: Examples) -> bool:
    paths = [Path(examples.details.get("source", "")).expanduser() for examples in (first, second)]
    return all(map(Path.is_file, paths)) and paths[0].samefile(paths[1])


def apart(calibration: Examples, held_out: Examples) -> Split:
    """Without the calibration examples that are held out too."""
    reserved = set(held_out.prompts)
    items = [example for example in calibration if example.tokens not in reserved]
    if not items:
        raise HeadscopeError(
            "every calibration example is among the held-out ones, so the measured damage would be "
            "too low; give different data for the two"
        )
    if len(items) < len(calibration):
        note = f"{len(calibration) - len(items)} of them are held out too, and were left out here"
        calibration = Examples(
            items, calibration.summary, calibration.details, [*calibration.notes, note]
        )
    return Split(calibration, held_out)


def check_sizes(parts: Split, asked: int, is_task: bool, refits: bool, width: int) -> None:
    calibration, held_out = parts
    if not any(len(e.tokens) > (1 if e.answers else 2) for e in calibration):
        raise HeadscopeError(
            "the calibration examples have no position past the first to learn from; give longer "
            "ones, or a larger --context"
        )
    if (held := sum(map(len, held_out.prompts))) < _FEWEST_HELD_OUT and not is_task:
        warn(f"only {held} tokens are held out, which is too few to measure the damage well")
    tokens = sum(map(len, calibration.prompts))
    enough = max(_TOKENS_PER_DIMENSION * width * refits, 0 if is_task else asked // 2)
    if tokens < enough:
        warn(
            f"only {tokens:,} tokens are used for calibration, which is too few to prune this "
            f"model well; give {enough:,} or more"
        )
    elif is_task and len(calibration) < _FEWEST_EXAMPLES:
        warn(
            f"only {counted(len(calibration), 'example')} can be used to choose heads, which is "
            f"too few to choose well; give {_FEWEST_EXAMPLES} or more"
        )

"""Running text, cut into windows."""

import contextlib
import math
from pathlib import Path

import numpy as np

from headscope.data.decoding import (
    SNIFF_BYTES,
    decode,
    read_bytes,
    read_text,
    text_pieces,
    wide_encoding,
)
from headscope.data.examples import Example, Examples, OnDemand, Tokens, counted
from headscope.data.tokenizer import Tokenizer
from headscope.data.windows import WORD_START, TokenFile
from headscope.errors import HeadscopeError, require_count

SAMPLE = Path(__file__).with_name("sample.txt")
DEFAULT_CONTEXT = 128
DEFAULT_TOKENS = 1024
SAMPLED_ABOVE = 8 << 20  # bytes: larger files are read only where windows are taken
WHOLE_LIMIT = 64 << 20  # for files that are not Unicode, which are decoded in one piece
_BYTES_PER_TOKEN = 16  # read per wanted token; prose needs about 4


def text_windows(
    path: Path,
    tokenizer: Tokenizer,
    *,
    context: int | None = None,
    tokens: int | str | None = None,
    bos: bool = True,
) -> Examples:
    """About `tokens` tokens of a file, as whole windows spread evenly over it."""
    context = window_length(context, tokenizer)
    wanted = window_count(DEFAULT_TOKENS if tokens is None else tokens, context)
    opening = tokenizer.opening(bos)
    span = context - len(opening)
    size = path.stat().st_size if _is_file(path) else 0
    sampled = wanted is not None and size > max(SAMPLED_ABOVE, wanted * span * _BYTES_PER_TOKEN)
    if sampled and wanted is not None:
        pieces, total = _sample(path, size, tokenizer, wanted, span)
        piece, count = pieces.__getitem__, len(pieces)
    else:
        file = _all_tokens(path, size, tokenizer)
        total = file.size
        # Without a start token, a lone last token has nothing before it to be predicted from.
        starts = range(0, total - (not opening), span)
        count = len(starts) if wanted is None else min(wanted, len(starts))

        def piece(index: int, /) -> Tokens:  # type: ignore[misc]
            return file.read(starts[index * len(starts) // count], span)

    lengths = np.array([len(tokenizer.begin(piece(index), bos)) for index in range(count)])
    kept = np.flatnonzero(lengths > 1)
    if not len(kept):
        raise HeadscopeError(f"{path} is too short to predict a token from; give more text")
    windows = OnDemand(lambda index: Example(tokenizer.begin(piece(index), bos)), kept.tolist())
    used = int((lengths[kept] - len(opening)).sum())
    name = "the bundled sample (model-written)" if path == SAMPLE else str(path)
    even = (lengths[kept] == context).all()
    summary = (
        f"{name}, {used:,} of {'about ' if sampled else ''}{total:,} tokens, "
        f"in {counted(len(windows), 'window')} of {'' if even else 'up to '}{context}"
    )
    details = {
        "kind": "text",
        "source": "sample" if path == SAMPLE else str(path),
        "context": context,
        "text_tokens_used": used,
        "text_tokens": total,
        "sampled_by_bytes": sampled,
    }
    return Examples(windows, summary, details)


def window_length(context: int | None, tokenizer: Tokenizer) -> int:
    if context is None:
        return min(DEFAULT_CONTEXT, tokenizer.max_length)
    if require_count("--context", context, least=2) > tokenizer.max_length:
        raise HeadscopeError(
            f"--context {context} is longer than this model's maximum of "
            f"{tokenizer.max_length} tokens; use {tokenizer.max_length} or less"
        )
    return int(context)


def _is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except OSError:  # a name too long to be a path; reading it reports that
        return False


def window_count(tokens: int | str, context: int, option: str = "--tokens") -> int | None:
    if isinstance(tokens, str):
        if tokens.lower() == "all":
            return None
        if not tokens.isdecimal():
            raise HeadscopeError(f"{option} is {tokens!r}; give a whole number or 'all'")
        tokens = int(tokens)
    return math.ceil(require_count(option, tokens) / context)


def _all_tokens(path: Path, size: int, tokenizer: Tokenizer) -> TokenFile:
    try:
        if size > SAMPLED_ABOVE:
            with contextlib.suppress(UnicodeError):  # an older encoding is judged on the whole file
                return TokenFile(text_pieces(path), tokenizer)
        return TokenFile([read_text(path, WHOLE_LIMIT, "save it as UTF-8")], tokenizer)
    except OSError as error:
        raise HeadscopeError(
            f"cannot tokenize {path}: {error.strerror}; its tokens need a temporary file, so free "
            "some disk space or set TMPDIR"
        ) from error


def _sample(
    path: Path, size: int, tokenizer: Tokenizer, count: int, span: int
) -> tuple[list[Tokens], int]:
    """Windows at evenly spaced byte offsets, and an estimate of the file's token count."""
    encoding = wide_encoding(read_bytes(path, SNIFF_BYTES))
    pieces, bytes_read, tokens_read = [], 0, 0
    for index in range(count):
        offset = index * size // count // 4 * 4  # on a UTF-16 and UTF-32 boundary
        raw = read_bytes(path, min(span * _BYTES_PER_TOKEN + 4096, size // count), offset)
        text = decode(raw, path, encoding, excerpt=True)
        if offset and (word := WORD_START.search(text, 0, 256)):
            text = text[word.start() :]
        ids = tokenizer.encode(text) if text.strip() else []
        pieces.append(tuple(ids[:span]))
        bytes_read, tokens_read = bytes_read + len(raw), tokens_read + len(ids)
    return pieces, int(float(f"{size * tokens_read / bytes_read:.2g}"))

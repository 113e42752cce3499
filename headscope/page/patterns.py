"""Attention patterns, made small enough for a page. docs/report.md states the errors.

A row is stored as the attention that does not go to the first token, exactly, and each other
key's share of that as a code. So hiding the first token magnifies no error.
"""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from headscope.data.examples import Example, Tokens
from headscope.engine.progress import OnProgress
from headscope.errors import HeadscopeError
from headscope.model.attention import pattern_of
from headscope.model.network import Cache, Network
from headscope.model.nodes import Head
from headscope.model.rows import Batch

MOST_WEIGHTS, LONGEST = 80_000_000, 4096
_FEW_WEIGHTS, _SOME_WEIGHTS = 700_000, 4_800_000
_SMALL_BYTES, _LARGE_BYTES = 3_300_000, 17_500_000  # before base64 adds a third
_SMALL_PAGE, _TRIAL_HEADS = 4_600_000, 8  # bytes, with 0.4 MB to spare for scripts and heads' facts


class Code(NamedTuple):
    """code = round(levels · share ** power). A higher power makes more zeros, which compress."""

    levels: int
    power: float

    @property
    def dtype(self) -> str:
        return "<u2" if self.levels > 255 else "u1"

    @property
    def smallest(self) -> float:
        """Shares below this are stored as 0."""
        return float((0.5 / self.levels) ** (1 / self.power))

    def shares(self) -> NDArray[np.float32]:
        return (np.linspace(0, 1, self.levels + 1) ** (1 / self.power)).astype(np.float32)


_CODES = [Code(65535, 0.5), *(Code(255, power) for power in (0.5, 0.65, 0.8, 1.0))]


@dataclass(frozen=True)
class Patterns:
    code: Code
    blobs: list[dict[Head, bytes]]  # per prompt
    received: list[dict[Head, NDArray[np.float32]]]  # per key: the most that a query gives it
    error: float  # the largest, with the first token shown
    share_error: float  # and with it hidden

    def decode(self, prompt: int, head: Head) -> NDArray[np.float32]:
        raw, size = zlib.decompress(self.blobs[prompt][head]), len(self.received[prompt][head])
        rest, pattern = np.frombuffer(raw, "<f4", size), np.zeros((size, size), np.float32)
        codes = np.frombuffer(raw, self.code.dtype, offset=4 * size)
        pattern[1:, 1:][np.tri(size - 1, dtype=bool)] = self.code.shares()[codes]
        pattern *= rest[:, None]
        pattern[:, 0] = 1 - rest
        return pattern


def count_weights(prompts: Sequence[Tokens], n_heads: int) -> int:
    """Refuses what would not fit in a page."""
    longest = max(map(len, prompts))
    count = n_heads * sum(len(tokens) * (len(tokens) + 1) // 2 for tokens in prompts)
    if longest > LONGEST:
        raise HeadscopeError(
            f"a prompt has {longest:,} tokens, and a report shows up to {LONGEST:,}; shorten it"
        )
    if count > MOST_WEIGHTS:
        raise HeadscopeError(
            f"{n_heads} heads on these prompts have {count:,} attention weights, and a report "
            f"holds {MOST_WEIGHTS:,}; choose up to {MOST_WEIGHTS // (count // n_heads)} heads with "
            "--layer or --heads, or shorten the prompts"
        )
    return count


def _pack(pattern: NDArray[np.float32], code: Code) -> tuple[bytes, float, float]:
    rest = pattern[:, 1:].sum(1)
    shares = (pattern[1:, 1:] / rest[1:, None].clip(1e-30))[np.tri(len(rest) - 1, dtype=bool)]
    codes = np.rint(code.levels * shares.clip(0, 1) ** code.power).astype(code.dtype)
    errors = np.abs(code.shares()[codes] - shares)
    scaled = errors * np.repeat(rest, np.arange(len(rest)))
    packer = zlib.compressobj(strategy=zlib.Z_RLE)  # noise has no longer repeats to find
    blob = (
        packer.compress(rest.clip(0, 1).astype("<f4").tobytes() + codes.tobytes()) + packer.flush()
    )
    return blob, float(scaled.max(initial=0)), float(errors.max(initial=0))


@torch.no_grad()
def collect(
    network: Network,
    examples: Sequence[Example],
    heads: Sequence[Head],
    on_progress: OnProgress,
    taken: int = 0,
) -> Patterns:
    """With the finest code that keeps the page small, of which other views have `taken` bytes.

    One pattern is held at a time.
    """
    prompts = [example.tokens for example in examples]
    count, layers = count_weights(prompts, len(heads)), sorted({head.layer for head in heads})
    small = min(_SMALL_BYTES, (_SMALL_PAGE - taken) * 3 // 4)
    room = small if count <= _SOME_WEIGHTS else _LARGE_BYTES
    caches = [Cache() for _ in prompts]
    for example, cache in zip(examples, caches, strict=True):
        hooks = cache.keepers((layer, site) for layer in layers for site in ("q", "k"))
        network.forward(
            Batch([example], network.device).rows(), hooks, layers=range(layers[-1] + 1)
        )

    def pattern(cache: Cache, head: Head) -> NDArray[np.float32]:
        (q, rows), (k, _) = cache.activations[head.layer, "q"], cache.activations[head.layer, "k"]
        own, scoring = [network.index_of(head)], network.blocks[head.layer].attention.scoring
        found = pattern_of(q[:, :, own], rows.as_keys(k[:, :, own]), rows, scoring)[0, 0, 0]
        if not found.isfinite().all():
            raise network.not_finite()
        return found.cpu().numpy()

    def with_code(
        code: Code, chosen: Sequence[Head], on_progress: OnProgress | None
    ) -> tuple[Patterns, float]:
        blobs, received, errors = [], [], np.zeros(2)
        for index, cache in enumerate(caches):
            blobs.append(dict[Head, bytes]())
            received.append(dict[Head, NDArray[np.float32]]())
            for done, head in enumerate(chosen):
                weights = pattern(cache, head)
                blobs[-1][head], *own = _pack(weights, code)
                received[-1][head], errors = weights.max(0), np.maximum(errors, own)
                if on_progress:
                    on_progress((index + done / len(chosen)) / len(caches))
        size = sum(len(blob) for own in blobs for blob in own.values()) * len(heads) / len(chosen)
        return Patterns(code, blobs, received, *errors.tolist()), size

    codes, trial = _CODES[count > _FEW_WEIGHTS :], heads[:: len(heads) // _TRIAL_HEADS | 1]
    for code in codes[:-1]:
        if count <= _FEW_WEIGHTS or with_code(code, trial, None)[1] <= room:
            found, size = with_code(code, heads, on_progress)
            if size <= room or count <= _FEW_WEIGHTS:
                return found
    return with_code(codes[-1], heads, on_progress)[0]

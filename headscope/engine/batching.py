"""How much goes into one pass, and what happens when that was too much."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch

from headscope.errors import HeadscopeError, require_count
from headscope.model.devices import free_memory, is_out_of_memory
from headscope.model.network import Network

T = TypeVar("T")

_CPU_TOKENS = 2048  # products reach full speed by here; more would only use memory
_MOST_TOKENS = 1 << 16
_SHARDS_PER_PASS = 4  # a shard keeps activations of every layer, so it is smaller than a pass


@dataclass
class Budget:
    """Limits on one pass. A single sequence is always allowed."""

    tokens: int
    sequences: int | None = None

    @classmethod
    def of(cls, network: Network, batch_size: int | None = None) -> "Budget":
        sequences = None if batch_size is None else require_count("--batch-size", batch_size)
        free = free_memory(network.device)
        if free is None:
            return cls(_CPU_TOKENS, sequences)
        kept = 8 * len(network.blocks) // _SHARDS_PER_PASS
        floats_per_token = (24 + kept) * network.d_model + 3 * 8192  # the last: logit slices
        return cls(max(1, min(_MOST_TOKENS, free // 2 // (4 * floats_per_token))), sequences)

    def examples(self, length: int) -> int:
        """How many examples of this length make a shard."""
        fit = max(1, self.tokens // _SHARDS_PER_PASS // length)
        return min(fit, self.sequences or fit)

    def variants(self, examples: int, tokens: int) -> int:
        """How many variants of a shard go into one pass."""
        fit = self.tokens // max(tokens, 1)
        return max(1, fit if self.sequences is None else min(fit, self.sequences // examples))


def shards_of(lengths: Sequence[int], budget: Budget) -> Iterator[list[int]]:
    return (shard for shard, _ in in_shards(lengths, budget, len))


def in_shards(
    lengths: Sequence[int], budget: Budget, work: Callable[[list[int]], T]
) -> Iterator[tuple[list[int], T]]:
    """Run `work` on shards of example indices, like lengths together and the longest first.

    Running out of memory halves the budget and redoes the shard, so `work` must be repeatable.
    """
    order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    done = 0
    while done < len(order):
        longest = lengths[order[done]]
        shard = order[done : done + budget.examples(longest)]
        try:
            outcome = work(shard)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            if budget.tokens <= longest:
                raise HeadscopeError(
                    f"out of memory on a single example of {longest:,} tokens; use a shorter "
                    "--context, --dtype bfloat16 or another --device"
                ) from None
        else:
            done += len(shard)
            yield shard, outcome
            continue
        # Only here, past the handler, has the traceback let go of the failed pass's tensors.
        budget.tokens //= 2
        if budget.sequences is not None:
            budget.sequences = max(1, budget.sequences // 2)
        torch.cuda.empty_cache()

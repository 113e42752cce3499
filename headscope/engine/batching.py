"""How much goes into one pass, and what happens when that was too much."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from headscope.errors import HeadscopeError, require_count
from headscope.model.devices import free_memory, is_out_of_memory
from headscope.model.network import Network

_CPU_TOKENS = 2048  # products reach full speed by here; more would only use memory
_MOST_TOKENS = 1 << 16
_SHARDS_PER_PASS = 4  # a shard keeps activations of every layer, so it is smaller than a pass


@dataclass
class Budget:
    """Limits on one pass. A single sequence is always allowed."""

    tokens: int
    sequences: int | None = None
    precision: str = "exact"  # how much rounding a sweep may trade for speed

    @classmethod
    def of(cls, network: Network, batch_size: int | None = None) -> "Budget":
        sequences = None if batch_size is None else require_count("--batch-size", batch_size)
        free = free_memory(network.device)
        if free is None:
            return cls(_CPU_TOKENS, sequences)
        layers, width = len(network.blocks), network.d_model
        inner = max(linear.weight.shape[1] for linear in network.blocks[0].linears)
        # In floats per token of a pass. The last term is for slices of logits.
        forward = (12 + 8 * layers // _SHARDS_PER_PASS) * width + 3 * inner + 3 * 8192
        # A pass with gradients keeps every layer's activations, of a shard of twice the size.
        backward = 2 * layers * (10 * width + 3 * inner) // _SHARDS_PER_PASS
        floats_per_token = forward + backward
        return cls(max(1, min(_MOST_TOKENS, free // 2 // (4 * floats_per_token))), sequences)

    def with_shards_of(self, tokens: int | None) -> "Budget":
        """For cutting examples into shards of no more than this."""
        return replace(self, tokens=min(self.tokens, (tokens or self.tokens) * _SHARDS_PER_PASS))

    def examples(self, length: int) -> int:
        """How many examples of this length make a shard."""
        fit = max(1, self.tokens // _SHARDS_PER_PASS // length)
        return min(fit, self.sequences or fit)

    def variants(self, examples: int, tokens: int) -> int:
        """How many variants of a shard go into one pass."""
        fit = self.tokens // max(tokens, 1)
        return max(1, fit if self.sequences is None else min(fit, self.sequences // examples))


class _Attempt:
    """Lets running out of memory end its block, and nothing more."""

    failed = False

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        self.failed = isinstance(error, RuntimeError) and is_out_of_memory(error)
        return self.failed


def in_shards(lengths: Sequence[int], budget: Budget) -> Iterator[tuple[list[int], _Attempt]]:
    """Shards of example indices, like lengths together and the longest first.

    Do a shard's work under `with attempt:`, and store its outcome last. If memory runs out there,
    the budget is halved and its examples come again.
    """
    order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    done = 0
    while done < len(order):
        longest, attempt = lengths[order[done]], _Attempt()
        shard = order[done : done + budget.examples(longest)]
        yield shard, attempt
        if not attempt.failed:
            done += len(shard)
        elif budget.tokens <= longest:
            raise HeadscopeError(
                f"out of memory on a single example of {longest:,} tokens; use a shorter "
                "--context, --dtype bfloat16 or another --device"
            )
        else:
            budget.tokens //= 2
            budget.sequences = budget.sequences and max(1, budget.sequences // 2)
            torch.cuda.empty_cache()

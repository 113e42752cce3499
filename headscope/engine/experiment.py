"""An experiment as plain data: a list of variants × a set of examples."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from headscope.data.examples import Example
from headscope.engine.metrics import Metric
from headscope.engine.replacements import Replacement
from headscope.model.network import Site
from headscope.model.nodes import Head

Position: TypeAlias = int | str | None  # counted from 0, named by a task, or None for all
Receivers: TypeAlias = Sequence[tuple[Head, Site]]


@dataclass(frozen=True)
class Variant:
    """Heads that are edited at once."""

    heads: tuple[Head, ...]
    position: Position = None

    @property
    def first_layer(self) -> int:
        return min(head.layer for head in self.heads)


@dataclass(frozen=True)
class Experiment:
    examples: Sequence[Example]
    variants: Sequence[Variant]
    replacement: Replacement
    metric: Metric
    site: Site = "out"
    with_kl: bool = True
    # For path patching: the heads' inputs that the edit may reach, or none for the logits.
    path: Receivers | None = None
    # For estimates: take means over the examples from the pass itself, if one shard holds them.
    means_from_shard: bool = False

    @property
    def layers(self) -> list[int]:
        return edited_layers(self.variants)

    def for_examples(self, indices: Sequence[int]) -> "Experiment":
        """A part that stands alone, and can be sent to another process."""
        return replace(
            self,
            examples=[self.examples[index] for index in indices],
            replacement=self.replacement.for_examples(indices),
            means_from_shard=False,
        )


def edited_layers(variants: Sequence[Variant]) -> list[int]:
    return sorted({head.layer for variant in variants for head in variant.heads})


def slot_of(position: int | str, example: Example) -> int:
    """Where a position is in one example; −1 if the example is too short to have it."""
    if isinstance(position, str):
        return example.named[position]
    return position if position < len(example.tokens) else -1

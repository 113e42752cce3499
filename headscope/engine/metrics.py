"""Which metric a run uses, and users' own metric functions."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor

from headscope.data.examples import Example
from headscope.errors import HeadscopeError, require_choice

MetricLike: TypeAlias = str | Callable[..., Any]
BUILT_IN = ("loss", "kl", "logit-diff", "prob-diff")


@dataclass(frozen=True)
class Metric:
    name: str
    function: Callable[..., Any] | None = None
    takes_tokens: bool = True

    @property
    def compares_answers(self) -> bool:
        return self.name in ("logit-diff", "prob-diff")

    def call(self, logits: Tensor, tokens: Tensor) -> Tensor:
        """The user's function on one example."""
        assert self.function is not None
        value = (
            self.function(logits, tokens.clone()) if self.takes_tokens else self.function(logits)
        )
        try:
            return torch.as_tensor(value, dtype=torch.float32, device=logits.device).reshape(())
        except (TypeError, ValueError, RuntimeError) as error:
            got = f"shape {list(value.shape)}" if hasattr(value, "shape") else repr(value)[:50]
            raise HeadscopeError(
                f"the metric {self.name} returned {got}; it is called once per example, with "
                "logits [pos, vocab] and tokens [pos], and must return one number"
            ) from error


def choose_metric(metric: MetricLike | None, examples: Sequence[Example]) -> Metric:
    if callable(metric):
        return _custom(metric)
    paired = all(example.answers and example.wrong for example in examples)
    if metric is None:
        lists = any(len(example.answers) > 1 or len(example.wrong) > 1 for example in examples)
        metric = "loss" if not paired else "prob-diff" if lists else "logit-diff"
    require_choice("metric", metric, BUILT_IN)
    chosen = Metric(metric)
    if chosen.compares_answers and not paired:
        raise HeadscopeError(
            f"--metric {metric} needs an answer and a wrong answer for every example; give "
            "data that has them, or use --metric loss"
        )
    for number, example in enumerate(examples, 1):
        if not example.answers and len(example.tokens) <= example.scored_from:
            raise HeadscopeError(
                f"example {number} is a single token, so nothing in it is predicted; give more text"
            )
    return chosen


def _custom(function: Callable[..., Any]) -> Metric:
    name = f"{getattr(function, '__name__', type(function).__name__)}()"
    try:
        signature = inspect.signature(function)
    except ValueError:  # a built-in such as torch.mean
        return Metric(name, function, takes_tokens=False)
    names_tokens = "tokens" in list(signature.parameters)[1:2]
    # The fewest arguments first: a second one with a default is the function's own business.
    for count in (2,) if names_tokens else (1, 2):
        try:
            signature.bind(*range(count))
        except TypeError:
            continue
        return Metric(name, function, takes_tokens=count == 2)
    raise HeadscopeError(f"the metric {name} must take (logits) or (logits, tokens)")

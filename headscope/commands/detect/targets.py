"""Target patterns: for each query, the keys that a kind of head would attend to."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from scipy.sparse import csr_array

from headscope.data.examples import Tokens
from headscope.data.tokenizer import Tokenizer
from headscope.errors import HeadscopeError
from headscope.model.rows import Bools, Ints

# A function from an example's token strings to a [query, key] matrix of booleans or to
# (query, key) pairs; or such a matrix itself.
PatternLike: TypeAlias = Any
# Some queries of one example → [query, key], for the keys up to the last of those queries.
Marks: TypeAlias = Callable[[Ints], Bools]


class Target(NamedTuple):
    """`keys(tokens)` is called once per example, and what it gives once per stretch of queries."""

    keys: Callable[[Tokens], Marks]
    when_absent: str


def _by_rule(rule: Callable[[Ints, Ints, Ints], Bools]) -> Callable[[Tokens], Marks]:
    def keys(tokens: Tokens) -> Marks:
        ids = np.array(tokens)
        return lambda queries: rule(ids, queries[:, None], np.arange(queries.max() + 1))

    return keys


@_by_rule
def _same(tokens: Ints, query: Ints, key: Ints) -> Bools:
    marks: Bools = (tokens[query] == tokens[key]) & (key < query)
    return marks


@_by_rule
def _after_same(tokens: Ints, query: Ints, key: Ints) -> Bools:
    marks: Bools = (tokens[query] == np.where(key, tokens[key - 1], -1)) & (key <= query)
    return marks


@_by_rule
def _previous(tokens: Ints, query: Ints, key: Ints) -> Bools:
    # Idle heads rest on the first token, which would pass for this.
    marks: Bools = (key == query - 1) & (key > 0)
    return marks


@_by_rule
def _first(tokens: Ints, query: Ints, key: Ints) -> Bools:
    marks: Bools = (key == 0) & (query > 0)
    return marks


BUILT_IN = {
    "induction": Target(_after_same, "no token occurs twice in an example"),
    "previous_token": Target(_previous, "no example has three tokens"),
    "duplicate_token": Target(_same, "no token occurs twice in an example"),
    "first_token": Target(_first, "no example has two tokens"),
}
_TAKEN = {*BUILT_IN, "copying", "entropy", "distance", "layer", "head", "roles", "example"}
_TAKEN |= {"effect", "share", "headscope", "group"}


def with_own(patterns: Mapping[str, PatternLike] | None, tokenizer: Tokenizer) -> dict[str, Target]:
    if patterns is not None and not isinstance(patterns, Mapping):
        raise HeadscopeError("give patterns by name, as in patterns={'bracket': my_function}")
    targets = dict(BUILT_IN)
    for name, pattern in (patterns or {}).items():
        if not str(name).isidentifier() or name in _TAKEN or name.endswith(("_low", "_high")):
            raise HeadscopeError(
                f"{name!r} cannot name a pattern; use letters, digits and _, and a name that no "
                "other column has"
            )
        targets[name] = Target(_own(name, pattern, tokenizer), "the pattern marks no key")
    return targets


def _own(name: str, pattern: PatternLike, tokenizer: Tokenizer) -> Callable[[Tokens], Marks]:
    def keys(tokens: Tokens) -> Marks:
        size = len(tokens)
        given = pattern(tokenizer.texts(tokens)) if callable(pattern) else pattern
        if hasattr(given, "tolist"):
            given = given.tolist()
        try:
            parts = list(given)
            marks = np.array(parts, float)
        except (TypeError, ValueError):
            parts, marks = [None], np.empty(0)
        if all(isinstance(part, tuple) and len(part) == 2 for part in parts):
            if not ((marks >= 0) & (marks < size) & (marks % 1 == 0)).all():
                raise HeadscopeError(f"the pattern {name} names positions outside 0 to {size - 1}")
            query, key = marks.astype(int).reshape(-1, 2).T
        elif marks.shape == (size, size) and np.isin(marks, (0, 1)).all():
            query, key = np.nonzero(marks)
        else:
            raise HeadscopeError(
                f"the pattern {name} must give (query, key) tuples or a {size} × {size} matrix of "
                "booleans for this example, its start token included"
            )
        if (key > query).any():
            raise HeadscopeError(
                f"the pattern {name} marks a key after its query, which no head can see; "
                "the query comes first"
            )
        table = csr_array((np.ones(len(key), bool), (query, key)), shape=(size, size))
        return lambda queries: table[queries, : queries.max() + 1].toarray()

    return keys

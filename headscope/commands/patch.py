"""Which heads carry the difference between two prompts, and where to?"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from headscope.data.examples import Example, Examples
from headscope.engine.experiment import Experiment, Position, Receivers, Variant
from headscope.engine.layout import fed_prompt
from headscope.engine.metrics import Metric
from headscope.engine.replacements import Paired
from headscope.errors import HeadscopeError, warn
from headscope.front.model import Model
from headscope.model.network import Site
from headscope.model.nodes import Head, HeadsLike, parse_receivers
from headscope.results.rows import head_columns

SITES = ("out", "q", "k", "v", "pattern")


def choose_path(model: Model, to: HeadsLike | None, site: str) -> Receivers | None:
    """None for plain patching, and no receivers for the path to the logits."""
    if to is None:
        return None
    if site != "out":
        raise HeadscopeError(f"a path starts at a head's output; drop --site {site} or --to")
    if isinstance(to, str) and to.lower() == "logits":
        return []
    if "logits" in str(to).lower():
        raise HeadscopeError(f"--to is {to!r}; give the logits or heads' inputs, one run for each")
    receivers = parse_receivers(to)
    model.select(heads=[head for head, _ in receivers])
    return receivers


def describe_path(path: Receivers | None) -> str | None:
    return None if path is None else ",".join(f"{h}:{site}" for h, site in path) or "logits"


def senders(heads: Sequence[Head], path: Receivers | None, named: bool) -> Sequence[Head]:
    """Heads that come too late to reach a receiver are left out, rather than given a zero."""
    if not path:
        return heads
    last = max(head.layer for head, _ in path)
    early, late = [h for h in heads if h.layer < last], [h for h in heads if h.layer >= last]
    if not early or (late and named):
        raise HeadscopeError(
            f"head {late[0]} does not come before layer {last}, so no path leads from it to "
            f"{describe_path(path)}; choose earlier heads or later receivers"
        )
    return early


def paired(model: Model, examples: Examples, metric: Metric, restore: bool) -> list[Example]:
    """Examples whose `tokens` are run, with activations from their `corrupt`."""
    pairs, unchanged = [], []
    for number, example in enumerate(examples, 1):
        origin = example.origin or f"example {number}"
        clean, corrupt = example.tokens, example.corrupt
        if corrupt is None:
            raise HeadscopeError(
                f"patching needs a corrupt prompt for each prompt, and {origin} has none; use "
                "--task, or --prompts with the columns prompt and corrupt"
            )
        if len(clean) != len(corrupt):
            raise HeadscopeError(
                f"in {origin}, the prompt has {len(clean)} tokens and the corrupt one "
                f"{len(corrupt)}; make them equally long:\n  {model.tokenizer.labels(clean)}\n"
                f"  {model.tokenizer.labels(corrupt)}"
            )
        fed = len(fed_prompt(example, metric))
        unchanged += [origin] * (clean[:fed] == corrupt[:fed])
        pairs.append(replace(example, tokens=corrupt, corrupt=clean) if restore else example)
    # Without answers a prompt's last token is only predicted, and never fed.
    where = "" if fed == len(clean) else " before its last token"
    if len(unchanged) == len(pairs):
        raise HeadscopeError(f"every corrupt prompt equals its prompt{where}; make them differ")
    if unchanged:
        warn(
            f"in {unchanged[0]}, the corrupt prompt equals the prompt{where}, which dilutes effects"
        )
    return pairs


def _positions(pairs: Sequence[Example], metric: Metric) -> Sequence[Position]:
    if pairs[0].named:
        return list(pairs[0].named)
    lengths = {len(example.tokens) for example in pairs}
    if len(lengths) > 1:
        warn(
            "the prompts differ in length, so a position is a different word in each; positions "
            "count from the start, and shorter prompts are left out of later ones"
        )
    return range(max(len(fed_prompt(example, metric)) for example in pairs))


def experiment(
    pairs: Sequence[Example],
    heads: Sequence[Head],
    metric: Metric,
    site: Site,
    by_position: bool,
    path: Receivers | None,
) -> tuple[Experiment, dict[str, Any]]:
    """And the columns that name its variants."""
    positions = _positions(pairs, metric) if by_position else [None]
    variants = [Variant((head,), position) for head in heads for position in positions]
    labels: dict[str, Any] = head_columns([variant.heads[0] for variant in variants])
    if by_position:
        labels["position"] = [variant.position for variant in variants]
    donors = Paired([example.corrupt or () for example in pairs])
    return Experiment(pairs, variants, donors, metric, site, with_kl=False, path=path), labels

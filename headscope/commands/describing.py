"""The verbs that look at a model without editing it."""

from collections.abc import Mapping
from typing import Any, Unpack

import pandas as pd

from headscope.commands import ablation, composition
from headscope.commands import attribute as attribution
from headscope.commands import check as parity
from headscope.commands import circuits as weights
from headscope.commands import patch as patching
from headscope.commands.detect import scores as detection
from headscope.commands.detect import targets
from headscope.commands.effects import Runner
from headscope.commands.request import ModelLike, ModelOptions, Options, Request
from headscope.data.examples import Examples
from headscope.data.sources import Data
from headscope.data.text import SAMPLE
from headscope.engine.loop import Executor
from headscope.engine.metrics import choose_metric
from headscope.engine.progress import progress_bar
from headscope.errors import HeadscopeError, require_choice, require_count, warn
from headscope.model.nodes import Head, HeadsLike
from headscope.model.vocabulary import EMBEDDINGS, TokenLike
from headscope.results.attribution import Attribution
from headscope.results.circuits import Circuits, Composition
from headscope.results.detection import Detection
from headscope.results.parity import Parity


def attribute(
    model: ModelLike,
    data: Data | None = None,
    *,
    metric: str | None = None,
    **options: Unpack[Options],
) -> Attribution:
    """Split a logit, or a logit difference, into what each component wrote toward it.

    Args:
        data: by default the `ioi` task. Without answers, each next token is the answer.
        metric: `logit`, or `logit-diff`, the default where examples have wrong answers.
    """
    request = Request("attribute", model, data, options)
    heads, examples = request.heads, request.examples("ioi")
    target = attribution.choose_target(metric, examples)
    run = request.record(examples, metric=target)
    run["data"]["notes"] += attribution.caveats(examples)
    result = attribution.attribute(
        request.model, examples, heads, target, request.budget, request.progress, run
    )
    return request.deliver(result)


def detect(
    model: ModelLike,
    data: Data | None = None,
    *,
    patterns: Mapping[str, targets.PatternLike] | None = None,
    confirm: bool = False,
    method: str = "mean",
    **options: Unpack[Options],
) -> Detection:
    """Score what each head attends to and whether it copies, and name its roles.

    Args:
        data: by default the `induction` task.
        patterns: your own targets, by name. Each is a function from an example's token strings
            to (query, key) tuples or to a [query, key] matrix of booleans.
        confirm: also remove the induction heads together, beside random sets, and name the
            previous-token head that feeds each.
        method: how `confirm` removes them: `mean`, `zero` or `resample`.
    """
    require_choice("method", method, ablation.METHODS)
    request = Request("detect", model, data, options)
    loaded, heads, examples = request.model, request.heads, request.examples("induction")
    wanted = targets.with_own(patterns, loaded.tokenizer)
    run = request.record(
        examples, patterns=list(patterns or ()), confirm=bool(confirm), method=method
    )
    run["windowed_layers"] = detection.windowed_layers(loaded, examples)
    # A feeder may lie outside the selection.
    measured = (
        [head for head in loaded.heads if head.layer <= heads[-1].layer] if confirm else heads
    )
    with progress_bar("Scoring", request.progress) as report:
        scores = detection.measure(loaded, examples, measured, wanted, request.budget, report)
    result = detection.as_result(scores, heads, wanted, run)
    if confirm and (found := result.with_role("induction")):
        previous = detection.as_result(scores, measured, wanted, run).with_role("previous_token")
        result.baseline, tables = _confirm(request, examples, found, previous, method)
        result.tables |= tables
    return request.deliver(result)


def _confirm(
    request: Request, examples: Examples, found: list[Head], previous: list[Head], method: str
) -> tuple[float | None, dict[str, pd.DataFrame]]:
    loss = choose_metric("loss", examples.items)
    runner = Runner(
        Executor.here(request.model.network, request.budget), request.progress, request.seed
    )
    controls = ablation.random_sets(found, request.model.heads, ablation.CONTROLS, request.seed)
    question = ablation.Ablation(runner, examples, examples, method, loss)
    removed = question.together([tuple(found), *controls], {})
    feeders = composition.strongest_feeders(request.model, found, previous)
    return removed.baseline, {
        "confirm": removed.df,
        "controls": removed.controls,
        "feeders": feeders,
    }


def circuits(
    model: ModelLike,
    *,
    into: HeadsLike | None = None,
    raw: bool = False,
    token: TokenLike | None = None,
    directions: int = 0,
    embedding: str = "extended",
    distance: int = 0,
    **options: Unpack[ModelOptions],
) -> Circuits | Composition:
    """Describe heads' QK and OV circuits, from the weights alone.

    Args:
        into: rank the earlier heads that feed an input: `"5.5:k"`, `"5.5"` for q, k and v, or
            `"all"` for every pair. `layer` and `heads` then choose the earlier heads.
        raw: leave the norms out.
        token: list what this token looks for, promotes and suppresses in each head.
        directions: list the tokens at this many top singular directions.
        embedding: for those lists: `extended` by the first MLP, or `plain`.
        distance: with rotary positions, how far the key lies before the query in QK circuits.
    """
    require_choice("embedding", embedding, EMBEDDINGS)
    directions = require_count("--directions", directions, least=0)
    distance = require_count("--distance", distance, least=0)
    if into is not None and (token is not None or directions):
        raise HeadscopeError("--into ranks pairs of heads; use --token and --directions without it")
    request = Request("circuits", model, None, options, ModelOptions)
    loaded, heads = request.model, request.heads
    if token is not None and not isinstance(token, str):
        token = loaded.vocabulary.id_of(token)
    own: dict[str, Any] = {
        "raw": bool(raw),
        "token": token,
        "directions": directions,
        "embedding": embedding,
        "distance": distance,
    }
    if distance and not loaded.is_rotary:
        warn("--distance has no effect here; it goes with models that have rotary positions")
    if into is None:
        run = request.record(None, into=None, **own)
        return request.deliver(weights.summarize(loaded, heads, **own, run=run))
    receivers = composition.choose_receivers(loaded, into)
    run = request.record(
        None, into=into if isinstance(into, str) else patching.describe_path(receivers), **own
    )
    rows = composition.composition(loaded, heads, receivers, raw, distance)
    return request.deliver(Composition(run, None, rows, {}))


def check(model: ModelLike, data: Data | None = None, **options: Unpack[Options]) -> Parity:
    """Compare log-probabilities, patterns and ablation effects with transformers, here.

    By default the data is one window of the bundled sample, of 1,024 tokens or the model's
    maximum. `.passed` says whether every error is within its tolerance.
    """
    request = Request("check", model, data, options)
    if not request.has_data:
        request.options.setdefault("context", min(1024, request.model.max_length))
        request.tokens = request.options.get("tokens", request.options["context"])
    examples = request.examples(SAMPLE)
    run = request.record(examples)
    result = parity.compare(request.model, examples, request.heads, request.progress, run)
    return request.deliver(result)

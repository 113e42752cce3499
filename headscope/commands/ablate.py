"""The verbs that edit heads and measure what changes."""

from functools import partial
from typing import Unpack, cast

import torch

from headscope.commands import ablation
from headscope.commands import patch as patching
from headscope.commands.detect import role_cache
from headscope.commands.request import ModelLike, Request
from headscope.commands.sweeping import LongRun, SweepOptions
from headscope.data.sources import Data
from headscope.data.text import SAMPLE
from headscope.engine.metrics import MetricLike, choose_metric
from headscope.errors import HeadscopeError, require_choice, require_count, warn
from headscope.model.network import Site
from headscope.model.nodes import Head, HeadsLike
from headscope.results.effects import Effects


@torch.inference_mode(False)  # estimates take gradients
def ablate(
    model: ModelLike,
    data: Data | None = None,
    *,
    method: str = "mean",
    metric: MetricLike | None = None,
    together: bool = False,
    controls: int = ablation.CONTROLS,
    reference: Data | None = None,
    estimate: bool = False,
    verify: int = 0,
    **options: Unpack[SweepOptions],
) -> Effects:
    """Replace heads' outputs, and measure how the metric changes.

    Args:
        model: a `Model`, or anything that `load` takes.
        data: prompts, token ids, a DataFrame, a task or a `Path`; by default a bundled sample.
        method: what replaces an output: `mean`, `zero` or `resample`.
        metric: `loss`, `kl`, `logit-diff`, `prob-diff`, or a function of one example's
            `(logits, tokens)` that returns a number.
        together: remove the chosen heads at once, beside `controls` random sets of that size.
        reference: the data that means and resamples come from; by default the examples.
            A lone string is a file name.
        estimate: score all heads from a few backward passes, not one pass each.
        verify: estimate, then rerun this many of the top heads exactly.
        options: `layer`, `heads`, `tokens`, `seed`, `resume`, `ray`, `dry_run` and the rest.
    """
    require_choice("method", method, ablation.METHODS)
    controls = require_count("--controls", controls, least=0)
    if together and (estimate or verify):
        raise HeadscopeError("estimates are for single heads; drop --estimate or --together")
    request = Request("ablate", model, data, options, SweepOptions)
    long_run = LongRun(request, estimate, verify)
    heads, examples = request.heads, request.examples(SAMPLE)
    pool = examples
    if reference is not None and method == "zero":
        warn("--reference has no effect here; it goes with --method mean or resample")
    elif reference is not None:
        pool = request.reference(reference)
    if controls != ablation.CONTROLS and not together:
        warn("--controls has no effect here; it goes with --together")
    scoring = choose_metric(metric, examples.items)
    own = {
        "method": method,
        "metric": scoring.name,
        "together": bool(together),
        "controls": controls,
    }
    run = request.record(examples, **own, estimate=long_run.estimate, verify=long_run.verify)
    run["reference"] = None if pool is examples else pool.record()
    sets: list[tuple[Head, ...]] = [(head,) for head in heads]
    if together:
        sets = [
            tuple(heads),
            *ablation.random_sets(heads, request.model.heads, controls, request.seed),
        ]
    with long_run.runner(run, scoring, examples) as runner:
        question = ablation.Ablation(runner, examples, pool, method, scoring)
        if long_run.is_dry:
            return cast(Effects, runner.forecast(question.experiment(sets), run))
        if together:
            return long_run.deliver(question.together(sets, run))
        result = question.one_at_a_time(heads, run)
        if runner.executor.cluster is None:  # a cluster's driver may be too small to run the model
            result.find_roles = partial(role_cache.main_roles, request.model, request.progress)
        return long_run.deliver(result)


@torch.inference_mode(False)
def patch(
    model: ModelLike,
    data: Data | None = None,
    *,
    site: str = "out",
    restore: bool = False,
    by_position: bool = False,
    to: HeadsLike | None = None,
    metric: MetricLike | None = None,
    estimate: bool = False,
    verify: int = 0,
    **options: Unpack[SweepOptions],
) -> Effects:
    """Run each prompt with one head's activation taken from its corrupt prompt.

    Args:
        data: a task, a DataFrame or a prompt file, with corrupt prompts; by default `ioi`.
        site: the activation: `out`, `q`, `k`, `v` or `pattern`.
        restore: the reverse: run the corrupt prompt with the clean activation.
        by_position: one row per head and position, named where the task names positions.
        to: path patching, to `"logits"` or to heads' inputs such as `"9.9:q,9.6:q"`.
        metric, estimate, verify: as for `ablate`.
    """
    require_choice("site", site, patching.SITES)
    request = Request("patch", model, data, options, SweepOptions)
    long_run = LongRun(request, estimate, verify)
    path = patching.choose_path(request.model, to, site)
    heads = patching.senders(request.heads, path, named="heads" in request.options)
    examples = request.examples("ioi")
    scoring = choose_metric(metric, examples.items)
    pairs = patching.paired(request.model, examples, scoring, restore)
    run = request.record(
        examples,
        site=site,
        restore=bool(restore),
        by_position=bool(by_position),
        to=patching.describe_path(path),
        metric=scoring.name,
        estimate=long_run.estimate,
        verify=long_run.verify,
    )
    experiment, labels = patching.experiment(
        pairs, heads, scoring, cast(Site, site), by_position, path
    )
    with long_run.runner(run, scoring, examples) as runner:
        if long_run.is_dry:
            return cast(Effects, runner.forecast(experiment, run))
        return long_run.deliver(runner.effects(experiment, labels, run))

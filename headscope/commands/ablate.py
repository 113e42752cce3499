"""How much does the model lose without a node, or without a set of them?"""

from typing import Unpack

import numpy as np
import torch

from headscope.commands.detect.role_cache import main_roles
from headscope.commands.effects import Sweeper
from headscope.commands.request import ModelLike, Request
from headscope.commands.sweeping import Job, SweepOptions
from headscope.commands.variants import CONTROLS, Selection, chosen_nodes, position_tokens
from headscope.data.sources import Data
from headscope.data.text import SAMPLE
from headscope.engine.experiment import Experiment
from headscope.engine.metrics import MetricLike, choose_metric
from headscope.engine.replacements import METHODS, Resample, replacement_for
from headscope.errors import HeadscopeError, require_choice, warn
from headscope.model.nodes import HeadsLike
from headscope.results.effects import Effects
from headscope.results.forecast import Forecast


@torch.inference_mode(False)  # estimates take gradients
def ablate(
    model: ModelLike,
    data: Data | None = None,
    *,
    nodes: HeadsLike | None = None,
    method: str = "mean",
    metric: MetricLike | None = None,
    position: int | str | None = None,
    by_position: bool = False,
    together: bool = False,
    controls: int = CONTROLS,
    reference: Data | None = None,
    estimate: bool = False,
    verify: int = 0,
    **options: Unpack[SweepOptions],
) -> Effects | Forecast:
    """Replace what heads or other nodes give, and measure how the metric changes.

    Args:
        model: a `Model`, or anything that `load` takes.
        data: prompts, token ids, a DataFrame, a task or a `Path`; by default a bundled sample.
        nodes: what to edit, such as `"mlp,9.9@END"`; by default, heads.
        method: what replaces an output: `mean`, `zero` or `resample`.
        metric: `loss`, `kl`, `logit-diff`, `prob-diff`, `accuracy`, or a function of one
            example's `(logits, tokens)` that returns a number.
        position: edit at this position alone: a name, or a number.
        by_position: one row per node and position, named where the data names positions.
        together: remove the chosen nodes at once, beside `controls` random sets of that size.
        reference: the data that means and resamples come from; by default the examples.
            A lone string is a file name.
        estimate: score all nodes from a few backward passes, not one pass each.
        verify: estimate, then rerun this many of the top rows exactly.
        options: `layer`, `heads`, `tokens`, `seed`, `resume`, `ray`, `dry_run` and the rest.
    """
    require_choice("method", method, METHODS)
    selection = Selection(nodes, position, by_position, together, controls)
    if together and (estimate or verify):
        raise HeadscopeError("estimates are for single heads; drop --estimate or --together")
    request = Request("ablate", model, data, options, SweepOptions)
    job = Job(request)
    sweeper = Sweeper(request.progress, request.seed, estimate, verify, job.is_plain)
    chosen = chosen_nodes(request, nodes)
    pool = examples = request.examples(SAMPLE)
    if reference is not None and method == "zero":
        warn("--reference has no effect here; it goes with --method mean or resample")
    elif reference is not None:
        pool = request.reference(reference)
    scoring = choose_metric(metric, examples.items)
    edits, labels = selection.variants(request, chosen, examples.items, scoring)
    replacement = replacement_for(method, examples, pool, request.seed)
    experiment = Experiment(examples.items, scoring, edits, replacement, with_kl=True)
    sweeper.check(experiment)
    settings = {"method": method, "metric": scoring.name, "controls": selection.controls}
    run = request.record(examples, **settings, **selection.record(chosen), **sweeper.record())
    run["reference"] = None if pool is examples else pool.record()
    if by_position:
        run["position_tokens"] = position_tokens(request.model, examples.items)
    with job.loop(run, scoring, examples) as loop:
        if job.is_dry:
            return sweeper.forecast(loop, experiment, run)
        if not together and loop.runner is None:  # a cluster's driver may be too small for this
            run["roles"] = main_roles(request.model, chosen, request.progress)
        result = sweeper.effects(loop, experiment, labels, run)
        if isinstance(replacement, Resample):
            result.per_example["donor"] = np.array(replacement.donors)[
                result.per_example["example"]
            ]
        return job.deliver(result)

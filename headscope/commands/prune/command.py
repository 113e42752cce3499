"""The verb that removes heads for good."""

import math
import numbers
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

import torch

from headscope.commands.prune import curve, split
from headscope.commands.prune.choice import Group
from headscope.commands.prune.gains import gains
from headscope.commands.prune.repair import check_refit_fits
from headscope.commands.prune.small_sets import SmallSets, asks_for_small_set
from headscope.commands.prune.steps import METHODS, Pruner, Settings
from headscope.commands.request import ModelLike, Options, Request
from headscope.commands.sweeping import Job
from headscope.data.examples import Examples
from headscope.data.sources import Data
from headscope.data.text import SAMPLE, window_count, window_length
from headscope.data.writing import PathLike
from headscope.engine.metrics import METRICS, MetricLike, choose_metric
from headscope.engine.progress import OnProgress, progress_bar, staged
from headscope.errors import HeadscopeError, is_whole, require_choice, require_count, warn
from headscope.front.model import Model
from headscope.model.nodes import Head
from headscope.results.base import safeguarding
from headscope.results.pruning import Pruning
from headscope.weights import export
from headscope.weights.card import REPAIRS
from headscope.weights.families import FAMILIES


@torch.inference_mode(False)
def prune(
    model: ModelLike,
    data: Data | None = None,
    *,
    remove: int | str | None = None,
    max_effect: float | None = None,
    method: str = "unique",
    repair: str | None = None,
    mean_by: str | None = None,
    reference: Data | None = None,
    metric: MetricLike | None = None,
    eval_text: Data | None = None,
    eval_tokens: int | str | None = None,
    step: int | None = None,
    controls: int = 1,
    groups: bool = False,
    save: PathLike | None = None,
    dense: bool = False,
    force: bool = False,
    resume: PathLike | None = None,
    **options: Unpack[Options],
) -> Pruning:
    """Remove heads in steps, and measure the damage on held-out data.

    Args:
        data: text, by default the bundled sample; or a task or a table of prompts, to find a
            small set of heads that keeps that behaviour.
        remove: a number of heads, or a share of the chosen ones such as `"50%"`.
        max_effect: stop before the held-out effect passes this. With neither limit, a task
            keeps 90% of its behaviour.
        method: `unique`, `michel`, `gates`, `ablation` or `random`.
        repair: `none`, `mean` (the default for a task) or `refit` (the default for text).
        mean_by: `position` replaces heads as `ablate(keep=…)` does, by means over `reference`. It
            finds far smaller sets for a task, but `.model` is then a view, and cannot be saved.
        metric: as for `ablate`, but not `kl`. `max_effect` bounds a rise in the loss, and a change
            of any other metric in either direction.
        eval_text: the held-out data; a lone string is a file name. By default, a part of `data`.
        eval_tokens: how much held-out text to use; by default 4,096 tokens.
        step: heads per step; by default a twelfth of the model's.
        controls: how many random orders to measure beside the chosen one.
        groups: remove whole key/value groups.
        save, dense, force: write the model to this folder, as `Model.save` does.
        resume: a folder that keeps finished steps.
        options: `layer` and `heads` name the heads that may go.
    """
    require_choice("method", method, METHODS)
    _check_options(remove, max_effect, repair, metric, save, dense or force)
    by_position = asks_for_small_set(mean_by, reference, repair, save is not None)
    step = None if step is None else require_count("--step", step)
    controls = require_count("--controls", controls, least=0)
    request = Request("prune", model, data, options)
    request.options |= {} if resume is None else {"resume": resume}
    job = Job(request)
    if save is not None:
        folder = export.check_replaceable(save, force)
        if resume is not None and Path(resume).expanduser().resolve().is_relative_to(folder):
            raise HeadscopeError(
                f"--resume {resume} lies in --save {save}; name a folder outside it"
            )

    loaded = request.model
    if loaded.is_view:
        raise HeadscopeError("a view cannot be pruned; prune the model that it came from")
    if save is not None:
        export.check_destination(save, force, loaded.network, loaded.config)
    candidates = _candidates(loaded, request.heads, groups)
    most = _how_many(remove, candidates)
    parts, is_task = _data(request, eval_text, eval_tokens)
    small_sets = None
    if by_position:
        small_sets, parts = SmallSets.of(request, parts, is_task, reference)
    if remove is None and max_effect is None and not is_task:
        raise HeadscopeError("say when to stop, as in --remove 50% or --max-effect 0.05")
    repair = repair or ("mean" if is_task else "refit")
    output_bias = not dense or FAMILIES[loaded.config.model_type].allows_output_bias
    if not output_bias and (repair == "mean" or export.has_output_bias(loaded.network)):
        raise export.no_bias_in_dense(loaded.config)
    scoring = choose_metric(metric, parts.calibration.items)
    choose_metric(metric or scoring.name, parts.held_out.items)
    if scoring.reads_logits and remove is None and max_effect is None:
        raise HeadscopeError(
            f"nothing says how far {scoring.name} may move; give --remove or --max-effect"
        )
    if not scoring.is_smooth and (
        method in ("michel", "gates") or (is_task and method == "unique")
    ):
        raise HeadscopeError(
            f"--method {method} needs a gradient, and {scoring.name} has none; use --method "
            "ablation"
        )
    asked = 0 if str(request.tokens).lower() == "all" else int(request.tokens)
    split.check_sizes(parts, asked, is_task, repair == "refit", loaded.d_model)

    if repair == "refit":
        check_refit_fits(loaded.network, sum(map(len, parts.calibration.prompts)))

    limit = max_effect if remove is None or max_effect is not None else math.inf
    settings = Settings(
        method,
        repair,
        scoring,
        is_task,
        candidates,
        most,
        limit,
        step,
        controls,
        request.seed,
        output_bias and not by_position,
        small_sets,
    )
    run = request.record(
        parts.calibration,
        remove=None if remove is None else most,
        max_effect=None if max_effect is None else float(max_effect),
        method=method,
        repair=repair,
        metric=scoring.name,
        step=step,
        controls=controls,
        groups=bool(groups),
        dense=bool(dense),
    )
    run |= {"held_out": parts.held_out.record(), "heads": [*map(str, loaded.heads)]}
    if small_sets:
        run["options"]["mean_by"], run["reference"] = mean_by, small_sets.reference.record()
    with job.loop(run, scoring, parts.held_out) as loop:
        pruner = Pruner(loaded, parts, settings, loop)
        if not pruner.has_behaviour:
            problem = (
                f"the whole model's {scoring.name}, {pruner.baseline:.3g}, is not clearly above 0"
            )
            if limit is None:
                raise HeadscopeError(
                    f"{problem}, so there is no behaviour to keep; give more examples, or --remove"
                )
            warn(f"{problem}, so no share of it is given")
        with progress_bar("Pruning", request.progress) as on_progress:
            result = _pruned(pruner, job, run, on_progress)
        try:
            if save is not None:
                with safeguarding(result):
                    folder = result.model.save(save, dense=dense, force=force)
                size = (folder / "model.safetensors").stat().st_size
                sizes = result.tables["gains"]
                sizes.loc[sizes["quantity"] == "file_bytes", "after"] = size
                result.run["saved"] = {"folder": str(save), "bytes": size}
        finally:  # a failed save must not cost the curve as well
            job.deliver(result)
    return result


def _pruned(pruner: Pruner, job: Job, run: dict[str, Any], on_progress: OnProgress) -> Pruning:
    settings, loaded = pruner.settings, pruner.model
    # Rough shares of the time: the steps, then the controls, then the full repair.
    steps_end, controls_end = (0.58, 0.7) if settings.repair == "refit" else (0.85, 0.97)
    for count in pruner.steps():
        on_progress(steps_end * count / settings.most)
        if not job.is_plain:
            so_far = {**run, "partial": f"{count} heads are gone so far"}
            job.keep(Pruning(so_far, pruner.baseline, *curve.tables(pruner)))
    sets, controls = pruner.control_sets(), []
    for order, heads in sets:
        controls.append((order, pruner.measured(heads)))
        staged(on_progress, steps_end, controls_end)(len(controls) / len(sets))
    network = pruner.finish(staged(on_progress, controls_end, 1))
    rows, tables = curve.tables(pruner, controls)
    if math.isfinite(pruner.limit):
        run["options"]["max_effect"] = pruner.limit
    result = Pruning(run, pruner.baseline, rows, tables)
    if pruner.limit == math.inf and len(result.removed) < settings.most:
        warn(f"whole groups make {len(result.removed)} heads, not the {settings.most} of --remove")
    elif not result.removed:
        warn(f"no head can go within an effect of {pruner.limit:.3g}; raise --max-effect")
    if settings.small_sets:
        result.model = settings.small_sets.view(result.removed)
        return result
    storage, length = pruner.repairer.storage, window_length(None, loaded.tokenizer)
    result.tables["gains"] = gains(loaded.network, network, loaded.config, storage, length)
    step = {
        "model": loaded.name,
        "revision": loaded.revision,
        "removed": len(result.removed),
        "method": settings.method,
        "repair": settings.repair,
        "data": run["data"]["summary"],
        "summary": result.summary(),
    }
    config = export.pruned_config(loaded.config, network, step)
    names: dict[str, Any] = {"name": f"{loaded.name} (pruned)", "revision": None}
    names |= {"fingerprint": None, "provenance": loaded.provenance.with_other_weights()}
    result.model = replace(loaded, network=network, config=config, **names)
    return result


def _check_options(
    remove: object, max_effect: object, repair: object, metric: object, save: object, saves: bool
) -> None:
    if remove is not None and not (
        is_whole(remove) or re.fullmatch(r"\d+|\d*\.?\d+ ?%", str(remove))
    ):
        raise HeadscopeError(f"--remove is {remove!r}; give a number of heads, or a share like 50%")
    if max_effect is not None and not (
        isinstance(max_effect, numbers.Real) and 0 <= float(max_effect) < math.inf
    ):
        raise HeadscopeError(f"--max-effect is {max_effect!r}; give a number, 0 or more")
    if repair is not None:
        require_choice("repair", repair, REPAIRS)
    if metric is not None and not callable(metric):
        require_choice("metric", metric, [name for name, m in METRICS.items() if not m.is_kl])
    if saves and save is None:
        warn("--dense and --force are for saving; they go with --save")


def _candidates(model: Model, heads: Sequence[Head], groups: bool) -> list[Group]:
    if not groups:
        return [(head,) for head in heads]
    if not model.is_grouped:
        warn("--groups has no effect here; each of this model's heads has its own keys and values")
    members: dict[tuple[int, int], list[Head]] = {}
    for head in model.heads:
        members.setdefault((head.layer, model.head(head).group), []).append(head)
    candidates = [tuple(group) for group in members.values() if set(group) & set(heads)]
    if split_group := next((group for group in candidates if not set(group) <= set(heads)), None):
        raise HeadscopeError(f"--heads splits the group {', '.join(split_group)}; name all of it")
    return candidates


def _how_many(remove: int | str | None, candidates: Sequence[Group]) -> int:
    total, least = sum(map(len, candidates)), min(map(len, candidates))
    if remove is None:
        return total
    is_share = str(remove).endswith("%")
    count = int(total * float(str(remove)[:-1]) / 100 + 0.5) if is_share else int(remove)
    if not least <= count <= total:
        raise HeadscopeError(
            f"--remove {remove} is {count} heads, and from {least} to {total} can go; give a "
            "number in that range"
        )
    return count


def _data(
    request: Request, eval_text: Data | None, eval_tokens: int | str | None
) -> tuple[split.Split, bool]:
    """The calibration and the held-out examples, and whether they are a task."""
    request.tokens = request.options.get("tokens", split.CALIBRATION_TOKENS)
    if eval_tokens is not None and any(map(request.options.get, ("task", "prompt"))):
        warn("--eval-tokens has no effect here; it goes with --text")
    eval_tokens = split.HELD_OUT_TOKENS if eval_tokens is None else eval_tokens
    context = window_length(request.options.get("context"), request.model.tokenizer)
    wanted = window_count(request.tokens, context)
    to_hold = window_count(eval_tokens, context, "--eval-tokens")
    if eval_text is not None:
        examples = request.examples(SAMPLE)
        held_out = request.reference(eval_text, eval_tokens)
        if split.same_file(examples, held_out):
            raise HeadscopeError(
                "--eval-text is also the calibration data; drop it to split the file"
            )
        if _is_task(examples) and held_out.details["kind"] == "text":
            raise HeadscopeError(
                "--eval-text is running text, which cannot show whether a task's behaviour is "
                "kept; give a file of prompts, or drop it"
            )
        return split.apart(examples, held_out), _is_task(examples)
    both = "all" if wanted is None or to_hold is None else (wanted + to_hold) * context
    examples = request.examples(SAMPLE, both)
    if request.task is not None:
        other = replace(request.task, seed=request.task.seed + 1)
        return split.apart(examples, request.read(other)), True
    return split.divided(examples, wanted, to_hold), _is_task(examples)


def _is_task(examples: Examples) -> bool:
    """A generated task or a table of prompts; plain strings count as text."""
    return examples.details["kind"] != "text" and "source" in examples.details

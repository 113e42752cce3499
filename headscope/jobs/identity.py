"""What makes two runs the same, so that one may go on from the other's folder."""

import dis
import functools
import hashlib
import inspect
from typing import Any

import numpy as np
import torch

from headscope.data.examples import Examples
from headscope.engine.loop import digest
from headscope.engine.metrics import Metric, UsersMetric
from headscope.front.model import Model
from headscope.model.devices import send
from headscope.weights.card import describe_edits
from headscope.weights.export import stored_tensors

_FREE_TO_CHANGE = ("batch_size", "precision")


def _weights_hash(model: Model) -> str:
    running = hashlib.sha256()
    for tensor in stored_tensors(model.network, model.config).values():
        running.update(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return running.hexdigest()[:16]


def _recipe(function: Any, seen: set[Any]) -> list[Any]:
    """A function's code, with the numbers, strings and functions that it refers to."""
    if isinstance(function, functools.partial):
        return [
            _recipe(x, seen) for x in (function.func, *function.args, *function.keywords.values())
        ]
    if type(function) in (int, float, str):
        return [function]
    if not inspect.isfunction(function) or function in seen:
        return []
    seen.add(function)
    code, outside = function.__code__, inspect.getclosurevars(function)
    own = {i.argval for i in dis.get_instructions(code) if i.opname.startswith("STORE")}
    named = {**outside.globals, **outside.nonlocals, **(function.__kwdefaults__ or {})}
    values = [*code.co_consts, *(function.__defaults__ or ())]
    values += [value for name, value in sorted(named.items()) if name not in own]
    return [code.co_code.hex(), code.co_names, *(_recipe(value, seen) for value in values)]


def _metric_signature(metric: Metric, examples: Examples, model: Model) -> str | None:
    """A name may stay while a function changes, so take its code and its value on fixed input."""
    if not isinstance(metric, UsersMetric):
        return None
    tokens, rng = examples.items[0].tokens, np.random.default_rng(0)
    noise = rng.standard_normal((len(tokens), model.tokenizer.n_tokens), np.float32)
    boosts = np.linspace(5, 1, len(tokens) - 1)  # give the real next tokens all sorts of ranks
    noise[range(len(tokens) - 1), tokens[1:]] = boosts
    logits, ids = send(noise, model.device), send(np.array(tokens), model.device)
    value, code = float(metric.call(logits, ids)), digest(_recipe(metric.function, set()))
    return f"{value:.4g} on a probe, by code {code[:8]}"


def _edits(model: Model) -> str | None:
    """Removals alone are told apart by the line before, which is all that older folders have."""
    if all(edit["edit"] == "replace" for edit in model.edits):
        return None
    return f"{digest(model.edits)[:8]} ({describe_edits(model.edits)})"


def identity_of(
    model: Model, run: dict[str, Any], metric: Metric, examples: Examples
) -> dict[str, Any]:
    """What a resumed run must share with the first, under names fit for a message."""
    # The same weights under another config are another model.
    settings = [
        [block.attention.scoring, block.mlp.activation, block.attention_norm.eps, block.parallel]
        for block in model.network.blocks
    ]
    maths = [settings, model.network.logit_cap, getattr(model.config, "rope_parameters", None)]
    data = {"data": "the data", "reference": "--reference", "held_out": "the held-out data"}
    has_positions = any(map(run["options"].get, ("position", "by_position", "nodes", "keep")))
    return {
        "the command": run["command"],
        "the hash of the model's weights": _weights_hash(model),
        "the hash of the model's config": digest(maths)[:16],
        "the model's removed heads": run["model"]["without"],
        "the view's edits": _edits(model),
        "--dtype": run["model"]["dtype"],
        **{
            f"the hash of {label}": "{sha256:.12} ({tokens:,} tokens)".format(**run[key])
            for key, label in data.items()
            if run.get(key)
        },
        **{
            f"--{name.replace('_', '-')}": value
            for name, value in run["options"].items()
            if name not in _FREE_TO_CHANGE
        },
        "the hash of the at_ columns": has_positions and run["data"].get("positions_sha256"),
        "--seed": run["seed"],
        "the metric's value": _metric_signature(metric, examples, model),
    }

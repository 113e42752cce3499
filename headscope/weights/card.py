"""The model card of a pruned or edited model."""

import copy
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from headscope.data.tokenizer import printable

REPAIRS = {
    "none": "nothing took their place",
    "mean": "their means were added to the output biases",
    "refit": "the output weights of heads and MLPs were refitted, which changes OV circuits",
    "distill": "all of the blocks' weights changed, in a refit and then in distillation",
}
CHECK_COLUMNS = ("baseline", "effect", "low", "high", "kl")
_MEANINGS = {
    "long": "it is much worse on long inputs",
    "induction": "it is much worse at copying from its prompt, such as a name",
    "other": "it is much worse on other kinds of text",
    "chat": "its replies in chats have changed much more",
}
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FOLDERS = re.compile(r"\A.*[/\\]", re.DOTALL)


def _as_code(text: object) -> str:
    return "`` " + printable(str(text)).replace("`", "'") + " ``"


def _by_file_name(data: str) -> str:
    """A summary of data starts with its path, unless it quotes a prompt."""
    return data if data.startswith(("'", '"')) else _FOLDERS.sub("", data)


def _by_model_name(model: str) -> str:
    name = model.partition(" (")[0]
    if _HUB_NAME.fullmatch(name) and not Path(name).exists():
        return model
    return _FOLDERS.sub("", re.sub(r"[/\\]+(?= \(|$)", "", model))


def describe_edits(edits: Sequence[Mapping[str, Any]]) -> str:
    """A view's edits, as `Model.edits` records them."""
    forms = {
        "replace": "without {nodes}",
        "scale": "{nodes} scaled by {factor:g}",
        "steer": "{nodes} steered by {strength:g} × {by}",
    }
    return "; ".join(
        forms[edit["edit"]].format_map({**edit, "nodes": ", ".join(edit["nodes"])})
        for edit in edits
    )


def with_edits(config: Any, model: str, edits: Sequence[Mapping[str, Any]]) -> Any:
    """A config that also lists these edits, for others to read: it names no file of the user's."""
    config, model = copy.deepcopy(config), _by_model_name(model)
    lines = [describe_edits([{**edit, "by": "a vector"}]) for edit in edits]
    if lines:
        earlier = getattr(config, "headscope_edits", None) or {"model": model, "edits": []}
        config.headscope_edits = {**earlier, "edits": [*earlier["edits"], *lines]}
    return config


def card_of(config: Any) -> str:
    """Of a model that was pruned, edited or both."""
    pruning, edited = (getattr(config, name, None) for name in ("headscope", "headscope_edits"))
    if not edited:
        return model_card(config.headscope)
    opening = (
        "---\nlibrary_name: transformers\npipeline_tag: text-generation\n---\n\n"
        f"# {_as_code(edited['model'])}, edited\n\nThe original model's licence applies.\n"
    )
    lines = "".join(f"- {_as_code(line)}\n" for line in edited["edits"])
    section = f"\nThese edits were made with headscope, and are part of the weights:\n\n{lines}"
    return (model_card(pruning) if pruning else opening) + section


def without_folders(step: Mapping[str, Any]) -> dict[str, Any]:
    """A step of pruning for others to read: files by their names, and not by the user's paths."""
    model = _by_model_name(str(step["model"]))
    effect, on, held_out = str(step["summary"]).partition(" on ")
    summary = effect + on + _by_file_name(held_out)
    return {**step, "model": model, "data": _by_file_name(str(step["data"])), "summary": summary}


def far_worse(checks: Sequence[Mapping[str, Any]]) -> str:
    """In plain words, the rows of `checks` that are far worse than the first; else nothing."""

    def damage(row: Mapping[str, Any]) -> str:
        return f"loss {row['effect']:+z.2f}, KL {row['kl']:.2f}"

    losses = [
        _MEANINGS.get(row["check"], f"it is much worse on {row['data']}") + f" ({damage(row)})"
        for row in checks
        if row["far_worse"]
    ]
    if not losses:
        return ""
    shown = f"the held-out data shows ({damage(checks[0])})"
    return f"the pruned model has lost more than {shown}: {'; '.join(losses)}"


def check_cells(row: Mapping[str, Any]) -> list[str]:
    """The numbers of a row of `checks`. A single example has no interval."""
    signs = {"baseline": "", "kl": ""}
    return [
        "–" if row[name] is None else f"{row[name]:{signs.get(name, '+')}z.3f}"
        for name in CHECK_COLUMNS
    ]


def _checks(step: Mapping[str, Any]) -> list[str]:
    if not (rows := step.get("checks")):
        return []
    lines = [
        "\n  | data | loss before | change | low | high | KL |",
        "  |" + " --- |" * 6,
        *(
            "  | " + " | ".join([_as_code(row["data"].replace("|", "/")), *check_cells(row)]) + " |"
            for row in rows
        ),
        "\n  In nats per token, against the model before this pruning, with 95% intervals.\n",
    ]
    if alarm := far_worse(rows):
        lines.append(f"  **Warning:** {_as_code(alarm)}\n")
    if example := step["example"]:
        prompt, before, after = (_as_code(example[n]) for n in ("prompt", "whole", "pruned"))
        lines.append(f"  After {prompt}, the model wrote {before}. It now writes {after}.\n")
    return lines


def model_card(record: Mapping[str, Any]) -> str:
    """From the `headscope` entry of the model's config."""
    history = record["history"]
    is_trained = any(step["repair"] == "distill" for step in history)
    training = "and distilled from the original" if is_trained else "without retraining"
    lines = [
        "---\nlibrary_name: transformers\npipeline_tag: text-generation\ntags:\n- pruned\n---\n",
        f"# {_as_code(history[0]['model'])} with fewer attention heads\n",
        f"Pruned with headscope, {training}. The original model's licence applies.\n",
    ]
    for step in history:
        lines.append(
            f"- {step['removed']} heads were removed, chosen by {_as_code(step['method'])} on "
            f"{_as_code(step['data'])}; {REPAIRS[step['repair']]}. {_as_code(step['summary'])}"
        )
        lines += _checks(step)
    if record["dense"]:
        how, trust = "The removed heads are zeros here, so the model is no smaller.", ""
    else:
        how = "`modeling_pruned.py` gives each layer its own number of heads."
        trust = ", trust_remote_code=True"
    return "\n".join(
        [
            *lines,
            "\nInputs that were not measured, and rare behaviours, can suffer far more.\n",
            f"{how}\n\n```python\nfrom transformers import AutoModelForCausalLM\n",
            f'model = AutoModelForCausalLM.from_pretrained("this/folder"{trust})\n```\n',
            "| layer | heads kept, by their original numbers |\n| --- | --- |",
            *(
                f"| {layer} | {' '.join(map(str, heads)) or 'none'} |"
                for layer, heads in enumerate(record["heads"])
            ),
            "",
        ]
    )

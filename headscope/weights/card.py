"""The model card of a pruned model."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from headscope.data.tokenizer import printable

REPAIRS = {
    "none": "nothing took their place",
    "mean": "their means were added to the output biases",
    "refit": "the output weights of heads and MLPs were refitted, which changes OV circuits",
}
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FOLDERS = re.compile(r"\A.*[/\\]", re.DOTALL)


def _as_code(text: object) -> str:
    return "`` " + printable(str(text)).replace("`", "'") + " ``"


def _by_file_name(data: str) -> str:
    """A summary of data starts with its path, unless it quotes a prompt."""
    return data if data.startswith(("'", '"')) else _FOLDERS.sub("", data)


def without_folders(step: Mapping[str, Any]) -> dict[str, Any]:
    """A step of pruning for others to read: files by their names, and not by the user's paths."""
    model = str(step["model"])
    name = model.partition(" (")[0]
    if not _HUB_NAME.fullmatch(name) or Path(name).exists():
        model = _FOLDERS.sub("", re.sub(r"[/\\]+(?= \(|$)", "", model))
    effect, on, held_out = str(step["summary"]).partition(" on ")
    summary = effect + on + _by_file_name(held_out)
    return {**step, "model": model, "data": _by_file_name(str(step["data"])), "summary": summary}


def model_card(record: Mapping[str, Any]) -> str:
    """From the `headscope` entry of the model's config."""
    history = record["history"]
    lines = [
        "---\nlibrary_name: transformers\npipeline_tag: text-generation\ntags:\n- pruned\n---\n",
        f"# {_as_code(history[0]['model'])} with fewer attention heads\n",
        "Pruned with headscope, without retraining. The original model's licence applies.\n",
    ]
    for step in history:
        lines.append(
            f"- {step['removed']} heads were removed, chosen by {_as_code(step['method'])} on "
            f"{_as_code(step['data'])}; {REPAIRS[step['repair']]}. {_as_code(step['summary'])}"
        )
    if record["dense"]:
        how, trust = "The removed heads are zeros here, so the model is no smaller.", ""
    else:
        how = "`modeling_pruned.py` gives each layer its own number of heads."
        trust = ", trust_remote_code=True"
    return "\n".join(
        [
            *lines,
            "\nLonger inputs, other kinds of text and rare behaviours can suffer far more.\n",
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

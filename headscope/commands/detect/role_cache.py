"""The roles that printed tables show beside heads, found once per model."""

import contextlib
import hashlib
import json
import os
from pathlib import Path
from weakref import WeakKeyDictionary

from headscope import tasks
from headscope.commands.detect import roles, targets
from headscope.commands.detect import scores as detection
from headscope.data.examples import Examples
from headscope.data.writing import whole_file
from headscope.engine.batching import Budget
from headscope.engine.progress import progress_bar
from headscope.errors import HeadscopeError
from headscope.front.model import Model

_in_memory: WeakKeyDictionary[Model, dict[str, str]] = WeakKeyDictionary()


def main_roles(model: Model, progress: bool | None) -> dict[str, str]:
    """Each head's first role, as `detect` finds it by default. Empty if that cannot be run."""
    if model not in _in_memory:
        file = _cache_file(model)
        found = _stored(file)
        if found is None:
            try:
                found = _detect(model, progress)
            except HeadscopeError:
                return {}  # a label is not worth losing the result for
            _store(file, found)
        _in_memory[model] = found
    return _in_memory[model]


def usual_examples(model: Model) -> Examples:
    """The default induction task, shortened for a model that it does not fit."""
    room = min((model.max_length - 1) // 2, len(model.tokenizer.ordinary_ids()))
    return tasks.induction(length=min(50, room)).examples(model.tokenizer)


def _detect(model: Model, progress: bool | None) -> dict[str, str]:
    examples = usual_examples(model)
    with progress_bar("Naming roles", progress) as report:
        budget = Budget.of(model.network)
        scores = detection.measure(model, examples, model.heads, targets.BUILT_IN, budget, report)
    named = zip(model.heads, detection.score_table(scores)["roles"], strict=True)
    return {str(head): names[0] for head, names in named if names}


def _cache_file(model: Model) -> Path | None:
    """Named after the weights and the code that finds roles, so that neither can go stale."""
    if model.fingerprint is None or model.removed:
        return None
    digest = hashlib.sha256(f"{model.fingerprint} {model.dtype}".encode())
    for module in (detection, roles, targets, tasks):
        digest.update(Path(str(module.__file__)).read_bytes())
    home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "headscope"
    folder = Path(os.environ.get("HEADSCOPE_CACHE") or home).expanduser()
    return folder / f"roles-{digest.hexdigest()[:32]}.json"


def _stored(file: Path | None) -> dict[str, str] | None:
    with contextlib.suppress(OSError, ValueError, AttributeError):
        if file is not None:
            return {head: str(role) for head, role in json.loads(file.read_bytes()).items()}
    return None


def _store(file: Path | None, found: dict[str, str]) -> None:
    with contextlib.suppress(OSError, HeadscopeError):  # a read-only home only costs time
        if file is not None:
            file.parent.mkdir(parents=True, exist_ok=True)
            with whole_file(file) as stream:
                stream.write(json.dumps(found).encode())

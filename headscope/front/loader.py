"""`load`: from a hub name, a folder or a transformers model to a `Model`."""

import copy
import json
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import torch

from headscope.data.tokenizer import Tokenizer, start_token_of
from headscope.errors import HeadscopeError, first_line, warn
from headscope.front.model import Model
from headscope.model.device_trial import require_sound
from headscope.model.devices import (
    choose_device,
    choose_dtype,
    dtype_name,
    in_units,
    is_out_of_memory,
    room_for_weights,
)
from headscope.weights import families, hub
from headscope.weights.checkpoint import Checkpoint, file_readers, memory_readers
from headscope.weights.families.parts import shape_of

ModelSource: TypeAlias = str | os.PathLike[str] | torch.nn.Module


@torch.inference_mode(False)  # weights made in that mode could never take a backward pass
def load(
    model: ModelSource,
    *,
    revision: str | None = None,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    tokenizer: Any = None,
) -> Model:
    """Load a hub name, a folder, or a transformers model in memory.

    Args:
        model: a model in memory is copied, and left as it was.
        revision: a hub branch, tag or commit.
        device: by default CUDA, else MPS, else the CPU.
        dtype: of the weights: float32 (the default), bfloat16 or float16.
        tokenizer: a transformers tokenizer, or its hub name or folder, if the model has none.
    """
    target, precision = choose_device(device), choose_dtype(dtype)
    if target.type != "cpu":
        require_sound(target, precision)
    folder, commit, fingerprint = None, None, None
    config: Any

    def check_fit(config: Any) -> None:
        _check_fit(config, name, target, precision)

    if isinstance(model, str | os.PathLike):
        name = os.fspath(model)
        folder, commit = _locate(model, revision, lambda at: check_fit(_read_config(at)))
        config, readers = _read_config(folder), file_readers(folder)
        fingerprint = None if tokenizer else commit or _fingerprint(folder)
        if tokenizer is None and any((folder / file).exists() for file in hub.TOKENIZER_FILES):
            tokenizer = folder
    elif isinstance(model, torch.nn.Module) and hasattr(getattr(model, "config", 0), "model_type"):
        if revision is not None:
            raise HeadscopeError("--revision picks a hub commit, but this model is in memory")
        config = copy.deepcopy(model.config)
        name = f"{config.name_or_path or config.model_type} (in memory)"
        families.check_supported(config.to_dict(), name)
        readers = memory_readers(model.state_dict())
        if tokenizer is None and config.name_or_path:
            tokenizer = _tokenizer_if_any(config.name_or_path)
    else:
        raise HeadscopeError(
            f"cannot load a {type(model).__name__}; give a hub name, a folder or a transformers "
            "model"
        )
    check_fit(config)
    checkpoint = Checkpoint(name, readers, target, precision)
    try:
        network = families.convert(config, checkpoint)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise HeadscopeError(
            f"{name} does not fit in the memory of {target}; try --dtype bfloat16 or another "
            "--device"
        ) from None
    if checkpoint.unused:
        examples = ", ".join(sorted(checkpoint.unused)[:3])
        warn(f"{name} holds {len(checkpoint.unused)} tensors that are not used, such as {examples}")
    wrapped = _wrap_tokenizer(tokenizer, config)
    wrapped = replace(wrapped, end_tokens=_end_tokens(folder or model, config, wrapped.backend))
    return Model(
        network, wrapped, config, name, commit, folder, fingerprint, revision_name=revision
    )


def _check_fit(config: Any, name: str, device: torch.device, dtype: torch.dtype) -> None:
    needed, room = shape_of(config, name).weights * dtype.itemsize, room_for_weights(device)
    if needed > room:
        halves = dtype == torch.float32 and needed // 2 <= room
        remedy = f"--dtype bfloat16 ({in_units(needed // 2)})" if halves else "a smaller model"
        raise HeadscopeError(
            f"{name} needs about {in_units(needed)} in {dtype_name(dtype)}, and {device} has "
            f"{in_units(max(room, 0))} free; try {remedy} or another --device"
        )


def _fingerprint(folder: Path) -> str:
    files = sorted((file.name, file.stat()) for file in folder.iterdir() if file.is_file())
    return repr([folder.resolve(), *((n, stat.st_size, stat.st_ctime_ns) for n, stat in files)])


def _locate(
    model: str | os.PathLike[str], revision: str | None, accept: Callable[[Path], None]
) -> tuple[Path, str | None]:
    """The folder that holds the model's files, and its hub commit."""
    path = os.path.expanduser(model)  # noqa: PTH111 (Path would read "" as ".")
    if os.path.isdir(path):  # noqa: PTH112
        if revision is not None:
            raise HeadscopeError(f"--revision picks a hub commit, but {model} is a folder")
        return Path(path), None
    if os.path.isfile(path):  # noqa: PTH113
        raise HeadscopeError(f"{model} is a file; give the folder that holds config.json")
    if not isinstance(model, str) or model.startswith((".", "/", "~")):
        raise HeadscopeError(f"there is no folder {model}; check the path")
    folder = hub.download(model, revision, accept)
    return folder, folder.name


def _read_config(folder: Path) -> Any:
    from transformers import AutoConfig  # slow to import, and bad input should fail fast

    file = folder / "config.json"
    if not file.is_file():
        raise HeadscopeError(f"{folder} has no config.json; give a folder from save_pretrained")
    try:
        settings = dict(json.loads(file.read_bytes()))
    except (ValueError, TypeError, OSError) as error:
        raise HeadscopeError(f"{file} is damaged ({first_line(error)}); get it again") from error
    families.check_supported(settings, str(file))
    try:
        return AutoConfig.from_pretrained(folder, trust_remote_code=False, local_files_only=True)
    except Exception as error:  # config classes validate with errors of many types
        raise HeadscopeError(f"{file} is not valid ({first_line(error)}); correct it") from error


def _read_tokenizer(source: str | os.PathLike[str]) -> Any:
    from transformers import AutoTokenizer

    try:
        backend = AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises bare Exceptions
        raise HeadscopeError(
            f"cannot read the tokenizer of {source} ({first_line(error)}); get its files again"
        ) from error
    # Given no files, transformers builds an empty tokenizer rather than fail.
    if len(backend) <= len(set(backend.all_special_ids)):
        raise HeadscopeError(f"{source} has no tokenizer files; name a model that has them")
    return backend


def _tokenizer_if_any(source: str) -> Any:
    try:
        return _read_tokenizer(source)
    except HeadscopeError:
        return None  # token ids still work, and text gets an error that says what to pass


def _end_tokens(source: Any, config: Any, backend: Any) -> tuple[int, ...]:
    """Those of the generation config, as in transformers; else the model's or the tokenizer's."""
    settings = getattr(source, "generation_config", None)
    ends = getattr(settings, "eos_token_id", None)
    if isinstance(source, Path) and (file := source / "generation_config.json").is_file():
        try:
            ends = dict(json.loads(file.read_bytes())).get("eos_token_id")
        except (ValueError, TypeError, OSError) as error:
            warn(f"{file} is damaged ({first_line(error)}), so its end tokens are not used")
    for given in (ends, *(getattr(x, "eos_token_id", None) for x in (config, backend))):
        if given is not None:
            return tuple(given) if isinstance(given, list | tuple) else (given,)
    return ()


def _wrap_tokenizer(backend: Any, config: Any) -> Tokenizer:
    if isinstance(backend, str | os.PathLike):
        backend = _read_tokenizer(backend)
    start = config.bos_token_id if backend is None else start_token_of(backend)
    if start is not None and not 0 <= start < config.vocab_size:
        start = None
    return Tokenizer(backend, config.vocab_size, config.max_position_embeddings, start)

"""Finding a model's files on the Hugging Face hub, or in its cache when offline."""

from collections.abc import Callable
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors

from headscope.errors import HeadscopeError, first_line, warn
from headscope.weights.checkpoint import WEIGHT_FILES, shard_names

TOKENIZER_FILES = ("tokenizer.json", "vocab.json", "tokenizer.model")
SMALL_FILES = (
    *TOKENIZER_FILES,
    "merges.txt",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "generation_config.json",
)
_TIMEOUT = 10


def download(name: str, revision: str | None, accept: Callable[[Path], object]) -> Path:
    """The folder of one commit's files. `accept` may refuse its config before the weights come."""
    try:
        info = hub.model_info(name, revision=revision, timeout=_TIMEOUT)
    except errors.HFValidationError as error:
        raise HeadscopeError(
            f"{name!r} is neither a folder nor a hub name; check the path or the spelling"
        ) from error
    except Exception as error:  # the network errors' types depend on the hub client's version
        return _cached(name, revision, error)
    present = {file.rfilename for file in info.siblings or ()}
    weights = next((file for file in WEIGHT_FILES if file in present), None)
    if "config.json" not in present or weights is None:
        raise HeadscopeError(
            f"{name} has no config.json or no PyTorch weights; name a transformers checkpoint"
        )

    def get(file: str, commit: str | None = info.sha) -> Path:
        try:
            return Path(hub.hf_hub_download(name, file, revision=commit))
        except Exception as error:
            raise HeadscopeError(
                f"downloading {file} of {name} failed ({first_line(error)}); check the network "
                "and the free disk space, then run again"
            ) from error

    # Asking by the revision's name records it in the cache, which offline use relies on.
    folder = get("config.json", revision).parent
    accept(folder)
    for file in sorted(present.intersection(SMALL_FILES)):
        get(file, folder.name)
    main = get(weights, folder.name)
    for shard in shard_names(main) if main.suffix == ".json" else ():
        get(shard, folder.name)
    return folder


def _cached(name: str, revision: str | None, error: Exception) -> Path:
    status = getattr(getattr(error, "response", None), "status_code", None)
    refused = status in (401, 403, 404)
    config = hub.try_to_load_from_cache(name, "config.json", revision=revision)
    if isinstance(config, str) and any(Path(config).with_name(f).exists() for f in WEIGHT_FILES):
        if refused:
            warn(f"the hub no longer serves {name} (HTTP {status}); using the cached copy")
        return Path(config).parent
    wanted = f"{name!r}" + (f" at revision {revision!r}" if revision else "")
    if refused:
        raise HeadscopeError(
            f"unknown model {wanted}: it is not a folder, and the hub does not serve it (HTTP "
            f"{status}); check the spelling, or run `hf auth login` if it is private or gated"
        ) from error
    raise HeadscopeError(
        f"model {wanted} is not a folder and not in the cache, and the hub cannot be reached "
        f"({first_line(error)}); connect once to download it, or give a local folder"
    ) from error

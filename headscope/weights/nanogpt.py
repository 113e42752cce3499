"""nanoGPT's ckpt.pt: GPT-2 under the same names, with torch's layout and optional biases."""

import pickle
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import torch

from headscope.errors import HeadscopeError, first_line, is_whole
from headscope.weights.checkpoint import Readers

FILE = "ckpt.pt"
_SIZES = ("n_layer", "n_head", "n_embd", "block_size", "vocab_size")
_MATRICES = ("c_attn.weight", "c_proj.weight", "c_fc.weight")
_GPT2_VOCABULARIES = (50257, 50304)  # the second is padded, for speed


def config_of(settings: Mapping[str, Any], name: str) -> Any:
    """`settings` is the checkpoint's `model_args`."""
    for key, value in settings.items():
        if value and key not in (*_SIZES, "bias", "dropout"):
            raise HeadscopeError(
                f"{name} sets {key} = {repr(value)[:160]}, which nanoGPT does not have, so its "
                "maths is unknown; use a checkpoint without it"
            )
    if lacking := [key for key in _SIZES if not is_whole(settings.get(key))]:
        raise HeadscopeError(f"the model_args of {name} give no {lacking[0]}; save it again")
    from transformers import GPT2Config

    sizes = {key: settings[key] for key in _SIZES}
    end = 50256 if sizes["vocab_size"] in _GPT2_VOCABULARIES else None
    sizes |= {"n_positions": sizes.pop("block_size"), "bos_token_id": end, "eos_token_id": end}
    return GPT2Config(**sizes, activation_function="gelu", architectures=["GPT2LMHeadModel"])


def as_gpt2(readers: Readers, has_bias: bool) -> Readers:
    converted = dict(readers)
    for key, read in readers.items():
        if key.endswith(_MATRICES):
            converted[key] = partial(lambda read: read().T, read)
        if not has_bias and (key.endswith(_MATRICES) or ".ln_" in key):
            zeros = partial(lambda read: torch.zeros(len(read()), device="cpu"), read)
            converted.setdefault(key.replace(".weight", ".bias"), zeros)
    return converted


class _DataOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it calls for {module}.{name}, and no code is run from it")


def tokenizer_of(file: Path, training: Any, size: int) -> Any:
    """Characters, if their meta.pkl is beside the checkpoint or where nanoGPT keeps it.

    Otherwise the name of GPT-2's tokenizer, if the vocabulary is as large as that.
    """
    dataset = Path(str(training.get("dataset")) if isinstance(training, dict) else "").name
    folders = file.parent, file.absolute().parent.parent / "data" / dataset
    meta = next((x / "meta.pkl" for x in folders if (x / "meta.pkl").is_file()), None)
    if meta is None or size in _GPT2_VOCABULARIES:
        return "gpt2" if size in _GPT2_VOCABULARIES else None
    from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    try:
        with meta.open("rb") as stream:
            ids = dict(_DataOnly(stream).load()["stoi"])
        if sorted(ids.values()) != [*range(size)] or {*map(len, ids)} != {1}:
            raise ValueError(f"it does not list the model's {size} characters")
    except Exception as error:  # a damaged pickle raises errors of many types
        raise HeadscopeError(
            f"cannot read {meta} ({first_line(error)}); put the one that the model was trained "
            "with beside the checkpoint, or name another tokenizer with --tokenizer"
        ) from error
    characters = Tokenizer(models.WordLevel(ids))
    characters.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated")
    characters.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=characters)

"""Reading a tokenizer by its hub name, its folder or its file."""

import importlib.util
import os
from pathlib import Path
from typing import Any

from headscope.errors import HeadscopeError, first_line
from headscope.weights import hub


def has_tokenizer(folder: Path) -> bool:
    return any((folder / file).exists() for file in hub.TOKENIZER_FILES)


def _is_sentencepiece_alone(folder: Path) -> bool:
    return (folder / "tokenizer.model").exists() and not (folder / "tokenizer.json").exists()


def _require_same_pieces(backend: Any, file: Path) -> None:
    """With no config to go by, older transformers drop the space that SentencePiece puts first."""
    import sentencepiece

    text = "The cat sat"
    theirs = sentencepiece.SentencePieceProcessor(str(file)).encode(text, out_type=str)
    if (ours := backend.tokenize(text)) != theirs:
        raise HeadscopeError(
            f"transformers reads {file} wrongly: it gives {ours} where SentencePiece gives "
            f"{theirs}; upgrade transformers, or name a tokenizer.json with --tokenizer"
        )


def read_tokenizer(source: str | os.PathLike[str]) -> Any:
    folder = hub.local_path(source) or hub.download_tokenizer(str(source))
    folder = folder.parent if folder.is_file() and folder.name in hub.SMALL_FILES else folder
    if not has_tokenizer(folder):
        raise HeadscopeError(
            f"{source} has no tokenizer files; name a model or a folder with one of "
            f"{', '.join(hub.TOKENIZER_FILES)}"
        )
    from transformers import AutoTokenizer

    if _is_sentencepiece_alone(folder) and importlib.util.find_spec("sentencepiece") is None:
        raise HeadscopeError(
            f"the tokenizer of {source} is a SentencePiece file, tokenizer.model; to read it, run "
            "`pip install sentencepiece protobuf`, or name a tokenizer.json with --tokenizer"
        )
    try:
        backend = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # the tokenizers library raises bare Exceptions
        cause = first_line(error)
        if _is_sentencepiece_alone(folder) and "tiktoken" in cause:  # which transformers tries last
            cause = "tokenizer.model is no SentencePiece model, or protobuf is not installed"
        raise HeadscopeError(
            f"cannot read the tokenizer of {source} ({cause}); get its files again"
        ) from error
    # Given files of another kind than it expects, transformers builds an empty one.
    if len(backend) <= len(set(backend.all_special_ids)):
        raise HeadscopeError(
            f"cannot read the tokenizer of {source}: its files are not of the kind that the config "
            "implies; put its tokenizer_config.json beside them, or name another with --tokenizer"
        )
    if _is_sentencepiece_alone(folder) and not (folder / "tokenizer_config.json").exists():
        _require_same_pieces(backend, folder / "tokenizer.model")
    return backend


def tokenizer_if_any(source: str) -> Any:
    try:
        return read_tokenizer(source)
    except HeadscopeError:
        return None  # token ids still work, and text gets an error that says what to pass

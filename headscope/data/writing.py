"""Files and folders are written whole or not at all."""

import os
import secrets
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from fnmatch import fnmatch
from pathlib import Path
from typing import BinaryIO, TypeAlias

from headscope.errors import HeadscopeError

PathLike: TypeAlias = str | os.PathLike[str]


def _scratch_beside(path: Path) -> Path:
    return path.with_name(f".headscope-{secrets.token_hex(6)}.part")


def _unwritable(path: PathLike, error: OSError) -> HeadscopeError:
    return HeadscopeError(f"cannot write {path}: {error.strerror or error}; choose another path")


def check_writable(path: PathLike, suffixes: Collection[str]) -> Path:
    """Fail now, rather than after the long work, if `path` could not be written."""
    target = Path(path).expanduser()
    if target.suffix.lower() not in suffixes:
        raise HeadscopeError(
            f"cannot tell the format of {path}; end its name in one of {', '.join(suffixes)}"
        )
    try:
        if target.is_dir():
            raise HeadscopeError(f"cannot write {path}: it is a folder; name a file")
        if not target.parent.is_dir():
            raise HeadscopeError(
                f"cannot write {path}: there is no folder {target.parent}; create it first"
            )
        if target.exists() and not os.access(target, os.W_OK):
            raise HeadscopeError(f"cannot write {path}: it is read-only; choose another path")
        probe = _scratch_beside(target.resolve())
        probe.touch()
        probe.unlink()
    except OSError as error:
        raise _unwritable(path, error) from error
    return target


@contextmanager
def whole_file(path: Path) -> Iterator[BinaryIO]:
    """A stream that becomes `path` only if the block finishes."""
    target = path.resolve()  # write through a link rather than replace it
    scratch = _scratch_beside(target)
    try:
        with scratch.open("wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        if target.exists():
            scratch.chmod(target.stat().st_mode)
        scratch.replace(target)
    except OSError as error:
        raise _unwritable(path, error) from error
    finally:
        scratch.unlink(missing_ok=True)


def check_folder(path: PathLike, force: bool) -> Path:
    """Like `check_writable`, for a folder that is to be written whole."""
    target = Path(path).expanduser().resolve()
    try:
        if target.exists() and not target.is_dir():
            raise HeadscopeError(f"cannot write {path}: it is a file; name a folder")
        if Path.cwd().is_relative_to(target):
            raise HeadscopeError(f"cannot replace {path}: you are working in it; name a new folder")
        if target.is_dir() and any(target.iterdir()) and not force:
            raise HeadscopeError(f"{path} already exists; name a new folder, or pass --force")
        target.parent.mkdir(parents=True, exist_ok=True)
        probe = _scratch_beside(target)
        probe.mkdir()
        probe.rmdir()
    except OSError as error:
        raise _unwritable(path, error) from error
    return target


@contextmanager
def whole_folder(target: Path, replacing: Collection[str]) -> Iterator[Path]:
    """A folder that becomes `target` only if the block finishes.

    Files already in `target` are carried over, unless their names match a pattern of `replacing`.
    """
    scratch, old = _scratch_beside(target), _scratch_beside(target)

    def stale(folder: str, names: list[str]) -> list[str]:
        at_top = names if Path(folder) == target else []
        return [
            n for n in at_top if (scratch / n).exists() or any(fnmatch(n, p) for p in replacing)
        ]

    try:
        scratch.mkdir()
        yield scratch
        for file in filter(Path.is_file, scratch.iterdir()):
            with file.open("rb+") as stream:
                os.fsync(stream.fileno())
        if target.exists():
            shutil.copytree(target, scratch, symlinks=True, ignore=stale, dirs_exist_ok=True)
            target.rename(old)
        scratch.rename(target)
    except OSError as error:
        raise _unwritable(target, error) from error
    finally:
        if old.exists() and not target.exists():
            old.rename(target)
        for leftover in (scratch, old):
            shutil.rmtree(leftover, ignore_errors=True)

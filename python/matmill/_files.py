"""Writing results, as the command does."""

import os
import shutil
from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory


def check_output(path: Path, inputs: Iterable[str | Path]) -> None:
    folder = Path(os.path.realpath(path)).parent
    has_place = _is_stream(path) or (folder.is_dir() and os.access(folder, os.W_OK))
    if not has_place or path.is_dir() or (path.exists() and not os.access(path, os.W_OK)):
        raise ValueError(f"cannot write {path}; name a writable file in a folder that exists")
    for file in inputs:
        if path.is_file() and os.path.isfile(file) and path.samefile(file):
            raise ValueError(f"{path} is also an input ({file}); name another file for the results")


def write_output(path: Path, content: bytes) -> None:
    """A file is replaced whole or not at all, through any link, and keeps its mode."""
    if _is_stream(path):
        with path.open("ab") as stream:
            stream.write(content)
        return
    target = Path(os.path.realpath(path))
    with TemporaryDirectory(prefix=f"{target.name}.tmp-", dir=target.parent) as folder:
        pending = Path(folder, target.name)
        with pending.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, pending)
        pending.replace(target)


def _is_stream(path: Path) -> bool:
    """A pipe, a device, or the file to which this process prints."""
    return path.exists() and (not path.is_file() or any(os.path.samestat(path.stat(), os.fstat(fd)) for fd in (1, 2)))

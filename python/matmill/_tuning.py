"""Tuning files. The tuner is the `matmill` command, so a candidate that faults cannot harm this process."""

import ctypes
import multiprocessing.util
import os
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch

from _matmill_command import command_path
from matmill._native import abi

_recording: str = os.environ.get("MATMILL_RECORD", "")


def use_tuning(path: str | os.PathLike[str] | None) -> None:
    """Makes later calls follow a tuning file, in place of $MATMILL_TUNING. None returns to the default choices."""
    abi.check(abi.library.matmill_use_tuning(os.fsencode(path or "")))


class TuningHits(NamedTuple):
    calls: int
    hits: int


def tuning_hits() -> TuningHits:
    """The calls since the tuning file was last set, and how many found their entry. A graph's calls count once."""
    calls, hits = ctypes.c_int64(), ctypes.c_int64()
    abi.check(abi.library.matmill_tuning_hits(ctypes.byref(calls), ctypes.byref(hits)))
    return TuningHits(calls.value, hits.value)


def record_problems(path: str | os.PathLike[str] | None) -> None:
    """Counts later calls in a file for `matmill tune`, in place of $MATMILL_RECORD. None stops, and saves."""
    global _recording
    abi.check(abi.library.matmill_record_problems(os.fsencode(path or "")))
    _recording = os.path.abspath(path) if path else ""


def _save_when_the_worker_ends(_: object = None) -> None:
    """The workers that multiprocessing forks skip the C library's exit handlers."""
    multiprocessing.util.Finalize(None, record_problems, (None,), exitpriority=0)


multiprocessing.util.register_after_fork(record_problems, _save_when_the_worker_ends)
if multiprocessing.parent_process():
    _save_when_the_worker_ends()


@contextmanager
def tuning(
    path: str | os.PathLike[str], *, budget: float | None = None, device: torch.device | str | None = None
) -> Iterator[None]:
    """Tunes whatever runs inside the block, when the block ends. The file is in use inside it and from then on.

    Args:
        path: The tuning file, which is created if need be. What it already holds is not tuned again.
        budget: About how many seconds the tuning may take.
        device: Where to tune: by default the current GPU if the program has used one, or else the CPU.
    """
    if budget is not None and not budget > 0:
        raise ValueError(f"budget is {budget}; give a number of seconds above zero, or None")
    target = None if device is None else torch.device(device)
    file = Path(path).absolute()
    with file.open("a"):
        use_tuning(file)
    outer = _recording
    with tempfile.TemporaryDirectory() as folder:
        problems = Path(folder) / "problems.jsonl"
        record_problems(problems)
        try:
            yield
        finally:
            record_problems(outer)
        if problems.stat().st_size:
            _tune(problems, file, budget, target)
            use_tuning(file)


def _tune(problems: Path, file: Path, budget: float | None, device: torch.device | None) -> None:
    if device is None:
        device = torch.device("cuda" if torch.cuda.is_initialized() else "cpu")
    if device.type == "cuda":
        device = torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)
        torch.cuda.synchronize(device)
        torch.cuda.empty_cache()
    command = [str(command_path()), "tune", str(problems), "--output", str(file), "--device", str(device)]
    if budget is not None:
        command += ["--budget", f"{budget:f}"]
    # These problems are this rank's own, so no other would take a share of them.
    status = subprocess.run(command, env={**os.environ, "RANK": "0", "WORLD_SIZE": "1", "LOCAL_RANK": "0"}).returncode
    if status:
        raise RuntimeError(f"`matmill tune` ended with status {status}; its finished entries are in {file}")

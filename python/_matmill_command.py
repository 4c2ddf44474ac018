"""Starts the `matmill` command. It is kept outside the package, whose import would load PyTorch."""

import os
import signal
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import NoReturn


def library_path() -> Path:
    return Path(os.environ.get("MATMILL_LIBRARY") or Path(__file__).parent / "matmill" / "native" / "libmatmill.so")


def command_path() -> Path:
    return library_path().with_name("matmill")


def main() -> NoReturn:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the command would inherit that
    if find_spec("torch") and find_spec("transformers"):
        os.environ.setdefault("MATMILL_PYTHON", sys.executable)  # for --model
    os.execv(command_path(), ["matmill", *sys.argv[1:]])

"""Runs the `matmill` command on a GPU rented from Modal, and brings its files back."""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from _matmill_command import command_path
from matmill._files import check_output, write_output

_SUBCOMMANDS = ("bench", "check", "tune", "info")
_INPUT_FLAGS = ("--model", "--routing", "--tuning")
_OUTPUT_FLAGS = ("--json", "--csv", "--html", "-o", "--output")
_NVIDIA_WHEELS = ("nvidia-cublas>=13,<14", "nvidia-cuda-nvrtc>=13,<14")
_PYTHON = "{}.{}".format(*sys.version_info)
_GRACE_SECONDS = 120  # for a command that was interrupted to write its files


class Job(NamedTuple):
    """A command line whose files have names within a folder of its own."""

    arguments: list[str]
    inputs: dict[str, bytes]
    outputs: dict[str, Path]


def plan(command: list[str]) -> Job:
    words = [part for word in command for part in (word.split("=", 1) if word.startswith("--") else [word])]
    is_tuning = words[0] == "tune"
    if is_tuning and not {"-o", "--output"} & set(words):
        words += ["-o", os.environ.get("MATMILL_TUNING") or "matmill-tuning.jsonl"]
    job, sources = Job(words[:1], {}, {}), []
    for index, (flag, word) in enumerate(pairwise(words)):
        path = Path(word) / "config.json" if flag == "--model" and os.path.isdir(word) else Path(word)
        name = f"{index}/{path.name}"
        if flag in _OUTPUT_FLAGS:
            job.outputs[name] = path
            is_input = is_tuning and path.is_file()  # the tuner adds to its file
        elif flag in _INPUT_FLAGS:
            is_input = flag != "--routing" or path.is_file()
        else:
            is_input = is_tuning and bool(path.suffix) and os.path.isfile(word)
        if is_input:
            job.inputs[name] = path.read_bytes()
            sources += [path] * (name not in job.outputs)
        job.arguments.append(name if is_input or name in job.outputs else word)
    for path in job.outputs.values():
        check_output(path, sources)
    return job


def _runner() -> Callable[..., tuple[int, dict[str, bytes]]]:
    """A nested function travels by value, so the container needs no copy of this package."""

    def run(
        program: bytes, arguments: list[str], inputs: dict[str, bytes], outputs: list[str], seconds: int
    ) -> tuple[int, dict[str, bytes]]:
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            for name in (*inputs, *outputs):
                (folder / name).parent.mkdir(exist_ok=True)
            for name, content in {**inputs, "matmill": program}.items():
                (folder / name).write_bytes(content)
            (folder / "matmill").chmod(0o700)
            environment = {**os.environ, "VIRTUAL_ENV": sys.prefix}  # where the command looks for NVIDIA's wheels
            with subprocess.Popen([folder / "matmill", *arguments], cwd=folder, env=environment) as process:
                try:
                    process.wait(seconds)
                except subprocess.TimeoutExpired:
                    print(f"The --timeout of {seconds} s is over; stopping the command.", file=sys.stderr, flush=True)
                    process.send_signal(signal.SIGINT)
            files = {name: (folder / name).read_bytes() for name in outputs if (folder / name).is_file()}
            return process.returncode, files

    return run


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m matmill.modal",
        description=__doc__,
        epilog="Example: python -m matmill.modal --gpu B200 -- bench --suite decode --json b200.json",
        allow_abbrev=False,
    )
    parser.add_argument("--gpu", required=True, help="Modal's name for it, such as H100, H200 or B200")
    parser.add_argument("--timeout", type=int, default=1800, metavar="SECONDS", help="(default: %(default)s)")
    parser.add_argument("--image", default=f"python:{_PYTHON}-slim", metavar="TAG", help="(default: %(default)s)")
    parser.add_argument("--local", action="store_true", help="run on this machine, without calling the service")
    parser.add_argument("command", nargs="+", help=f"after --: {', '.join(_SUBCOMMANDS)}, and its arguments")
    return parser


def _python_to_add(image: str) -> str | None:
    """A function sent by value needs the same version on both sides. Modal cannot add one to Python's own images."""
    name, _, tag = image.rpartition("/")[2].partition(":")
    if name != "python":
        return _PYTHON
    if not f"{tag}.".replace("-", ".").startswith(f"{_PYTHON}."):
        raise ValueError(f"--image is {image}, but this is Python {_PYTHON}; use a tag that starts with {_PYTHON}")
    return None


def _call(modal: Any, options: argparse.Namespace, python: str | None, job: Job) -> tuple[int, dict[str, bytes]]:
    base = modal.Image.from_registry(options.image, add_python=python)
    app = modal.App("matmill", image=base.pip_install(*_NVIDIA_WHEELS))
    limit = options.timeout + _GRACE_SECONDS
    function = app.function(name="run", gpu=options.gpu, timeout=limit, serialized=True)(_runner())
    arguments = (command_path().read_bytes(), job.arguments, job.inputs, list(job.outputs), options.timeout)
    if options.local:
        return function.local(*arguments)
    with modal.enable_output(), app.run():
        return function.remote(*arguments)
    raise KeyboardInterrupt  # which app.run() swallows


def main(arguments: list[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    if options.command[0] not in _SUBCOMMANDS:
        parser.error(f"the command is {options.command[0]!r}; it must be one of {', '.join(_SUBCOMMANDS)}")
    if options.timeout < 1:
        parser.error(f"--timeout is {options.timeout}; give a number of seconds above zero")
    try:
        job, python = plan(options.command), _python_to_add(options.image)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    try:
        import modal
    except ImportError:
        parser.exit(3, "This needs Modal's client; run `pip install modal`, then `modal setup`\n")
    try:
        status, files = _call(modal, options, python, job)
    except KeyboardInterrupt:
        parser.exit(130, "Interrupted; the results are lost. Use --timeout to stop early and keep them\n")
    except modal.exception.Error as error:
        parser.exit(3, f"Modal: {error}\n")
    for name, content in files.items():
        write_output(job.outputs[name], content)
        print(f"Brought back {job.outputs[name]}", file=sys.stderr)
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(main())

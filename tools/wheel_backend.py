"""scikit-build-core, with two additions.

It asks for NVIDIA's wheels if the machine has no CUDA toolkit, and tags the wheel with the glibc that it needs.
"""

import os
import platform
import re
import subprocess
import sys
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from scikit_build_core import build
from scikit_build_core.build import build_sdist, get_requires_for_build_sdist, prepare_metadata_for_build_wheel

__all__ = [
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_wheel",
]


def _is_toolkit(root: str) -> bool:
    """By the rule of cmake/cuda_headers.cmake."""
    headers = [Path(root, "include", name) for name in ("cuda.h", "nvrtc.h", "cublasLt.h")]
    version = all(map(Path.exists, headers)) and re.search(rb"#define CUDA_VERSION (\d+)", headers[0].read_bytes())
    return int(version[1]) >= 12090 if version else False


def get_requires_for_build_wheel(config_settings: dict[str, Any] | None = None) -> list[str]:
    requirements: list[str] = build.get_requires_for_build_wheel(config_settings)
    if any(_is_toolkit(root) for root in (os.getenv("CUDA_HOME"), os.getenv("CUDA_PATH"), "/usr/local/cuda") if root):
        return requirements
    lines = Path("cmake/cuda-wheels.txt").read_text().splitlines()
    return requirements + [line for line in lines if line and not line.startswith("#")]


def build_wheel(
    wheel_directory: str, config_settings: dict[str, Any] | None = None, metadata_directory: str | None = None
) -> str:
    wheel = Path(wheel_directory, build.build_wheel(wheel_directory, config_settings, metadata_directory))
    with ZipFile(wheel) as archive:  # the C++ runtime is linked in, so glibc is all that these need
        programs = b"".join(archive.read(f"matmill/native/{name}") for name in ("libmatmill.so", "matmill"))
    minors = [int(minor) for minor in re.findall(rb"\0GLIBC_2\.(\d+)", programs)]
    if not minors:
        return wheel.name
    tag = f"manylinux_2_{max(minors)}_{platform.machine()}"
    retag = [sys.executable, "-m", "wheel", "tags", "--remove", "--platform-tag", tag, str(wheel)]
    return subprocess.check_output(retag, text=True).strip()

"""Run in an environment that holds the wheel named by the argument, and nothing else."""

import re
import subprocess
import sys
from importlib.metadata import distribution, version
from importlib.util import find_spec
from pathlib import Path

import matmill

assert find_spec("torch") is None
assert Path(sys.argv[1]).stat().st_size < 25e6
assert matmill.__version__ == version("matmill")

for group in ("vllm.general_plugins", "sglang.srt.plugins"):
    (plugin,) = distribution("matmill").entry_points.select(group=group)
    assert Path(plugin.load().__code__.co_filename).is_relative_to(sys.prefix)

package = Path(matmill.__file__).parent
assert package.is_relative_to(sys.prefix)
assert (package / "py.typed").exists()
needs = subprocess.check_output(
    ["objdump", "-T", package / "native/matmill", package / "native/libmatmill.so"], text=True
)
assert f"-manylinux_2_{max(map(int, re.findall(r'GLIBC_2[.]([0-9]+)', needs)))}_" in sys.argv[1]
kernels = [path.read_bytes() for path in package.glob("native/matmill-kernels/*.kernel")]
assert any(b"matmill_Stream" in kernel and b"sm_90a" in kernel for kernel in kernels)
for card in (b"sm_80", b"sm_89", b"sm_100", b"sm_120"):
    assert any(b"matmill_Strips" in kernel and card in kernel for kernel in kernels)

try:
    message = str(matmill.linear)
except AttributeError as error:
    message = str(error)
assert "pip install torch" in message

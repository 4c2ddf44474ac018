"""What may depend on what: the manual's order of folders, and no circle among subfolders or Python's modules."""

import ast
import os
import re
import subprocess
from collections import defaultdict
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SOURCE = ROOT / "src"
PACKAGE = ROOT / "python/matmill"

pytestmark = pytest.mark.skipif(not SOURCE.exists(), reason="the tests were copied without the source")


def check_order(uses):
    """`uses` has pairs of files, relative to src/."""
    layers = re.findall(r"^\| `src/([\w/]+)/` \|", (ROOT / "docs/internals/architecture.md").read_text(), re.MULTILINE)
    assert {layer.split("/")[0] for layer in layers} == {folder.name for folder in SOURCE.iterdir()}
    assert len(uses) > 100

    def depth(file):
        return max(index for index, layer in enumerate(layers) if file.is_relative_to(layer))

    assert [f"{user} uses {used}" for user, used in uses if depth(used) > depth(user)] == []
    folders = TopologicalSorter()
    for user, used in uses:
        if used.parent != user.parent:
            folders.add(user.parent, used.parent)
    folders.prepare()


def test_includes_lead_only_down():
    check_order(
        {
            (source.relative_to(SOURCE), Path(header))
            for source in SOURCE.rglob("*.[ch]*")
            for header in re.findall(r'#include "(.+)"', source.read_text())
            if (SOURCE / header).exists()
        }
    )


def test_calls_lead_only_down():
    """The public headers declare functions of every layer, so includes do not tell all."""
    objects = Path(os.environ.get("MATMILL_BUILD_DIR", ROOT / "build")).glob("CMakeFiles/*.dir/src")
    sources = {path: path.relative_to(top).with_suffix("") for top in objects for path in top.rglob("*.o")}
    if not sources:
        pytest.skip("the library has not been built here")
    homes, callers = {}, defaultdict(list)
    for path, source in sources.items():
        if not (SOURCE / source).exists():
            continue
        for line in subprocess.check_output(["nm", "--portability", path], text=True).splitlines():
            symbol, kind = line.split()[:2]
            if kind == "T":
                homes[symbol] = source
            elif kind == "U":
                callers[symbol].append(source)
    check_order({(caller, home) for symbol, home in homes.items() for caller in callers[symbol]})


def imported_parts(module):
    """The package's own modules and folders that `module` imports, outside its functions."""
    for statement in ast.parse(module.read_text()).body:
        if isinstance(statement, ast.Import | ast.ImportFrom):
            start = f"{statement.module}." if isinstance(statement, ast.ImportFrom) else ""
            for alias in statement.names:
                yield from re.findall(r"^matmill\.(\w+)", start + alias.name)


def test_pythons_imports_lead_only_down():
    imports = defaultdict(set)
    for module in PACKAGE.rglob("*.py"):
        part = module.relative_to(PACKAGE).parts[0].removesuffix(".py")
        imports[part] |= set(imported_parts(module)) - {part}
    TopologicalSorter(imports).prepare()
    assert imports["_native"] <= {"_arguments"}
    assert "_native" in imports["_ops"]
    assert not {"bench", "integrations", "modal"} & set().union(*imports.values())

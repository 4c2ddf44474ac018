import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.skipif(not (ROOT / "src").exists(), reason="the tests were copied without the source")
def test_each_folder_includes_only_those_above_it_in_the_manual():
    layers = re.findall(r"^\| `src/(\w+)/` \|", (ROOT / "docs/internals/architecture.md").read_text(), re.MULTILINE)
    assert sorted(layers) == sorted(folder.name for folder in (ROOT / "src").iterdir())
    for depth, layer in enumerate(layers):
        for source in (ROOT / "src" / layer).rglob("*.[ch]*"):
            included = set(re.findall(r'#include "(\w+)/', source.read_text()))
            assert not included & set(layers[depth + 1 :]), source

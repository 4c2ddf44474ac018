"""Where the Python tools write their results."""

import os
import stat

import pytest

from matmill._files import check_output, write_output
from matmill.bench import __main__ as bench
from matmill.bench import decode, perplexity


def test_a_file_is_written_through_a_link_and_keeps_its_mode(tmp_path):
    file, link, dangling = tmp_path / "results.json", tmp_path / "link.json", tmp_path / "dangling.json"
    file.touch(0o600)
    link.symlink_to(file.name)
    dangling.symlink_to("new.json")
    for path in (link, dangling):
        check_output(path, [])
        write_output(path, b"new")
        assert (path.is_symlink(), path.read_bytes()) == (True, b"new")
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    assert len(list(tmp_path.iterdir())) == 4


def test_a_pipe_stays_a_pipe(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with open(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        write_output(tmp_path / "pipe", b"new")
        assert reader.read() == b"new"
    assert (tmp_path / "pipe").is_fifo()


@pytest.mark.parametrize(
    ("tool", "arguments"),
    [
        (perplexity, ["model", "text.txt", "--json", "link"]),
        (perplexity, ["model", "text.txt", "--json", "model/config.json"]),
        (decode, ["--model", "model", "--json", "model/config.json"]),
        (bench, ["--model=model", "--json", "model/config.json"]),
        (bench, ["--routing", "text.txt", "--json", "text.txt"]),
    ],
)
def test_an_input_is_never_replaced(tool, arguments, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model").mkdir()
    for name in ("text.txt", "model/config.json"):
        (tmp_path / name).touch()
    (tmp_path / "link").symlink_to("text.txt")
    with pytest.raises(SystemExit, match="2"):
        tool.main(arguments)
    assert "is also an input" in capsys.readouterr().err

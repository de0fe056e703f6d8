"""Where the command's output goes: files that cannot be written, and readers that leave."""

import contextlib
import json
import os
import resource
import stat
import subprocess
import sys

import pytest

from moesaic._cli import main
from moesaic.bench.results import Run

ONE_CASE = ["bench", "route", "--quick", "--device", "cpu", "--baseline", "none"]
each_output = pytest.mark.parametrize(("option", "name"), [("--json", "run.json"), ("--plot", "run.png")])


def bench(*arguments):
    return main([*ONE_CASE, *map(str, arguments)])


@contextlib.contextmanager
def full_disk():
    """Writes past a file's first bytes fail, as they do on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (16, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@each_output
def test_a_failed_write_leaves_the_earlier_file_whole(option, name, tmp_path, capsys):
    pytest.importorskip("matplotlib")
    path = tmp_path / name
    assert bench(option, path) == 0
    earlier = path.read_bytes()
    with pytest.raises((SystemExit, OSError)), full_disk():
        bench(option, path)
    assert path.read_bytes() == earlier
    assert list(tmp_path.iterdir()) == [path]
    assert capsys.readouterr().err == f"moesaic: error: {option}: cannot write {path}: File too large\n"


@each_output
@pytest.mark.parametrize("fault", ["closed folder", "missing folder", "a folder", "dangling link"])
def test_an_unwritable_path_is_one_line_before_the_run(option, name, fault, tmp_path, capsys):
    path = tmp_path / name
    if fault == "closed folder":
        path = f"/proc/{name}"  # Permissions would not stop root.
    elif fault == "missing folder":
        path = tmp_path / "missing" / name
    elif fault == "a folder":
        path.mkdir()
    else:
        path.symlink_to(tmp_path / "missing" / name)
    with pytest.raises(SystemExit, match="2"):
        bench(option, path)
    output, error = capsys.readouterr()
    assert output == ""
    assert error.startswith(f"moesaic: error: {option}: cannot write {path}: ") and error.count("\n") == 1


def test_a_link_and_the_permissions_of_its_file_survive(tmp_path):
    file, link = tmp_path / "run.json", tmp_path / "latest.json"
    file.touch(mode=0o600)
    link.symlink_to(file)
    assert bench("--json", link) == 0
    assert link.is_symlink() and stat.S_IMODE(file.stat().st_mode) == 0o600
    assert len(Run.load(file).results) == 1


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    pipe = tmp_path / "pipe"
    os.mkfifo(pipe)
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)) as reader:
        assert bench("--json", pipe) == 0
        assert len(json.load(reader)["results"]) == 1
    assert pipe.is_fifo()


def test_a_file_with_the_fields_of_another_version_loads(tmp_path):
    result = {"op": "route", "label": "a", "us": 2.0, "memory_limit": None, "target_us": 3.0, "met": True}
    run = {"hardware": "", "software": "", "copy_bytes_per_us": 1.0, "peers": {}, "results": [result]}
    (tmp_path / "run.json").write_text(json.dumps(run))
    assert Run.load(tmp_path / "run.json").results[0].us == 2.0


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [ONE_CASE, ["info"], ["--help"]], ids=lambda arguments: arguments[0])
def test_a_reader_that_has_left_ends_the_command_silently(arguments, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe:
        command = [sys.executable, "-m", "moesaic", *arguments]
        done = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr) == (141, "")

"""`moesaic info` and `moesaic bench`."""

import subprocess
import sys

import pytest
import torch

import moesaic
from moesaic import _native
from moesaic._cli import main
from moesaic.bench import runner, timing
from moesaic.bench.results import Run


@pytest.fixture(autouse=True)
def default_stream_afterwards():
    yield
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
        torch.cuda.set_stream(torch.cuda.default_stream())
        timing.enter_device.cache_clear()


def bench(device, *arguments):
    return main(["bench", "--quick", "--no-peers", "--device", device, *map(str, arguments)])


@pytest.mark.slow
def test_info_as_a_module():
    output = subprocess.check_output([sys.executable, "-m", "moesaic", "info"], text=True)
    for fact in (moesaic.__version__, _native.cpu_instruction_set(), _native.cuda_unavailable_reason()):
        assert fact in output


def test_bench_prints_stores_and_plots_its_figures(device, tmp_path, capsys):
    pytest.importorskip("matplotlib")
    assert bench(device, "route", "--json", tmp_path / "run.json", "--plot", tmp_path / "run.png") == 0
    output = capsys.readouterr().out
    result = Run.load(tmp_path / "run.json").results[-1]
    assert result.label == "route 8192x256 bias"
    assert result.moved_bytes == 4 * (8192 * 256 + 256 + 2 * 8192 * 8)
    assert result.us > 0 and result.contenders["eager"] > 0
    assert f"{result.label}: " in output and "x floor" in output
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")


def test_a_terminal_gets_a_table(capsys, monkeypatch):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert bench("cpu", "route") == 0
    assert "speed-up" in capsys.readouterr().out


def test_a_wrong_result_fails_the_run_but_not_the_other_cases(device, capsys, monkeypatch):
    route = moesaic.route
    monkeypatch.setattr(moesaic, "route", lambda **inputs: route(**inputs | {"scale": 1.01}))
    assert bench(device, "route", "balance_loss", "--baseline", "none") == 1
    lines = capsys.readouterr().out.splitlines()
    assert "route 8192x256 bias: FAILED" in lines
    assert any("wrong result" in line for line in lines)
    assert any(line.startswith("balance_loss") and " us" in line for line in lines)


@pytest.mark.slow
def test_the_cases_after_a_device_fault_run_in_a_fresh_process(capsys, monkeypatch):
    monkeypatch.setattr(moesaic, "route", None)
    monkeypatch.setattr(moesaic, "balance_loss", None)
    monkeypatch.setattr(runner, "_device_works", lambda device: False)
    assert bench("cpu", "route", "balance_loss", "--baseline", "none") == 1
    assert "1 of 2 cases agree" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["softmax"], "OP: expected"),
        (["--match", "nothing"], "no cpu case"),
        (["--device", "tpu"], "--device"),
    ],
)
def test_wrong_arguments_are_named(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        bench("cpu", *arguments)
    assert message in capsys.readouterr().err

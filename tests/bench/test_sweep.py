"""`moesaic bench --sweep`."""

import json

import pytest
import torch

import moesaic
from moesaic import _cli
from moesaic.bench import catalog, cliffs, runner, sweep, timing
from moesaic.bench.results import Result, Run


def found(points):
    results = {
        place: Result("op", str(place), us=us, moved_bytes=size) for place, (us, size) in points.items()
    }
    return [(place, neighbour) for place, neighbour, _ in cliffs.cliffs(results)]


def test_a_step_and_a_spike_are_cliffs():
    assert found({768: (10, 768), 769: (16, 769), 1024: (21, 1024)}) == [(769, 768)]
    assert found({7: (10, 7), 8: (30, 8), 9: (15, 9)}) == [(8, 7)]
    assert found({7: (30, 7), 8: (10, 8)}) == [(7, 8)]


def test_latency_and_proportional_growth_are_no_cliffs():
    assert found({1: (2, 1), 4: (2, 4), 16: (2.5, 16), 64: (10, 64), 256: (41, 256)}) == []


def test_variants_are_compared_with_the_usual_call():
    assert found({"usual": (10, 100), "float32": (20, 200), "float16": (40, 100), "fast": (1, 100)}) == [
        ("float16", "usual")
    ]


def test_timing_again_clears_a_spike_and_keeps_a_step():
    series = sweep.select("cpu", ["swiglu"], quick=True)[0]
    labels = [workload.label for workload in series.points.values()]
    true_us = {label: 10 if index < 5 else 20 for index, label in enumerate(labels)}
    results = [Result("swiglu", label, us=true_us[label], moved_bytes=1) for label in labels]
    results[1].us = 100
    run = Run("", "", 1, results=results)
    cliffs.retime_suspects(run, [series], lambda workload: true_us[workload.label] + 1)
    assert [result.us for result in results[:6]] == [10, 11, 10, 10, 10, 20]
    assert [place for place, *_ in cliffs.cliffs(cliffs.timed_points(run, series))] == [
        list(series.points)[5]
    ]


def test_a_loss_to_pytorch_is_timed_again_and_stays_if_it_is_real():
    series = sweep.select("cpu", ["swiglu"], quick=True)[0]
    false, real, won = (each.label for each in list(series.points.values())[:3])
    results = [
        Result("swiglu", label, us=us, contenders={"eager": 10})
        for label, us in {false: 12, real: 12, won: 8}.items()
    ]
    run = Run("", "", 1, results=results)
    cliffs.retime_losses(run, [series], lambda workload: {false: [9, 11], real: [14, 7]}[workload.label])
    assert [(result.us, result.pytorch_us) for result in results] == [(9, 11), (14, 7), (8, 10)]


def test_contenders_take_turns_on_different_inputs():
    order = []
    contenders = [[lambda call=f"{name}{i}": order.append(call) for i in range(3)] for name in "ab"]
    assert len(timing.in_turns_us(contenders, torch.device("cpu"), seconds=0)) == 2
    assert order == ["a0", "b1", "a2", "b0", "a1", "b2"]


def test_a_wrong_result_while_timing_again_is_reported(monkeypatch):
    workload = sweep.select("cpu", ["swiglu"], quick=True)[0].points[1]
    swiglu = moesaic.swiglu
    monkeypatch.setattr(moesaic, "swiglu", lambda *args, **options: swiglu(*args, **options) + 1)
    run = Run("", "", 1)
    assert runner.time_again(run, torch.device("cpu"), workload) is None
    assert f"{workload.label}: wrong result" in "\n".join(cliffs.summary(run, []))


@pytest.mark.parametrize("device_type", ["cpu", "cuda"], ids=["host", "card"])
def test_sizes_reach_the_limits_and_labels_tell_points_apart(device_type):
    every = {series.title: series.points for series in sweep.select(device_type, [], quick=False)}
    assert list(every["route by experts"])[-2:] == [4095, 4096]
    assert list(every["log_probs by vocabulary"])[-1] == 2**21
    assert {1, 15, 16, 17} <= set(every["mhc_post_pre by tokens"])
    workloads = {workload for points in every.values() for workload in points.values()}
    assert len({workload.label for workload in workloads}) == len(workloads)


@pytest.mark.parametrize("device_type", ["cpu", "cuda"], ids=["host", "card"])
def test_every_operation_of_the_five_families_is_swept(device_type):
    families = ["routing", "losses", "quantization", "mhc", "log_probs"]
    swept = {series.op for series in sweep.select(device_type, families, quick=True)}
    assert swept == catalog.operations(families) >= {"mhc_post_collapse", "mhc_coefficients"}


def test_an_operation_without_a_series_is_refused_beside_one_that_has():
    with pytest.raises(ValueError, match=r"has no cpu series for grouped_linear$"):
        sweep.select("cpu", ["swiglu", "grouped_linear"], quick=True)


@pytest.mark.slow
def test_the_command_checks_times_and_draws_every_point(tmp_path, capsys):
    files = ["--json", str(tmp_path / "run.json"), "--plot", str(tmp_path / "run.svg")]
    assert (
        _cli.main(["bench", "swiglu", "--sweep", "--quick", "--device", "cpu", "--baseline", "none", *files])
        == 0
    )
    labels = {
        each.label for series in sweep.select("cpu", ["swiglu"], True) for each in series.points.values()
    }
    assert {
        result["label"] for result in json.loads((tmp_path / "run.json").read_text())["results"]
    } == labels
    assert "times slower than a neighbour" in capsys.readouterr().out
    assert "swiglu by width" in (tmp_path / "run.svg").read_text()

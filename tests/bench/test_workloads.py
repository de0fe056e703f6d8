"""The benchmark's cases: their checks, byte counts and baselines."""

import dataclasses

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from moesaic.bench import catalog, report
from moesaic.bench.agreement import Mismatch, require_similar
from moesaic.bench.families._layers import Fp8Experts, Fp8Layer, Layer, Training
from moesaic.bench.families.log_probs import OneRank
from moesaic.bench.results import Result, Run
from moesaic.bench.settings import Setting
from moesaic.bench.workload import Backward, kept_bytes, map_tensors, tensors_in

SMALL = {"tokens": 40, "hidden": 256, "vocabulary": 1000, "layers": 2, "capacity": 48, "sequences": 4}
SMALL |= {"outputs": 48, "intermediate": 32}


def shrink(workload):
    if isinstance(workload, Backward):
        return dataclasses.replace(workload, forward=shrink(workload.forward))
    if isinstance(workload, Setting):
        return dataclasses.replace(workload, alone=shrink(workload.alone))
    if isinstance(workload, OneRank):
        return dataclasses.replace(workload, whole=shrink(workload.whole))
    sizes = {name: n for name, n in SMALL.items() if hasattr(workload, name)}
    if isinstance(workload, Fp8Experts):
        sizes["intermediate"] = 128  # one block
    if (getattr(workload, "top_k", None) or 0) > SMALL["vocabulary"]:
        sizes["top_k"] = workload.top_k // 10
    return dataclasses.replace(workload, **sizes)


def cases(device_type):
    return [case for _, case in catalog.all_cases(device_type)]


WORKLOADS = {shrink(case.workload).label: shrink(case.workload) for case in cases("cuda") + cases("cpu")}


def run(workload, function, inputs):
    return tensors_in(workload.bind(function, inputs)())


def spoiled(output):
    if output.dtype == torch.float8_e4m3fn:
        return (output.view(torch.uint8) ^ 0x80).view(output.dtype)
    return output * 1.25 if output.is_floating_point() else output + 1


def has_ties(x):
    return x.is_floating_point() and x.dim() > 1 and (x.itemsize == 2 or torch.equal(x, x.bfloat16().float()))


CUDA_OPERATIONS = {case.workload.op for case in cases("cuda")}
RUNS = [(label, "cpu") for label in WORKLOADS]
RUNS += [(label, "cuda") for label, workload in WORKLOADS.items() if workload.op in CUDA_OPERATIONS]


@pytest.mark.parametrize(("label", "device"), RUNS, indirect=["device"])
def test_the_check_passes_the_kernel_and_no_spoiled_output(label, device):
    workload = WORKLOADS[label]
    with torch.device(device):
        inputs = workload.inputs()
    outputs = run(workload, workload.kernel(), inputs)
    workload.check(inputs, outputs)
    for index, output in enumerate(outputs):
        with pytest.raises(Mismatch):
            workload.check(inputs, [*outputs[:index], spoiled(output), *outputs[index + 1 :]])


@pytest.mark.parametrize(
    "label", [k for k, w in WORKLOADS.items() if w.pytorch() not in (None, w.reference())]
)
def test_baselines_compute_the_same_function(label):
    workload = WORKLOADS[label]
    # Noise, since the baselines break ties as they please.
    inputs = map_tensors(lambda x: x + torch.rand(x.shape) / 64 if has_ties(x) else x, workload.inputs())
    workload.check(inputs, run(workload, workload.pytorch(), inputs))


@pytest.mark.parametrize(
    ("label", "expected"),
    [
        ("mhc_post_pre 40x256", 40 * (20 * 256 + 2 * 80) + 4 * (24 * 1024 + 3 + 24)),
        ("mhc_post 40x256 bwd", 40 * (28 * 256 + 2 * 80)),
        ("swiglu_quantize 40x256 masked one", 40 * (4 * 256 + 256 + 2 * 4)),
        ("dispatch 40x256 k8 bwd", 40 * 9 * 256 * 2),
        ("balance_loss 2x40x128 fwd+bwd", 3 * 2 * 40 * 128 * 2 + 2 * (40 + 4)),
    ],
)
def test_fewest_bytes(label, expected):
    workload = WORKLOADS[label]
    inputs = workload.inputs()
    assert workload.moved_bytes(inputs, run(workload, workload.kernel(), inputs)) == expected


@pytest.mark.parametrize("device_type", ["cpu", "cuda"])
def test_labels_are_unique_and_every_family_has_a_quick_case(device_type):
    labels = [case.workload.label for case in cases(device_type)]
    assert len(set(labels)) == len(labels)
    assert {family for family, case in catalog.all_cases(device_type) if case.quick} == set(catalog.FAMILIES)


def test_a_filter_selects_only_what_matches():
    chosen = catalog.select("cuda", [], ["Mixtral"], quick=False)
    assert [case.workload.label for case in chosen] == ["route 65536x8 Mixtral"]


def test_long_cases_run_only_when_asked_for():
    def labels(ops, texts):
        return {case.workload.label for case in catalog.select("cuda", ops, texts, quick=False)}

    long = "experts 32768x7168 DeepSeek"
    assert long not in labels([], []) and "experts 8192x2048 Qwen" in labels([], [])
    assert long in labels(["experts"], []) and long in labels([], ["DeepSeek"])


def test_only_long_matrix_work_on_a_gpu_counts_as_limited_by_power():
    gpu, cpu = torch.device("cuda"), torch.device("cpu")
    few, many = (Layer(tokens, 2048, 768, 128) for tokens in (128, 8192))
    assert many.is_power_limited(gpu) and Training(many).is_power_limited(gpu)
    assert not few.is_power_limited(gpu) and not many.is_power_limited(cpu)


@pytest.mark.parametrize(("load", "least", "most"), [("random", 1, 1.3), ("Zipf", 8, 16), ("hot", 15, 16)])
def test_the_busiest_experts_load_over_the_mean(load, least, most):
    layer = Layer(4096, 8, 8, 128, load=load)
    counts = layer.routed(layer.inputs())["ids"].flatten().bincount()
    assert least <= counts.max() / (4096 * 8 / 128) <= most


def test_kept_memory_counts_each_storage_once_and_no_input():
    x = torch.randn(1000, requires_grad=True)

    def call():
        y = x.exp()  # saves y
        return (x * y).sum() + y[:10].square().sum()

    assert kept_bytes(call, {"x": x}) == 4000


def test_even_products_do_the_layers_work_and_exist_only_for_even_16_bit_cases():
    layer = Layer(64, 128, 128, 16)
    for workload in (layer, Training(layer)):
        products = workload.even_products(workload.inputs())
        with FlopCounterMode(display=False) as counter:
            products()
        assert counter.get_total_flops() == workload.flops
    for other in (Fp8Layer(64, 128, 128, 16), dataclasses.replace(layer, load="hot")):
        assert other.even_products(other.inputs()) is None


def test_a_peer_may_round_differently_but_not_compute_something_else():
    expected = torch.randn(100).index_fill(0, torch.arange(10), -torch.inf)
    require_similar([expected.bfloat16()], [expected])
    for other in (expected * 1.1, expected.roll(1), torch.full_like(expected, torch.nan)):
        with pytest.raises(Mismatch):
            require_similar([other], [expected])


def test_extra_memory_is_a_plain_figure():
    result = Result("op", "a", us=2, moved_bytes=3 * 10**6, extra_bytes=5 << 19)
    titles, _, row = report.markdown(Run("", "", 3e6), [result]).splitlines()
    assert titles.endswith("| extra MiB |") and row.endswith("| 2.50 |")


def test_losses_name_the_fastest_contender_and_leave_out_wins_and_ties():
    contenders = {
        "win": {"A": 12.0},
        "tie": {"A": 9.95},
        "loss": {"A": 9.0, "B": 8.0},
        "slow": {"eager": 5.0},
    }
    results = [Result("op", label, us=10.0, contenders=times) for label, times in contenders.items()]
    assert report.losses_markdown([*results, Result("op", "failed")]).splitlines()[2:] == [
        "| loss | 10.0 | 8.00 B | 25% |",
        "| slow | 10.0 | 5.00 PyTorch | 100% |",
    ]


def test_markdown_leaves_out_empty_columns():
    results = [Result("op", "a", us=2, moved_bytes=3 * 10**6), Result("op", "b", error="wrong result")]
    assert report.markdown(Run("", "", 3e6), results).splitlines() == [
        "| case | µs | GB/s | / floor |",
        "| --- | --: | --: | --: |",
        "| a | 2.00 | 1500 | 2.00 |",
        "| b | FAILED |  |  |",
    ]

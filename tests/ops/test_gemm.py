"""`linear` and `grouped_linear`."""

import itertools
import math

import pytest
import torch
from support.calls import evaluate, gpu_only, in_float64
from support.compare import assert_near, assert_same_bits, peak, sum_error
from support.inputs import matrix, normal
from support.memory import largest_allocation, saved_for_backward, unreadable_except
from torch.nn import functional

import moesaic
from moesaic import reference

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def assert_matches_float64(name, arguments):
    """Results and gradients are the exact ones rounded once, give or take the error of fp32 sums."""
    wrt = [key for key, value in arguments.items() if torch.is_tensor(value) and value.is_floating_point()]
    (y,), gradients = evaluate(getattr(moesaic, name), arguments, wrt)
    (exact,), exact_gradients = evaluate(getattr(reference, name), in_float64(arguments), wrt)
    factors = {arguments[key].dtype for key in wrt if key != "bias"}
    depth = max(*y.shape, arguments["weight"].shape[-1])
    error = sum_error(y.device.type, factors.pop() if len(factors) == 1 else FP32, depth)
    assert_near(y, exact, absolute=error * peak(exact))
    for key in wrt:
        assert gradients[key].dtype == arguments[key].dtype
        assert_near(
            gradients[key], exact_gradients[key], absolute=error * peak(exact_gradients[key]), name=key
        )
    return y


def transposed(weight):
    return weight.mT.contiguous().mT


# Around the edges of a vector, a microkernel, a tile, a work tile and a span.
SIZES = [(1, 1, 1), (2, 7, 9), (5, 17, 31), (6, 64, 64), (7, 65, 33), (13, 47, 129), (193, 96, 96)]
SIZES += [(3, 513, 70), (200, 33, 600), (4, 19, 4097), (4200, 5, 3), (2, 8200, 6), (390, 530, 520)]
SIZES += [(256, 33, 600), (257, 96, 96)]
# Aligned, for TMA: each width of wgmma and each shape of its blocks, pairs of blocks, and several waves.
SIZES += [(tokens, 136, 200) for tokens in (1, 17, 40, 64, 100)] + [(16, 9000, 72), (2100, 2056, 264)]
SIZES += [(tokens, 128 * 132, 72) for tokens in range(72, 193, 16)]


@pytest.mark.parametrize(("tokens", "n", "k"), SIZES)
def test_linear_matches_float64_in_both_layouts(device, dtype, tokens, n, k):
    x, bias = normal(tokens, k, device=device, dtype=dtype), normal(n, device=device, dtype=dtype)
    weight = matrix(n, k, device=device, dtype=dtype)
    results = [
        assert_matches_float64("linear", {"x": x, "weight": each, "bias": bias})
        for each in (weight, transposed(weight))
    ]
    assert_same_bits(*results)


@pytest.mark.parametrize(("tokens", "n", "k"), [(0, 4, 4), (3, 0, 4), (3, 4, 0)])
def test_empty_sizes(device, tokens, n, k):
    shapes = {"x": (tokens, k), "weight": (n, k), "bias": (n,)}
    assert_matches_float64("linear", {name: normal(*shape, device=device) for name, shape in shapes.items()})


@pytest.mark.parametrize("tokens", [1, 4, 200])
@pytest.mark.parametrize("k", [1024, 7168, 151936])
def test_the_error_is_at_most_twice_pytorchs(device, tokens, k):
    x, weight = normal(tokens, k, device=device), normal(256, k, device=device)
    exact = x.double() @ weight.double().T
    ours, theirs = ((product(x, weight) - exact).norm() for product in (moesaic.linear, functional.linear))
    assert ours <= 2 * theirs


@pytest.mark.parametrize(("x_dtype", "weight_dtype"), list(itertools.permutations((BF16, FP16, FP32), 2)))
def test_different_dtypes_count_as_fp32(device, x_dtype, weight_dtype):
    x, weight = normal(9, 70, device=device, dtype=x_dtype), matrix(20, 70, device=device, dtype=weight_dtype)
    y = assert_matches_float64("linear", {"x": x, "weight": weight})
    assert_same_bits(y, moesaic.linear(x.float(), weight.float()))


def test_there_is_one_rounding_and_it_follows_the_bias(device):
    x = torch.ones(1, 2, device=device, dtype=BF16)
    weight, bias = x.new_tensor([[256, 0.75]]), x.new_tensor([0.75])
    assert moesaic.linear(x, weight, bias).item() == 258
    assert moesaic.linear(x, weight, bias, out_dtype=FP32).item() == 257.5


def test_the_gate_does_not_depend_on_the_layout(device, dtype):
    batch, weight = (
        normal(4, 9, 2048, device=device, dtype=dtype),
        matrix(128, 2048, device=device, dtype=dtype),
    )
    whole, column, alone = (
        moesaic.linear(x, weight, out_dtype=FP32) for x in (batch, batch[:, -1], batch[2, -1:].clone())
    )
    assert_same_bits((column[2], alone[0]), (whole[2, -1], whole[2, -1]))


def test_a_row_has_the_same_bits_in_a_slice_of_the_weight(device, dtype):
    x, weight = normal(7, 4200, device=device, dtype=dtype), matrix(700, 4200, device=device, dtype=dtype)
    assert_same_bits(moesaic.linear(x, weight[301:356]), moesaic.linear(x, weight)[:, 301:356].contiguous())


@pytest.mark.parametrize("layout", [torch.clone, transposed, lambda weight: weight[::2, 1:]])
def test_a_weight_is_read_in_place(device, layout):
    weight = layout(matrix(2048, 2049, device=device, dtype=BF16))
    x = normal(1, weight.shape[1], device=device, dtype=BF16, std=1).requires_grad_()
    assert largest_allocation(device, lambda: moesaic.linear(x, weight).sum().backward()) < weight.nbytes / 4


def test_a_row_has_the_same_bits_at_any_row_count_and_alignment(device, dtype):
    """On a GPU these take different tiles, and for 16 bits both wgmma and mma.sync."""
    x, weight = normal(2500, 2312, device=device, dtype=dtype), matrix(1160, 2312, device=device, dtype=dtype)
    whole = moesaic.linear(x, weight, out_dtype=FP32)
    shifted = functional.pad(weight, (1, 0))[:, 1:]
    for count, each in itertools.product((1, 5, 33, 130, 700), (weight, shifted, transposed(weight))):
        assert_same_bits(moesaic.linear(x[9 : 9 + count], each, out_dtype=FP32), whole[9 : 9 + count])


def test_expanded_operands(device, dtype):
    arguments = grouped_arguments([3, 40], [3, 40], dtype, device, n=72, lead=0, tail=0)
    for name, part in [("weight", (slice(1),)), ("weight", (slice(2), slice(1))), ("rows", (slice(1),))]:
        expanded = arguments[name][part].expand_as(arguments[name])
        results = (
            moesaic.grouped_linear(**arguments | {name: each}) for each in (expanded, expanded.contiguous())
        )
        assert_same_bits(*results)


@gpu_only
def test_a_captured_product_follows_its_offsets(device, dtype):
    arguments = grouped_arguments([300, 0, 20], [300, 0, 20], dtype, device, n=136, lead=0, tail=0)
    moesaic.grouped_linear(**arguments)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = moesaic.grouped_linear(**arguments)
    arguments["offsets"].copy_(torch.tensor([4, 5, 290, 290]))
    graph.replay()
    assert_same_bits(y, moesaic.grouped_linear(**arguments))


def test_a_frozen_weight_gets_no_gradient_and_its_input_is_not_kept(device):
    x, weight = normal(2, 1024, device=device).requires_grad_(), matrix(3, 1024, 1024, device=device)
    offsets = torch.tensor([0, 1, 1, 2], device=device)
    for call in (lambda: moesaic.linear(x, weight[0]), lambda: moesaic.grouped_linear(x, weight, offsets)):
        assert x.data_ptr() not in [each.data_ptr() for each in saved_for_backward(call)]
        assert largest_allocation(device, call().sum().backward) < weight[0].nbytes / 2


def grouped_arguments(loads, room, dtype, device, n=70, k=96, lead=2, tail=3):
    """Expert e owns the first `loads[e]` of `room[e]` rows. All other rows are NaN."""
    offsets = torch.tensor([lead, *room], device=device).cumsum(0)
    rows = torch.full((int(offsets[-1]) + tail, k), math.nan, device=device, dtype=dtype)
    for first, load in zip(offsets.tolist(), loads, strict=False):
        rows[first : first + load] = normal(load, k, device=device)
    return {
        "rows": rows,
        "weight": matrix(len(loads), n, k, device=device, dtype=dtype),
        "offsets": offsets,
        "counts": None if loads == room else torch.tensor(loads, device=device),
        "bias": normal(len(loads), n, device=device, dtype=dtype),
    }


LOADS = [[3, 0, 5, 0], [0, 0, 0], [1] * 40, [0, 401, 7, 64, 65], [4200, 1], [2, 0, 0] * 100]


@pytest.mark.parametrize("loads", LOADS, ids=lambda loads: str(loads[:5]))
@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("layout", [torch.clone, transposed])
@pytest.mark.parametrize("n", [70, 200])
def test_grouped_linear_matches_float64_and_reads_no_other_row(device, dtype, loads, padded, layout, n):
    arguments = grouped_arguments(loads, [load + 3 * padded for load in loads], dtype, device, n)
    assert_matches_float64("grouped_linear", arguments | {"weight": layout(arguments["weight"])})


def test_empty_experts_and_unowned_rows_get_exact_zeros(device, dtype):
    arguments = grouped_arguments([3, 0, 5, 0], [4, 4, 8, 0], dtype, device)
    unowned = arguments["rows"][:, 0].isnan()
    arguments["weight"][1::2] = arguments["bias"][1::2] = math.nan

    def nan_where_unowned(y, _):
        return torch.ones_like(y).masked_fill(unowned[:, None], math.nan)

    (y,), gradients = evaluate(
        moesaic.grouped_linear, arguments, ["rows", "weight", "bias"], nan_where_unowned
    )
    zeros = [y[unowned], gradients["rows"][unowned], gradients["weight"][1::2], gradients["bias"][1::2]]
    assert_same_bits(zeros, [torch.zeros_like(each) for each in zeros])
    assert all(each.isfinite().all() for each in (y, *gradients.values()))


def test_every_layout_gives_a_row_the_bits_of_linear(device, dtype):
    loads = [5, 0, 200, 1]
    arguments = grouped_arguments(loads, [200] * 4, dtype, device, lead=0, tail=0)
    rows, weight, _, counts, bias = arguments.values()
    padded = moesaic.grouped_linear(**arguments).view(4, 200, -1)
    masked = moesaic.grouped_linear(rows.view(4, 200, -1), weight, counts=counts, bias=bias)
    live = ~rows[:, 0].isnan()
    packed = moesaic.grouped_linear(rows[live], weight, functional.pad(counts.cumsum(0), (1, 0)), bias=bias)
    for e, (load, own) in enumerate(zip(loads, packed.split(loads), strict=True)):
        expected = moesaic.linear(rows[200 * e :][:load], weight[e], bias[e])
        assert_same_bits([own, padded[e, :load], masked[e, :load]], [expected] * 3)


def test_counts_alone_have_no_gradient(device):
    rows, weight = normal(2, 3, 8, device=device), matrix(2, 4, 8, device=device).requires_grad_()
    y = moesaic.grouped_linear(rows, weight, counts=torch.tensor([3, 3], device=device))
    with pytest.raises(ValueError, match=r"grouped_linear.*no gradient.*offsets"):
        y.sum().backward()


def test_two_experts_2_to_the_31_elements_apart(device):
    arguments = grouped_arguments([1, 1], [1, 1], BF16, device)
    near = arguments["weight"]
    far = unreadable_except(near, [0, 1], expert_stride=2**31 + 4096)
    results = (
        evaluate(moesaic.grouped_linear, arguments | {"weight": w}, ["rows", "weight"]) for w in (far, near)
    )
    assert_same_bits(*results)


@pytest.mark.parametrize(
    ("name", "wrong"),
    [
        ("offsets", {"offsets": [0, 5, 3]}),
        ("offsets", {"offsets": [-1, 2, 6]}),
        ("offsets", {"offsets": [0, 2, 7]}),
        ("offsets", {"offsets": [0, 2, 2**32 + 3]}),
        ("offsets", {"offsets": [2, 6]}),
        ("counts", {"offsets": [0, 2, 6], "counts": [3, 1]}),
        ("counts", {"offsets": [0, 2, 6], "counts": [1, -1]}),
        ("counts", {"counts": [4, 0]}),
        ("counts", {"counts": [0, -1]}),
    ],
    ids=str,
)
def test_bad_offsets_and_counts_are_refused_or_give_nan(device, dtype, name, wrong):
    rows = normal(*((6,) if "offsets" in wrong else (2, 3)), 8, device=device, dtype=dtype)
    given = {key: torch.tensor(values, device=device) for key, values in wrong.items()}
    weight = matrix(2, 8, 8, device=device, dtype=dtype)
    if device == "cpu" or len(wrong.get("offsets", ())) == 2:
        with pytest.raises(ValueError, match=name):
            moesaic.grouped_linear(rows, weight, **given)
    elif "offsets" in wrong:
        arguments = {"rows": rows, "weight": weight, "bias": normal(2, 8, device=device, dtype=dtype)}
        (y,), gradients = evaluate(moesaic.grouped_linear, arguments | given, list(arguments))
        assert all(each.isnan().all() for each in (y, *gradients.values()))
    else:
        bad = [not 0 <= count <= 3 for count in wrong["counts"]]
        assert moesaic.grouped_linear(rows, weight, **given)[bad.index(True)].isnan().all()


def test_rows_of_the_other_layout_and_too_many_experts_are_refused(device):
    rows, weight = normal(2, 3, 8, device=device), matrix(2, 4, 8, device=device)
    with pytest.raises(ValueError, match="rows"):
        moesaic.grouped_linear(rows, weight, torch.tensor([0, 3, 6], device=device))
    with pytest.raises(ValueError, match="rows"):
        moesaic.grouped_linear(rows[0], weight, counts=torch.tensor([1, 1], device=device))
    with pytest.raises(ValueError, match="4096"):
        moesaic.grouped_linear(
            rows[0], weight[:1].expand(4097, 4, 8), torch.zeros(4098, dtype=torch.int32, device=device)
        )


@gpu_only
@pytest.mark.large
@pytest.mark.parametrize(("n", "k"), [(4104, 8), (8, 4104)])
def test_operands_past_2_to_the_31_elements(device, dtype, n, k):
    x = torch.zeros(2**19 + 64, k, device=device, dtype=dtype)
    tail, weight = normal(64, k, device=device, dtype=dtype), matrix(n, k, device=device, dtype=dtype)
    x[-64:] = tail

    def on_the_tail(y, _):
        return functional.pad(torch.ones_like(y[-64:]), (0, 0, len(y) - 64, 0))

    alone = evaluate(moesaic.linear, {"x": tail, "weight": weight}, ["x", "weight"], on_the_tail)
    (y,), gradients = evaluate(moesaic.linear, {"x": x, "weight": weight}, ["x", "weight"], on_the_tail)
    assert_same_bits(([y[-64:]], gradients | {"x": gradients["x"][-64:]}), alone)


@gpu_only
@pytest.mark.large
@pytest.mark.parametrize("layout", ["offsets", "padded", "masked"])
@pytest.mark.parametrize("is_quantized", [False, True])
def test_grouped_rows_past_2_to_the_31_elements(device, layout, is_quantized):
    """The last of five experts has its rows, and its results, beyond that."""
    share, width = 2**21 + 128, 256
    rows = torch.zeros(5, share, width, device=device, dtype=BF16)
    rows[4, :300] = normal(300, width, device=device, dtype=BF16)
    weight = matrix(5, width, width, device=device, dtype=BF16)
    weight, last = map(moesaic.quantize_weight, (weight, weight[4])) if is_quantized else (weight, weight[4])
    expected = moesaic.linear(rows[4, :300], last)
    counts = torch.tensor([0, 7, 0, 0, 300], device=device)
    if layout == "masked":
        y = moesaic.grouped_linear(rows, weight, counts=counts)
    else:
        offsets, counts = torch.arange(6, device=device) * share, counts if layout == "padded" else None
        y = moesaic.grouped_linear(rows.flatten(0, 1), weight, offsets, counts=counts).view_as(rows)
        assert not y[4, 300:].any()
    assert_same_bits(y[4, :300], expected)

"""`quantize_weight`, and `QuantizedWeight` in `linear`, `grouped_linear` and `experts`."""

import itertools
import math

import pytest
import torch
from support.calls import cotangent, evaluate, gpu_only
from support.compare import assert_near, assert_same_bits, peak, sum_error
from support.inputs import distinct_ids, experts_arguments, matrix, normal, quantized_matrix, uniform
from support.memory import largest_allocation, saved_for_backward, unreadable_except

import moesaic
from moesaic import QuantizedWeight, reference

BF16, FP32, FP8 = torch.bfloat16, torch.float32, torch.float8_e4m3fn


def values_of(weight):
    """In float64, by PyTorch's own conversion of the codes."""
    rows, columns = (
        torch.arange(size, device=weight.codes.device) // 128 for size in weight.codes.shape[-2:]
    )
    return weight.codes.double() * weight.scales.double()[..., rows[:, None], columns]


def rounded(x, pow2=False):
    """What a product makes of its input, in float64."""
    codes, scales = reference.quantize(x, pow2=pow2)
    return codes.double() * scales.double().repeat_interleave(128, -1)


def uneven(*shape, device, dtype):
    """Inputs in which each group of 128 has a size of its own."""
    sizes = uniform(*shape[:-1], shape[-1] // 128, device=device, low=0.2, high=3)
    return (normal(*shape, device=device) * sizes.repeat_interleave(128, -1)).to(dtype)


def assert_product(actual, exact):
    """Rounded once, give or take the error of the sums."""
    assert_near(actual, exact, absolute=sum_error(actual.device.type, FP8, 128) * peak(exact))


def assert_gradient(actual, exact, dtype, depth, dequantizes=False):
    """The same for a product in `dtype`. On a GPU it rounds the dequantized operand to that dtype first."""
    error = sum_error(actual.device.type, dtype, depth)
    if dequantizes and actual.is_cuda:
        error += torch.finfo(dtype).eps / 2
    assert_near(actual, exact, absolute=error * peak(exact))


def transposed(x):
    return x.mT.contiguous().mT


@pytest.mark.parametrize("shape", [(1, 1), (128, 128), (129, 257), (3, 200, 131), (2, 2, 5, 300)], ids=str)
@pytest.mark.parametrize("pow2", [False, True])
def test_each_block_follows_the_rule_of_quantize(device, dtype, shape, pow2):
    weight = (normal(*shape, device=device) * normal(*shape, device=device).exp()).to(dtype)
    ours = moesaic.quantize_weight(weight, pow2=pow2)
    assert ours.master is None and ours.pow2 is pow2
    assert ours.scales.shape == (*shape[:-2], math.ceil(shape[-2] / 128), math.ceil(shape[-1] / 128))
    for *leading, i, j in itertools.product(*map(range, ours.scales.shape)):
        block = (*leading, slice(128 * i, 128 * i + 128), slice(128 * j, 128 * j + 128))
        codes, scale = reference.quantize(weight[block].flatten(), weight[block].numel(), pow2=pow2)
        assert_same_bits((ours.codes[block].flatten(), ours.scales[(*leading, i, j)]), (codes, scale[0]))
    assert_same_bits(reference.quantize_weight(weight, pow2=pow2)[:2], ours[:2])


@pytest.mark.parametrize("shape", [(0, 128), (128, 0), (0, 5, 5)], ids=str)
def test_an_empty_weight_is_quantized(device, shape):
    weight = normal(*shape, device=device)
    assert_same_bits(moesaic.quantize_weight(weight)[:2], reference.quantize_weight(weight)[:2])


@pytest.mark.parametrize("fault", [math.nan, math.inf])
@pytest.mark.parametrize("tokens", [1, 9])
def test_a_fault_in_a_weight_spoils_its_block_alone(device, fault, tokens):
    weight = matrix(200, 256, device=device)
    weight[130, 3] = fault
    quantized = moesaic.quantize_weight(weight)
    assert quantized.scales.isnan().tolist() == [[False, False], [True, False]]
    assert not quantized.codes[128:, :128].float().any()
    y = moesaic.linear(normal(tokens, 256, device=device), quantized)
    assert y[:, :128].isfinite().all() and y[:, 128:].isnan().all()


@pytest.mark.parametrize("tokens", [1, 4, 5])
def test_every_code_is_widened_exactly(device, tokens):
    """Row n of the weight holds code n, at a place that moves from row to row. Two of them are NaN."""
    every = torch.arange(256, device=device, dtype=torch.uint8)
    codes = torch.zeros(256, 128, device=device, dtype=torch.uint8)
    codes[every.long(), every.long() * 37 % 128] = every
    weight = QuantizedWeight(codes.view(FP8), torch.ones(2, 1, device=device), pow2=True)
    expected = every.view(FP8).float() + 0.0
    assert_same_bits(
        moesaic.linear(torch.ones(tokens, 128, device=device), weight), expected.expand(tokens, 256)
    )


def test_every_code_of_a_row_is_widened_exactly(device):
    every = torch.arange(256, device=device, dtype=torch.uint8)[:, None]
    rows = (every * torch.eye(128, device=device, dtype=torch.uint8).repeat(2, 1)).view(FP8)
    weight = QuantizedWeight(torch.ones(1, 1, 128, device=device).to(FP8), torch.ones(1, 1, 1, device=device))
    y = moesaic.grouped_linear(
        rows, weight, torch.tensor([0, 256], device=device), scales=torch.ones(256, 1, device=device)
    )
    assert_same_bits(y, every.view(FP8).bfloat16() + 0.0)


@pytest.mark.parametrize("tokens", [1, 3, 7])
def test_block_scales_are_in_their_places(device, tokens):
    """With codes of 1 and another power of two for each block, the sums are exact and name their blocks."""
    scales = 2.0 ** torch.randperm(18, device=device).view(2, 3, 3)
    weight = QuantizedWeight(torch.ones(2, 300, 384, device=device).to(FP8), scales, pow2=True)
    rows = torch.ones(2 * tokens, 384, device=device, requires_grad=True)
    y = moesaic.grouped_linear(rows, weight, torch.tensor([0, tokens, 2 * tokens], device=device))
    assert_same_bits(y, values_of(weight).sum(-1).float().repeat_interleave(tokens, 0))
    y[:, ::128].sum().backward()
    assert_same_bits(rows.grad, values_of(weight)[:, ::128].sum(-2).float().repeat_interleave(tokens, 0))


# Around the edges of the few-rows kernel, a microkernel, a block, a work tile and a span.
SIZES = [(1, 1, 128), (2, 129, 256), (3, 700, 384), (4, 19, 4224), (5, 127, 128), (7, 130, 4224)]
SIZES += [(200, 300, 640), (390, 530, 128), (2, 4200, 128), (0, 5, 128), (3, 0, 128), (3, 5, 0)]
SIZES += [(2100, 2056, 256)] + [(tokens, 256 * 132, 128) for tokens in range(72, 129, 16)]


@pytest.mark.parametrize(("tokens", "n", "k"), SIZES)
@pytest.mark.parametrize("pow2", [False, True])
def test_linear_matches_float64_and_its_gradients_pass_straight_through(device, dtype, tokens, n, k, pow2):
    x, bias = uneven(tokens, k, device=device, dtype=dtype), normal(n, device=device, dtype=dtype)
    weight = quantized_matrix(n, k, device=device, dtype=dtype, pow2=pow2, master=True)
    exact = rounded(x, pow2) @ values_of(weight).T + bias
    leaves = [each.requires_grad_() for each in (x, weight.master, bias)]
    y = moesaic.linear(x, weight, bias)
    assert y.dtype == dtype
    assert_product(y, exact)
    assert_product(moesaic.linear(x, weight, bias, out_dtype=FP32), exact)
    grad = cotangent(y).double()
    expected = grad @ values_of(weight), grad.T @ x.double(), grad.sum(0)
    gradients = torch.autograd.grad(y, leaves, cotangent(y))
    assert_gradient(gradients[0], expected[0], dtype, n, dequantizes=True)
    assert_gradient(gradients[1], expected[1], dtype, tokens)
    assert_gradient(gradients[2], expected[2], FP32, tokens)


def test_a_row_has_the_same_bits_at_any_row_count_and_in_any_layout(device):
    x, weight = uneven(200, 4352, device=device, dtype=FP32), quantized_matrix(300, 4352, device=device)
    whole = moesaic.linear(x, weight)
    for count in (1, 2, 3, 4, 5, 13):
        assert_same_bits(moesaic.linear(x[7 : 7 + count], weight), whole[7 : 7 + count])
    assert_same_bits(moesaic.linear(x, QuantizedWeight(*map(transposed, weight[:2]))), whole)


LOADS, ROOM = [5, 0, 200, 1, 3], 200


def padded_arguments(dtype, device):
    """Rows [E, T, K] that are NaN past their expert's count."""
    counts = torch.tensor(LOADS, device=device)
    live = torch.arange(ROOM, device=device) < counts[:, None]
    rows = uneven(len(LOADS), ROOM, 256, device=device, dtype=dtype).where(live[..., None], math.nan)
    weight = quantized_matrix(len(LOADS), 150, 256, device=device, master=True)
    return rows, weight, counts, live, normal(len(LOADS), 150, device=device, dtype=dtype)


def offsets_of(counts):
    return torch.nn.functional.pad(counts.cumsum(0), (1, 0))


def test_grouped_linear_matches_float64_in_every_layout(device, dtype):
    rows, weight, counts, live, bias = padded_arguments(dtype, device)
    exact = (rounded(rows) @ values_of(weight).mT + bias[:, None])[live]
    packed = moesaic.grouped_linear(rows[live], weight, offsets_of(counts), bias=bias)
    assert_product(packed, exact)
    padded = moesaic.grouped_linear(
        rows.flatten(0, 1), weight, ROOM * torch.arange(6, device=device), counts=counts, bias=bias
    )
    masked = moesaic.grouped_linear(
        rows.transpose(0, 1).contiguous().transpose(0, 1), weight, counts=counts, bias=bias
    )
    assert_same_bits([padded[live.flatten()], masked[live]], [packed] * 2)
    assert not padded[~live.flatten()].any()


def test_the_gradients_of_grouped_linear_match_float64(device, dtype):
    rows, weight, counts, live, _ = padded_arguments(dtype, device)
    leaves = rows.requires_grad_(), weight.master.requires_grad_()
    y = moesaic.grouped_linear(
        rows.flatten(0, 1), weight, ROOM * torch.arange(6, device=device), counts=counts
    )
    grad_rows, grad_master = torch.autograd.grad(y, leaves, cotangent(y))
    grad = cotangent(y).double().view(len(LOADS), ROOM, -1) * live[..., None]
    assert_gradient(grad_rows, grad @ values_of(weight), dtype, 150, dequantizes=True)
    assert_gradient(grad_master, grad.mT @ rows.double().nan_to_num(), dtype, ROOM)
    assert grad_master.dtype == FP32 and not grad_master[1].any()


@gpu_only
def test_the_gradient_of_many_rows_has_the_bits_of_few(device):
    """With many, the weight is dequantized ahead of the product. These experts take two rounds of that."""
    weight = quantized_matrix(5, 8192, 4096, device=device)
    offsets = torch.tensor([0, 2, 2, 3, 5, 7], device=device)

    def gradient(count):
        rows = torch.zeros(count, 4096, device=device, dtype=BF16, requires_grad=True)
        y = moesaic.grouped_linear(rows, weight, offsets)
        return torch.autograd.grad(y, rows, upstream[:count])[0]

    upstream = normal(400, 8192, device=device, dtype=BF16)
    assert_same_bits(gradient(400), torch.nn.functional.pad(gradient(7), (0, 0, 0, 393)))


def test_rows_that_no_expert_owns_are_not_read(device):
    rows, weight = normal(4, 1024, device=device), quantized_matrix(2, 8, 1024, device=device)
    offsets, counts = torch.tensor([1, 3, 4], device=device), torch.tensor([1, 1], device=device)
    guarded = unreadable_except(rows, [1, 3])
    assert_same_bits(
        *(moesaic.grouped_linear(each, weight, offsets, counts=counts) for each in (guarded, rows))
    )
    stacked = (each.unflatten(0, (2, 2)) for each in (unreadable_except(rows, [0, 2]), rows))
    assert_same_bits(*(moesaic.grouped_linear(each, weight, counts=counts)[:, 0] for each in stacked))


@pytest.mark.parametrize("layout", ["row", "column", "tma"])
def test_rows_may_arrive_quantized(device, layout):
    rows, weight, counts, live, bias = padded_arguments(BF16, device)
    expected = moesaic.grouped_linear(rows[live], weight, offsets_of(counts), bias=bias)
    codes, scales = moesaic.quantize(rows[live], scale_layout=layout)
    packed = moesaic.grouped_linear(codes, weight, offsets_of(counts), bias=bias, scales=scales)
    codes, scales = moesaic.quantize(rows, scale_layout=layout, counts=counts)
    masked = moesaic.grouped_linear(codes, weight, counts=counts, bias=bias, scales=scales)
    assert_same_bits([packed, masked[live]], [expected] * 2)


def test_quantized_rows_give_the_master_and_the_bias_their_gradients(device):
    rows, weight, counts, live, bias = padded_arguments(FP32, device)
    codes, scales = moesaic.quantize(rows.flatten(0, 1), scale_layout="tma")
    leaves = weight.master.requires_grad_(), bias.requires_grad_()
    y = moesaic.grouped_linear(
        codes, weight, ROOM * torch.arange(6, device=device), counts=counts, bias=bias, scales=scales
    )
    grad_master, grad_bias = torch.autograd.grad(y, leaves, cotangent(y))
    grad = cotangent(y).double().view(len(LOADS), ROOM, -1) * live[..., None]
    assert_gradient(grad_master, grad.mT @ rounded(rows).nan_to_num(), BF16, ROOM, dequantizes=True)
    assert_gradient(grad_bias, grad.sum(1), FP32, ROOM)


@pytest.mark.parametrize("trained", ["x", "scales"])
@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_backward_raises_if_it_reaches_quantized_rows(device, trained, compiled):
    def product(x, factor):
        codes, scales = moesaic.quantize(x)
        return moesaic.grouped_linear(codes, weight, offsets, scales=scales * factor)

    weight, offsets = quantized_matrix(1, 8, 128, device=device), torch.tensor([0, 3], device=device)
    x, factor = normal(3, 128, device=device), torch.ones(1, device=device)
    expected = product(x, factor)
    (x if trained == "x" else factor).requires_grad_()
    y = (torch.compile(product, backend="aot_eager", fullgraph=True) if compiled else product)(x, factor)
    assert_same_bits(y, expected)
    with pytest.raises(RuntimeError, match=r"grouped_linear.*rows and scales has no gradient.*detach"):
        y.sum().backward()


def layer(tokens, hidden, intermediate, experts, top_k, dtype, device, **options):
    return {
        "x": uneven(tokens, hidden, device=device, dtype=dtype),
        "ids": distinct_ids(tokens, top_k, experts, device=device, dropped=0.1 * (tokens > 1)),
        "weights": uniform(tokens, top_k, device=device),
        "gate_up": quantized_matrix(experts, 2 * intermediate, hidden, device=device, dtype=dtype, **options),
        "down": quantized_matrix(experts, hidden, intermediate, device=device, dtype=dtype, **options),
    }


def composed(x, ids, weights, gate_up, down, limit=None):
    plan = moesaic.plan_dispatch(ids, len(gate_up[0] if isinstance(gate_up, tuple) else gate_up), align=4)
    hidden = moesaic.grouped_linear(moesaic.dispatch(x, plan), gate_up, plan.offsets)
    rows = moesaic.grouped_linear(moesaic.swiglu(hidden, limit=limit), down, plan.offsets)
    return moesaic.combine(rows, weights, plan)


# Tokens, hidden, intermediate, experts, top-k.
LAYERS = [(1, 128, 128, 4, 2), (7, 384, 256, 5, 3), (300, 256, 384, 3, 2), (4000, 512, 384, 3, 2)]


@pytest.mark.parametrize("shape", LAYERS, ids=str)
@pytest.mark.parametrize(
    ("limit", "pow2"), [(None, (False, False)), (0.7, (True, False)), (None, (False, True))], ids=str
)
def test_fused_equals_composed(device, dtype, shape, limit, pow2):
    arguments = layer(*shape, dtype, device) | {"limit": limit}
    for name, flag in zip(("gate_up", "down"), pow2, strict=True):
        arguments[name] = arguments[name]._replace(pow2=flag)
    assert_same_bits(moesaic.experts(**arguments), composed(**arguments))


@pytest.mark.parametrize(("plain", "hidden", "intermediate"), [("down", 256, 72), ("gate_up", 200, 128)])
def test_one_weight_may_be_plain_and_the_other_ragged(device, dtype, plain, hidden, intermediate):
    shapes = {"gate_up": (4, 2 * intermediate, hidden), "down": (4, hidden, intermediate)}
    arguments = layer(9, 128, 128, 4, 2, dtype, device) | {"x": normal(9, hidden, device=device, dtype=dtype)}
    for name, shape in shapes.items():
        arguments[name] = (matrix if name == plain else quantized_matrix)(*shape, device=device, dtype=dtype)
    assert_same_bits(moesaic.experts(**arguments), composed(**arguments))


def straight_through(x, ids, weights, gate_up, down, x_rounded):
    """The layer in float64, at the first product of the rounded x, with the gradient of the exact x."""
    first = torch.einsum("th,tknh->tkn", x, gate_up[ids])
    first = first + torch.einsum("th,tknh->tkn", x_rounded - x, gate_up[ids]).detach()
    gate, up = first.chunk(2, -1)
    rows = torch.einsum("tki,tkhi->tkh", torch.nn.functional.silu(gate) * up, down[ids])
    return (rows * (weights * (ids >= 0))[..., None]).sum(1)


def test_the_layer_and_its_gradients_match_float64(device, dtype):
    arguments = layer(11, 256, 128, 4, 2, dtype, device, master=True)
    x, ids, weights, gate_up, down = arguments.values()
    exact = [
        each.requires_grad_() for each in (x.double(), weights.double(), values_of(gate_up), values_of(down))
    ]
    exact_y = straight_through(exact[0], ids.long(), *exact[1:], rounded(x))
    leaves = [each.requires_grad_() for each in (x, weights, gate_up.master, down.master)]
    y = moesaic.experts(**arguments)
    # `straight_through` does not round the activation to e4m3, which errs by under 2^-4 of each value.
    assert (y - exact_y).norm() < 2**-4 * exact_y.norm()
    gradients = torch.autograd.grad(y, leaves, cotangent(y))
    for ours, theirs in zip(gradients, torch.autograd.grad(exact_y, exact, cotangent(exact_y)), strict=True):
        error = 8 * torch.finfo(dtype).eps + (sum_error(device, FP8, 128) if device == "cuda" else 0)
        assert_near(ours, theirs, absolute=error * peak(theirs))


def test_quantize_weight_makes_a_trained_weight_the_master_and_autocast_leaves_it_alone(device):
    x, weight = normal(5, 128, device=device), matrix(20, 128, device=device).requires_grad_()
    quantized = moesaic.quantize_weight(weight)
    assert (
        quantized.master is weight
        and not quantized.codes.requires_grad
        and not quantized.scales.requires_grad
    )
    with torch.autocast(device, BF16):
        y = moesaic.linear(x, quantized)
    assert y.dtype == BF16
    y.backward(cotangent(y))
    assert_gradient(weight.grad, cotangent(y).double().T @ x.bfloat16().double(), BF16, 5)


def test_unpicked_experts_are_not_read(device):
    arguments = layer(8, 128, 128, 4, 1, BF16, device)
    arguments["ids"][:, 0] = torch.tensor([0, 2, 2, 0, 2, 0, 2, 2], device=device)
    x = arguments["x"].requires_grad_()
    guarded = {
        name: QuantizedWeight(*(unreadable_except(part, [0, 2]) for part in arguments[name][:2]))
        for name in ("gate_up", "down")
    }
    results = [moesaic.experts(**given) for given in (arguments | guarded, arguments)]
    assert_same_bits(*[(y, *torch.autograd.grad(y, x, cotangent(y))) for y in results])


def test_codes_are_read_in_place_and_backward_keeps_only_the_first_product(device):
    arguments = layer(2, 1024, 512, 8, 2, BF16, device)
    inputs = [arguments["ids"], arguments["weights"], *arguments["gate_up"][:2], *arguments["down"][:2]]
    arguments["x"].requires_grad_()
    kept = saved_for_backward(lambda: moesaic.experts(**arguments))
    assert [each.shape for each in kept if not any(each is given for given in inputs)] == [(4, 1024)]
    largest = largest_allocation(device, lambda: moesaic.experts(**arguments).sum().backward())
    assert largest < arguments["down"].codes.nbytes / 2


def each_product(device):
    """(the name of a weight, a good one, a call that takes it)."""
    arguments, offsets = layer(3, 128, 128, 2, 1, BF16, device), torch.tensor([0, 1, 3], device=device)
    x, stack = arguments["x"], arguments["down"]
    codes, scales = moesaic.quantize(x)
    yield "weight", quantized_matrix(5, 128, device=device), lambda weight: moesaic.linear(x, weight)
    yield "weight", stack, lambda weight: moesaic.grouped_linear(x, weight, offsets)
    yield "weight", stack, lambda weight: moesaic.grouped_linear(codes, weight, offsets, scales=scales)
    for name in ("gate_up", "down"):
        yield name, arguments[name], lambda weight, name=name: moesaic.experts(**arguments | {name: weight})


WRONG = {
    "codes alone": (lambda w: w.codes, " must come with its scales"),
    "a plain tuple": (tuple, " must be a tensor or a QuantizedWeight, got tuple"),
    "no weight": (lambda w: None, " must be a tensor or a QuantizedWeight"),
    "no scales": (lambda w: w._replace(scales=None), ".scales must be a tensor"),
    "e5m2": (lambda w: w._replace(codes=w.codes.view(torch.float8_e5m2)), ".codes must be float8_e4m3fn"),
    "wide codes": (lambda w: w._replace(codes=w.codes.bfloat16()), ".codes must be float8_e4m3fn"),
    "ragged K": (lambda w: w._replace(codes=w.codes[..., :64]), ".codes must .* multiple of 128"),
    "bf16 scales": (lambda w: w._replace(scales=w.scales.bfloat16()), ".scales must be float32"),
    "smaller blocks": (
        lambda w: w._replace(scales=w.scales.repeat_interleave(2, -1)),
        ".scales must have shape",
    ),
    "another master": (lambda w: w._replace(master=w.scales), ".master must have shape"),
    "pow2 in master's place": (lambda w: QuantizedWeight(*w[:2], True), ".master must be a tensor"),
    "pow2 as text": (lambda w: w._replace(pow2="ue8m0"), ".pow2 must be True or False"),
    "trained codes": (
        lambda w: w._replace(codes=w.codes.clone().requires_grad_()),
        "_codes must not require grad",
    ),
    "trained scales": (
        lambda w: w._replace(scales=w.scales.clone().requires_grad_()),
        "_scales must not require grad",
    ),
}


@pytest.mark.parametrize("case", WRONG)
def test_a_bad_quantized_weight_is_refused_by_name(device, case):
    spoil, message = WRONG[case]
    for name, weight, call in each_product(device):
        call(weight)
        with pytest.raises((TypeError, ValueError), match=name + message):
            call(spoil(weight))


def test_quantized_rows_that_do_not_fit_are_refused(device):
    x, offsets = normal(3, 256, device=device), torch.tensor([0, 3], device=device)
    weight, (codes, scales) = quantized_matrix(1, 8, 256, device=device), moesaic.quantize(x)
    for rows, own_scales, own_weight, message in [
        (x, scales, weight, "rows must be float8_e4m3fn"),
        (*moesaic.quantize(x, dtype=torch.int8), weight, "rows must be float8_e4m3fn"),
        (*moesaic.quantize(x, 64), weight, "scales must have shape"),
        (*moesaic.quantize(x, scale_layout="packed"), weight, "scales must"),
        (codes, scales, matrix(1, 8, 256, device=device), "weight must be quantized"),
    ]:
        with pytest.raises(ValueError, match=message):
            moesaic.grouped_linear(rows, own_weight, offsets, scales=own_scales)


def test_a_plain_down_of_another_dtype_than_x_is_refused(device):
    arguments = layer(3, 128, 128, 2, 1, BF16, device) | {"down": matrix(2, 128, 128, device=device)}
    with pytest.raises(ValueError, match="down must be quantized, or bfloat16 like x"):
        moesaic.experts(**arguments)


def test_quantize_weight_refuses_what_is_no_weight(device):
    weight = matrix(4, 128, device=device)
    for wrong in (weight[0], weight.double(), weight.to(FP8), weight.to_sparse(), None):
        with pytest.raises((TypeError, ValueError), match="weight must"):
            moesaic.quantize_weight(wrong)
    with pytest.raises(TypeError, match="pow2"):
        moesaic.quantize_weight(weight, pow2="yes")


@gpu_only
@pytest.mark.large
def test_deepseek_weights_past_2_to_the_31_elements(device):
    """The last two of 76 experts, among all and alone."""
    arguments = experts_arguments(200, 7168, 2048, 2, 2, BF16, device)
    few, many = {}, {"ids": arguments["ids"] + 74}
    for name in ("gate_up", "down"):
        few[name] = reference.quantize_weight(arguments[name])
        many[name] = moesaic.quantize_weight(arguments[name].repeat(38, 1, 1))
        assert_same_bits([each[-2:] for each in many[name][:2]], list(few[name][:2]))
    alone, among = (evaluate(moesaic.experts, arguments | each, ["x", "weights"]) for each in (few, many))
    assert_same_bits(among, alone)

"""Dispatch plans, `dispatch`, `combine`, `update_bias`, and a MoE layer built from them."""

import math

import pytest
import torch
from support.calls import capture, evaluate, gpu_only, in_float64
from support.compare import assert_near, assert_same_bits, peak
from support.inputs import distinct_ids, integers, normal, uniform
from torch.nn import functional

import moesaic
from moesaic import reference


def random_plan(tokens, top_k, experts, device, align=4):
    ids = distinct_ids(tokens, top_k, experts, device=device, dropped=0.2)
    return moesaic.plan_dispatch(ids, experts, align=align)


@pytest.mark.parametrize("align", [1, 3, 128])
@pytest.mark.parametrize(
    ("tokens", "top_k", "experts"),
    [
        (0, 2, 8),
        (1, 1, 1),
        (1, 8, 256),
        (33, 2, 8),
        (129, 8, 60),
        (1025, 6, 384),
        (300, 64, 4096),
        (20011, 8, 256),
        (255, 8, 1024),
        (257, 8, 1025),
        (3000, 50, 896),
    ],
)
def test_plan_is_a_stable_sort(device, tokens, top_k, experts, align):
    even = integers(-1, experts, tokens, top_k, device=device)
    for ids in (even, even.int(), torch.full_like(even, experts - 1), torch.full_like(even, -1)):
        plan = moesaic.plan_dispatch(ids, experts, align=align)
        assert_same_bits(plan._asdict(), reference.plan_dispatch(ids, experts, align=align)._asdict())


def test_plan_of_a_worked_example(device):
    plan = moesaic.plan_dispatch(torch.tensor([[0, 2], [2, -1], [0, 1]], device=device), 3, align=2)
    assert plan.counts.tolist() == [2, 1, 2]
    assert plan.offsets.tolist() == [0, 2, 4, 6]
    assert plan.slots.tolist() == [[0, 4], [5, -1], [1, 2]]
    assert plan.picks.tolist() == [0, 4, 5, -1, 1, 2, -1, -1, -1, -1]


@pytest.mark.parametrize("width", [1, 7, 56, 1030])
@pytest.mark.parametrize(
    "moved", [torch.float8_e4m3fn, torch.int8, torch.bool, torch.bfloat16, torch.int32, torch.float64]
)
def test_dispatch_moves_any_dtype(device, moved, width):
    x, plan = normal(19, width, device=device, dtype=moved, std=20), random_plan(19, 3, 8, device)
    assert_same_bits(moesaic.dispatch(x, plan), reference.dispatch(x.float(), plan).to(moved))


SHAPES = [(1, 1, 1, 1), (23, 2, 8, 7), (23, 8, 64, 520), (5, 64, 128, 40), (9, 6, 16, 7168), (700, 3, 5, 33)]


@pytest.mark.parametrize(("tokens", "top_k", "experts", "width"), SHAPES)
def test_dispatch_and_its_gradient(device, dtype, tokens, top_k, experts, width):
    x = normal(tokens, width, device=device, dtype=dtype)
    arguments = {"x": x, "plan": random_plan(tokens, top_k, experts, device)}
    (rows,), gradients = evaluate(moesaic.dispatch, arguments, ["x"])
    (exact,), exact_gradients = evaluate(reference.dispatch, in_float64(arguments), ["x"])
    assert_same_bits(rows, exact.to(dtype))
    assert_near(gradients["x"], exact_gradients["x"])


@pytest.mark.parametrize("weighted", [True, False])
@pytest.mark.parametrize(("tokens", "top_k", "experts", "width"), SHAPES)
def test_combine_and_its_gradients_ignore_unused_rows(device, dtype, tokens, top_k, experts, width, weighted):
    plan = random_plan(tokens, top_k, experts, device)
    rows = normal(len(plan.picks), width, device=device, dtype=dtype)
    rows[plan.picks < 0] = math.nan
    weights = uniform(tokens, top_k, device=device) if weighted else None
    arguments, wrt = {"rows": rows, "weights": weights, "plan": plan}, ["rows", "weights"][: 1 + weighted]
    (y,), gradients = evaluate(moesaic.combine, arguments, wrt)
    (exact,), exact_gradients = evaluate(reference.combine, in_float64(arguments), wrt)
    assert y.dtype == dtype
    assert_near(y, exact, absolute=1e-6 * peak(exact))
    for name in wrt:
        assert_near(
            gradients[name], exact_gradients[name], absolute=2e-6 * peak(exact_gradients[name]), name=name
        )


@pytest.mark.parametrize(("tokens", "top_k", "experts"), [shape[:3] for shape in SHAPES])
def test_dispatch_weights_and_its_gradient(device, dtype, tokens, top_k, experts):
    weights = uniform(tokens, top_k, device=device).to(dtype)
    arguments = {"weights": weights, "plan": random_plan(tokens, top_k, experts, device)}
    results = (evaluate(each.dispatch_weights, arguments, ["weights"]) for each in (moesaic, reference))
    assert_same_bits(*results)


def test_nan_in_unused_rows_reaches_no_weight(device):
    weights, plan = uniform(5, 2, device=device).requires_grad_(), random_plan(5, 2, 4, device, align=16)
    rows = normal(len(plan.picks), 64, device=device).masked_fill_(plan.picks[:, None] < 0, math.nan)
    activations = moesaic.swiglu(rows, weights=moesaic.dispatch_weights(weights, plan))
    moesaic.combine(activations, None, plan).sum().backward()
    expected = reference.combine(reference.swiglu(rows.double()), weights, plan).sum()
    assert_near(weights.grad, *torch.autograd.grad(expected, weights), absolute=1e-5)


def test_dispatch_of_fp8_runs_and_its_backward_names_it(device):
    x = normal(4, 16, device=device, dtype=torch.float8_e4m3fn).requires_grad_()
    rows = moesaic.dispatch(x, random_plan(4, 2, 4, device))
    with pytest.raises(ValueError, match="dispatch"):
        rows.backward(torch.zeros_like(rows))


@pytest.mark.parametrize("experts", [1, 8, 257, 4096])
@pytest.mark.parametrize("count_dtype", [torch.int32, torch.int64])
def test_update_bias(device, experts, count_dtype):
    bias, counts = (
        normal(experts, 2, device=device),
        integers(0, 9, experts, device=device, dtype=count_dtype),
    )
    expected = bias.clone()
    reference.update_bias(expected[:, 0], counts, 1e-3)
    assert moesaic.update_bias(bias[:, 0], counts, 1e-3) is None
    assert_same_bits(bias, expected)


@pytest.mark.parametrize(("count_dtype", "mean"), [(torch.int32, 2**31 - 2), (torch.int64, 2**55)])
def test_update_bias_counts_exactly(device, count_dtype, mean):
    bias = torch.zeros(3, device=device)
    moesaic.update_bias(bias, torch.tensor([mean - 1, mean, mean + 1], device=device, dtype=count_dtype), 0.5)
    assert bias.tolist() == [0.5, 0.0, -0.5]


@pytest.mark.parametrize("narrow", [torch.bfloat16, torch.float16])
def test_a_bias_that_would_lose_the_update_is_refused(device, narrow):
    with pytest.raises(ValueError, match="bias"):
        moesaic.update_bias(
            torch.ones(2, device=device, dtype=narrow), torch.tensor([0, 1], device=device), 1e-3
        )


def test_autograd_notices_update_bias(device):
    bias = torch.zeros(2, device=device)
    product = (torch.ones(2, device=device, requires_grad=True) * bias).sum()
    moesaic.update_bias(bias, torch.tensor([0, 1], device=device), 0.1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


def check_update_bias_over_ranks(group, device):
    counts = integers(0, 50, group.size(), 16, device=device, dtype=torch.int32)
    own, bias, expected = counts[group.rank()].clone(), *torch.zeros(2, 16, device=device)
    moesaic.update_bias(bias, own, 0.25, group=group)
    reference.update_bias(expected, counts.sum(0), 0.25)
    assert_same_bits((bias, own), (expected, counts[group.rank()]))

    first = group.rank() == 0
    faults = [("counts", own - 60 * first, 0.25)]
    if group.size() > 1:
        faults += [("rate", own, rate) for rate in (0.25 + first, torch.tensor(0.25 + first, device=device))]
    moesaic.update_bias(bias, own, 0.1 if first else torch.tensor(0.1, device=device), group=group)
    assert bias.isfinite().all()
    for name, given, rate in faults:
        if device == "cpu":
            with pytest.raises(ValueError, match=name):
                moesaic.update_bias(bias, given, rate, group=group)
        else:
            moesaic.update_bias(spoiled := bias.clone(), given, rate, group=group)
            assert spoiled.isnan().all(), name


@pytest.mark.slow
def test_update_bias_sums_counts_over_ranks(ranks):
    ranks.run(check_update_bias_over_ranks)


def moe_layer(x, logits, experts):
    weights, ids = moesaic.route(logits, 2)
    plan = moesaic.plan_dispatch(ids, len(experts), align=16)
    rows = functional.grouped_mm(moesaic.dispatch(x, plan), experts.mT, offs=plan.offsets[1:])
    return moesaic.combine(rows, weights, plan)


def check_against_expert_loop(y, x, logits, experts):
    weights, ids = reference.route(logits.double(), 2)
    exact = sum(
        (weights * (ids == index)).sum(-1, keepdim=True) * (x.double() @ expert.double().T)
        for index, expert in enumerate(experts)
    )
    assert_near(y, exact, absolute=2**-8 * peak(exact))  # The matmul rounds each row to bf16.


def moe_inputs(device):
    x, experts = (normal(*shape, device=device, dtype=torch.bfloat16) for shape in [(50, 64), (8, 32, 64)])
    return x, normal(50, 8, device=device), experts


def test_moe_layer_equals_a_loop_over_experts(device):
    inputs = moe_inputs(device)
    check_against_expert_loop(moe_layer(*inputs), *inputs)


@gpu_only
def test_moe_layer_replays_as_the_routing_changes(device):
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("PyTorch's grouped matmul waits for the device before Hopper")
    x, logits, experts = moe_inputs(device)
    graph, y = capture(lambda: moe_layer(x, logits, experts))
    for skew in (0, 1, 100):
        logits.copy_(normal(50, 8, device=device) + skew * normal(8, device=device))
        graph.replay()
        check_against_expert_loop(y, x, logits, experts)

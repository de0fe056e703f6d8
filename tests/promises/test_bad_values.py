"""A bad value inside a tensor is loud: ValueError on the CPU, and NaN for what it touches on CUDA."""

import math
from functools import partial

import pytest
import torch
from support.calls import evaluate, gpu_only
from support.compare import assert_same_bits
from support.inputs import normal, uniform

import moesaic
from moesaic import reference


def loud(device, name, call):
    """What `call` gives on CUDA, where it must not wait for the device. On the CPU it must refuse `name`."""
    if device == "cpu":
        with pytest.raises(ValueError, match=name):
            call()
        return None
    torch.cuda.set_sync_debug_mode("error")
    try:
        return call()
    finally:
        torch.cuda.set_sync_debug_mode("default")


def assert_nan_rows(result, expected):
    if result is not None:
        rows = result.float().reshape(len(result), -1)
        assert (
            rows.isnan().all(-1).tolist() == rows.isnan().any(-1).tolist() == [bool(row) for row in expected]
        )


def test_a_plan_for_too_few_experts(device):
    x, (weights, ids) = torch.ones(64, 8, device=device), moesaic.route(normal(64, 16, device=device), 2)

    def layer():
        plan = moesaic.plan_dispatch(ids, 8)
        return moesaic.combine(moesaic.dispatch(x, plan), weights, plan)

    assert_nan_rows(loud(device, "ids", layer), (ids >= 8).any(-1))


@pytest.mark.parametrize("bad", [4, -2, -7, 2**32 + 1])
def test_a_bad_pick_gets_slot_minus_two(device, bad):
    ids = torch.tensor([[1, bad, -1]], device=device)
    if plan := loud(device, "ids", lambda: moesaic.plan_dispatch(ids, 4)):
        assert (plan.slots.tolist(), plan.counts.tolist()) == ([[0, -2, -1]], [0, 1, 0, 0])


@pytest.mark.parametrize("experts", [8, 896])
@pytest.mark.parametrize("bad", [4096, -2, 2**32 + 1])
def test_a_bad_given_id(device, experts, bad):
    logits, ids = normal(2, experts, device=device), torch.tensor([[3, -1], [3, bad]], device=device)
    arguments = {"logits": logits, "top_k": 2, "ids": ids}
    if result := loud(device, "ids", lambda: evaluate(moesaic.route, arguments, ["logits"])):
        (weights, picked), gradients = result
        assert_nan_rows(weights, [0, 1])
        assert picked.tolist() == [[3, -1], [3, -2]]
        assert gradients["logits"].isnan().any(-1).tolist() == [False, True]
    assert_nan_rows(loud(device, "ids", lambda: moesaic.balance_loss(logits, 2, ids=ids)[None]), [1])


CORRUPTIONS = {
    "slot-out-of-range": lambda plan: plan.slots[1].fill_(2**30),
    "negative-slot": lambda plan: plan.slots[1].fill_(-5),
    "pick-out-of-range": lambda plan: plan.picks[1].fill_(2**30),
    "slot-of-another-pick": lambda plan: plan.slots[1].fill_(2),
    "pick-of-another-slot": lambda plan: plan.picks[1].fill_(2),
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_a_corrupt_plan(device, dtype, corruption):
    """Token t has row t, and the link between token 1 and row 1 is broken."""
    plan = moesaic.plan_dispatch(torch.arange(3, device=device)[:, None], 3)
    CORRUPTIONS[corruption](plan)
    x, weights = normal(3, 40, device=device, dtype=dtype), uniform(3, 1, device=device)
    calls = [
        (moesaic.dispatch, {"x": x}),
        (moesaic.dispatch_weights, {"weights": weights}),
        (moesaic.combine, {"rows": x, "weights": weights}),
    ]
    for function, inputs in calls:
        if result := loud(device, "plan", partial(evaluate, function, inputs | {"plan": plan}, inputs)):
            for tensor in (*result[0], *result[1].values()):
                assert_nan_rows(tensor, [0, 1, 0])


WITH_COUNTS = {
    "quantize": lambda x, counts: moesaic.quantize(x, counts=counts)[1],
    "swiglu_quantize": lambda x, counts: moesaic.swiglu_quantize(x, counts=counts, scale_layout="tma")[1],
    "packed": lambda x, counts: moesaic.dequantize(
        *moesaic.quantize(x, counts=counts, scale_layout="packed")
    ),
    "dequantize": lambda x, counts: moesaic.dequantize(*moesaic.quantize(x), counts=counts),
    "swiglu": lambda x, counts: moesaic.swiglu(x, counts=counts),
    "swiglu-backward": lambda x, counts: evaluate(moesaic.swiglu, {"x": x, "counts": counts}, ["x"])[1]["x"],
}


@pytest.mark.parametrize("bad", [4, -1, 2**32])
@pytest.mark.parametrize("name", WITH_COUNTS)
def test_a_count_out_of_range(device, name, bad):
    x, counts = (
        normal(3, 3, 512, device=device, dtype=torch.bfloat16),
        torch.tensor([3, bad, 3], device=device),
    )
    assert_nan_rows(loud(device, "counts", lambda: WITH_COUNTS[name](x, counts)), [0, 1, 0])


def test_a_negative_load(device):
    bias, counts = torch.zeros(3, device=device), torch.tensor([3, -1, 5], device=device)
    loud(device, "counts", lambda: moesaic.update_bias(bias, counts, 0.1))
    assert bias.isnan().all() if device == "cuda" else not bias.any()


@pytest.mark.parametrize("padding", [-1e4, -math.inf, math.inf, math.nan])
def test_an_additive_or_broken_mask(device, padding):
    logits, mask = normal(3, 8, device=device), torch.tensor([0, 0, padding], device=device)
    assert_nan_rows(loud(device, "mask", lambda: moesaic.balance_loss(logits, 2, mask=mask)[None]), [1])
    assert_nan_rows(loud(device, "mask", lambda: moesaic.z_loss(logits, mask=mask)[None]), [1])
    assert_nan_rows(loud(device, "mask", lambda: moesaic.route(logits, 2, mask=mask)[0]), [0, 0, 1])


def test_an_id_kept_twice(device):
    logits, kept = normal(2, 8, device=device), torch.tensor([[3, 4, 5], [3, 3, 3]], device=device)
    assert_nan_rows(loud(device, "kept", lambda: moesaic.log_probs(logits, kept[:, 0], kept=kept)), [0, 1])


@pytest.mark.parametrize(("written", "read"), [(128, 64), (64, 128), (256, 64)])
def test_packed_scales_read_with_another_group_size(device, written, read):
    packed = moesaic.quantize(normal(2, 256, device=device), written, scale_layout="packed")
    assert_nan_rows(loud(device, "group_size", lambda: moesaic.dequantize(*packed, read)), [1, 1])


@pytest.mark.parametrize("module", [moesaic, reference], ids=["kernel", "reference"])
@pytest.mark.parametrize("groups", [{}, {"num_groups": 3, "top_groups": 2}])
@pytest.mark.parametrize(
    ("score", "bad"),
    [("softmax", math.inf), *((score, math.nan) for score in ("softmax", "sigmoid", "sqrt_softplus"))],
)
def test_a_faulty_logit_gives_nan_weights_and_usable_ids(device, module, groups, score, bad):
    """NaN in data is not refused on either device. It shows in the result."""
    logits = torch.tensor([[0, 0, 5, 4, 1, 2], [0, 0, 5, 4, 1, bad]], device=device)
    for bias in (None, torch.zeros(6, device=device)):
        weights, ids = module.route(logits, 2, score=score, bias=bias, **groups)
        assert weights.isnan().any(-1).tolist() == [False, True] and not (weights[1] > 0).any()
        assert len(set(ids[1].tolist()) & set(range(6))) == 2


def test_nan_in_the_bias_gives_nan_weights(device):
    bias = torch.tensor([0, math.nan, 0, 0], device=device)
    assert moesaic.route(normal(3, 4, device=device), 2, bias=bias)[0].isnan().all()


@gpu_only
def test_a_corrupt_plan_gives_the_same_bits_on_every_call(device):
    plan = moesaic.plan_dispatch(torch.randint(8, (4000, 2), device=device), 8)
    plan.slots.remainder_(7)
    x = normal(4000, 64, device=device)
    first = moesaic.dispatch(x, plan)
    for _ in range(5):
        assert_same_bits(moesaic.dispatch(x, plan), first)

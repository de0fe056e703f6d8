"""`nn.MoE`."""

import copy
import math
import pickle

import pytest
import torch
from support.calls import cotangent
from support.compare import assert_near, assert_same_bits, peak
from support.inputs import distinct_ids, normal
from torch.utils.checkpoint import checkpoint

import moesaic
from moesaic import reference
from moesaic.nn import MoE

BF16 = torch.bfloat16
OPTIONS = {"score": "sigmoid", "num_groups": 4, "top_groups": 2, "scale": 2.5}


def make(device, **more):
    return MoE(
        40, 24, 8, 3, **{"shared_size": 17, "limit": 1.5, "bias": True} | OPTIONS | more, device=device
    )


def plain(weight, x, bias, mask=None, ids=None):
    logits = x @ weight["router.weight"].T
    weights, ids = reference.route(logits, 3, bias=bias, mask=mask, ids=ids, **OPTIONS)
    y = reference.experts(x, ids, weights, weight["gate_up_proj"], weight["down_proj"], limit=1.5)
    if "shared_down_proj" in weight:
        y = (
            y
            + reference.swiglu(x @ weight["shared_gate_up_proj"].T, limit=1.5) @ weight["shared_down_proj"].T
        )
    return y, logits


def gradients(outputs, leaves):
    return torch.autograd.grad(outputs, list(leaves), [cotangent(each) for each in outputs])


@pytest.mark.parametrize("shared_size", [0, 17])
@pytest.mark.parametrize("given", ["nothing", "mask", "ids"])
def test_values_and_gradients_match_float64(device, shared_size, given):
    moe, x = make(device, shared_size=shared_size), normal(2, 9, 40, device=device).requires_grad_()
    moe.router.bias.normal_(std=0.1)
    extras = {
        "mask": torch.rand(2, 9, device=device) < 0.7,
        "ids": distinct_ids(18, 3, 8, device=device).view(2, 9, 3),
    }
    extras = {name: value for name, value in extras.items() if name == given}
    wide = {name: each.detach().double().requires_grad_() for name, each in moe.named_parameters()}
    wide_x = x.detach().double().requires_grad_()
    ours, exact = moe(x, **extras), plain(wide, wide_x, moe.router.bias, **extras)
    ours += gradients(ours, [x, *moe.parameters()])
    exact += gradients(exact, [wide_x, *wide.values()])
    for actual, expected in zip(ours, exact, strict=True):
        assert_near(actual, expected, absolute=1e-5 * peak(expected))


def test_a_token_has_the_same_bits_in_any_batch(device, dtype):
    moe, x = (
        MoE(1000, 24, 8, 3, shared_size=17, dtype=dtype, device=device),
        normal(300, 1000, device=device, dtype=dtype),
    )
    whole = moe(x)
    for tokens in (slice(7, 8), slice(3, 20)):
        assert_same_bits(moe(x[tokens]), [each[tokens] for each in whole])


def test_autocast_narrows_the_experts_and_not_the_gate(device):
    moe, x = make(device), normal(9, 40, device=device)
    with torch.autocast(device, BF16):
        y, logits = moe(x)
    wide_y, wide_logits = moe(x)
    assert y.dtype == BF16
    assert_same_bits(logits, wide_logits)
    assert_near(y, wide_y, absolute=0.03 * peak(wide_y))
    assert {each.dtype for each in gradients([y], moe.parameters())} == {torch.float32}


@pytest.mark.parametrize("wrapper", ["checkpoint", pytest.param("compile", marks=pytest.mark.slow)])
def test_wrappers_change_no_bit_and_count_once(device, wrapper):
    moe, x = make(device), normal(9, 40, device=device)
    other = copy.deepcopy(moe)
    if wrapper == "compile":
        outputs = torch.compile(other, backend="aot_eager", fullgraph=True, dynamic=True)(x)
    else:
        outputs = checkpoint(other, x, use_reentrant=False)
    expected = moe(x)
    assert_same_bits(outputs, expected)
    assert_same_bits(gradients(outputs, other.parameters()), gradients(expected, moe.parameters()))
    assert_same_bits(other.router.counts, moe.router.counts)


@pytest.mark.slow
def test_inductor_compiles_a_norm_and_a_layer(device):
    def block(x, weight):
        return moe(moesaic.rms_norm(x, weight))

    moe, x = make(device), normal(9, 40, device=device).requires_grad_()
    weight = normal(40, device=device).requires_grad_()
    compiled = torch.compile(block, fullgraph=True, dynamic=True, options={"compile_threads": 1})
    outputs = [function(x, weight) for function in (compiled, block)]
    assert_same_bits(*outputs)
    for actual, eager in zip(
        *(gradients(each, [x, weight, *moe.parameters()]) for each in outputs), strict=True
    ):
        assert_near(actual, eager, absolute=1e-5 * peak(eager))  # Gradients meet in another order.


def test_state_dicts_pickles_and_the_meta_device(device):
    moe, x = make(device), normal(9, 40, device=device)
    names = {"router.weight", "router.bias", "gate_up_proj", "down_proj"}
    assert set(make(device, shared_size=0).state_dict()) == names
    assert set(moe.state_dict()) == names | {"shared_gate_up_proj", "shared_down_proj"}
    loaded = make("meta").to_empty(device=device)
    loaded.load_state_dict(moe.state_dict())
    assert_same_bits([loaded(x), pickle.loads(pickle.dumps(moe))(x)], [moe(x)] * 2)
    assert [each.shape for each in make("meta")(x.to("meta"))] == [(9, 40), (9, 8)]


@pytest.mark.parametrize(
    "wrong",
    [
        {"hidden_size": 0},
        {"intermediate_size": -1},
        {"intermediate_size": 2.5},
        {"num_experts": 0},
        {"top_k": 9},
        {"shared_size": -1},
        {"limit": math.nan},
        {"score": "tanh"},
        {"capacity": 2},
    ],
)
def test_a_wrong_layer_is_refused_when_it_is_made(wrong):
    with pytest.raises((ValueError, TypeError), match=next(iter(wrong))):
        MoE(**{"hidden_size": 8, "intermediate_size": 8, "num_experts": 8, "top_k": 2} | wrong)

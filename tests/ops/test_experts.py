"""`experts`."""

import math

import pytest
import torch
from support.calls import evaluate, gpu_only, in_float64
from support.compare import assert_near, assert_same_bits, peak
from support.inputs import experts_arguments
from support.memory import largest_allocation, saved_for_backward, unreadable_except

import moesaic
from moesaic import reference

BF16 = torch.bfloat16
FLOATING = ("x", "weights", "gate_up", "down")

# Tokens, hidden, intermediate, experts, top-k.
SHAPES = [(1, 1, 1, 1, 1), (1, 96, 96, 8, 2), (7, 33, 17, 5, 5), (131, 200, 72, 16, 3), (500, 65, 300, 2, 1)]
# On Hopper: pairs of blocks that share the weights or the rows, and many experts with few rows.
SHAPES += [(4000, 520, 392, 3, 2), (40, 136, 200, 300, 8)]


def composed(x, ids, weights, gate_up, down, limit=None, align=1):
    plan = moesaic.plan_dispatch(ids, len(down), align=align)
    hidden = moesaic.grouped_linear(moesaic.dispatch(x, plan), gate_up, plan.offsets)
    rows = moesaic.grouped_linear(moesaic.swiglu(hidden, limit=limit), down, plan.offsets)
    return moesaic.combine(rows, weights, plan)


def results(function, arguments, wrt=FLOATING):
    (y,), gradients = evaluate(function, arguments, wrt)
    return {"y": y, **gradients}


@pytest.mark.parametrize("shape", SHAPES[1:], ids=str)
@pytest.mark.parametrize("limit", [None, 1.0])
def test_the_error_against_float64_is_at_most_twice_pytorchs(device, dtype, shape, limit):
    arguments = experts_arguments(*shape, dtype, device, dropped=0.1 * (shape[0] > 1)) | {"limit": limit}
    exact = results(reference.experts, in_float64(arguments))
    ours, theirs = (results(function, arguments) for function in (moesaic.experts, reference.experts))
    for name in exact:
        assert ours[name].dtype == theirs[name].dtype
        if exact[name].numel() > 30:  # The errors of fewer values are too much a matter of luck.
            assert (ours[name] - exact[name]).norm() <= 2 * (theirs[name] - exact[name]).norm(), name
        # Rounding can carry a value across the limit, where the gradient jumps.
        if limit is None or dtype == torch.float32:
            assert_near(ours[name], exact[name], absolute=8 * torch.finfo(dtype).eps * peak(exact[name]))


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("limit", [None, 0.7])
@pytest.mark.parametrize("align", [1, 16])
def test_fused_equals_composed(device, dtype, shape, limit, align):
    arguments = experts_arguments(*shape, dtype, device, dropped=0.1) | {"limit": limit}
    assert_same_bits(moesaic.experts(**arguments), composed(**arguments, align=align))


@pytest.mark.parametrize("narrow", [("x",), ("weights",), ("gate_up", "down")], ids=str)
def test_mixed_dtypes(device, narrow):
    arguments = experts_arguments(9, 40, 24, 4, 2, torch.float32, device)
    arguments |= {name: arguments[name].to(BF16) for name in narrow}
    ours, exact = results(moesaic.experts, arguments), results(reference.experts, in_float64(arguments))
    assert_same_bits(ours["y"], composed(**arguments))
    for name in exact:
        assert ours[name].dtype == (BF16 if name in narrow else torch.float32)
        assert_near(ours[name], exact[name], absolute=1e-6 * peak(exact[name]), name=name)


@pytest.mark.parametrize("shape", [(3, 0, 4, 2, 1), (3, 4, 0, 2, 1), (3, 4, 4, 2, 0)], ids=str)
def test_empty_sizes_give_zeros(device, shape):
    ours = list(results(moesaic.experts, experts_arguments(*shape, BF16, device)).values())
    assert not any(each.any() for each in ours)


def test_an_expert_may_be_picked_twice(device):
    arguments = experts_arguments(9, 40, 24, 4, 2, torch.float32, device)
    arguments["ids"][:] = 2
    ours, exact = results(moesaic.experts, arguments), results(reference.experts, in_float64(arguments))
    for name in exact:
        assert_near(ours[name], exact[name], absolute=1e-6 * peak(exact[name]), name=name)


@pytest.mark.parametrize("load", ["random", "all on its experts", "none on its experts"])
def test_a_token_has_the_same_bits_alone_and_among_32768(device, dtype, load):
    arguments, token = experts_arguments(32768, 72, 40, 8, 2, dtype, device), slice(20011, 20012)
    if load != "random":
        arguments["ids"][:] = torch.tensor([5, 1] if load == "all on its experts" else [0, 7])
    arguments["ids"][token] = torch.tensor([1, 5])
    alone = arguments | {name: arguments[name][token] for name in ("x", "ids", "weights")}
    assert_same_bits(moesaic.experts(**alone), moesaic.experts(**arguments)[token])


def test_a_tile_does_not_run_into_the_next_token(device, dtype):
    arguments = experts_arguments(2, 96, 96, 2, 2, dtype, device)
    clean = results(moesaic.experts, arguments)
    arguments["x"][1] = math.nan
    faulty = results(moesaic.experts, arguments)
    for name in ("y", "x", "weights"):
        assert_same_bits(faulty[name][0], clean[name][0], name)
    assert faulty["y"][1].isnan().all()


def test_dropped_picks_and_masked_padding_reach_nothing(device, dtype):
    arguments = experts_arguments(20, 40, 24, 4, 2, dtype, device, dropped=0.3)
    arguments["ids"][::4] = -1
    clean = results(moesaic.experts, arguments)
    arguments["x"][::4] = arguments["weights"][arguments["ids"] < 0] = math.nan
    assert_same_bits(results(moesaic.experts, arguments), clean)
    assert not clean["y"][::4].any() and not clean["weights"][arguments["ids"] < 0].any()


def test_unpicked_experts_are_not_read_and_get_exact_zeros(device, dtype):
    arguments = experts_arguments(8, 96, 96, 4, 1, dtype, device)
    arguments["ids"][:, 0] = torch.tensor([0, 2, 2, 0, 2, 0, 2, 2])
    guarded = {name: unreadable_except(arguments[name], [0, 2]) for name in ("gate_up", "down")}
    ours = results(moesaic.experts, arguments | guarded)
    assert_same_bits(ours, results(moesaic.experts, arguments))
    for name in guarded:
        assert_same_bits(ours[name][1::2], torch.zeros_like(ours[name][1::2]), name)
        assert ours[name][0].any() and ours[name][2].any()


def test_weights_2_to_the_31_elements_apart(device):
    arguments = experts_arguments(2, 40, 24, 2, 1, BF16, device)
    arguments["ids"][:, 0] = torch.tensor([1, 0])
    far = {name: unreadable_except(arguments[name], [0, 1], 2**31 + 4096) for name in ("gate_up", "down")}
    assert_same_bits(results(moesaic.experts, arguments | far), results(moesaic.experts, arguments))


def kept_bytes(arguments, trained):
    """What backward holds beyond the inputs, and whether it holds x."""
    arguments = arguments | {name: arguments[name].detach().requires_grad_() for name in trained}
    kept = {each.data_ptr(): each.nbytes for each in saved_for_backward(lambda: moesaic.experts(**arguments))}
    inputs = {each.data_ptr() for each in arguments.values()}
    return sum(size for place, size in kept.items() if place not in inputs), arguments["x"].data_ptr() in kept


def test_backward_keeps_only_the_first_product(device):
    arguments = experts_arguments(64, 128, 48, 8, 4, BF16, device)
    first_product = 64 * 4 * 2 * 48 * 2
    assert kept_bytes(arguments, FLOATING) == (first_product, True)
    assert kept_bytes(arguments, ["x", "weights"]) == (first_product, False)


def test_frozen_and_transposed_weights_cost_no_memory(device):
    arguments = experts_arguments(2, 1024, 512, 8, 2, BF16, device)
    arguments["down"] = arguments["down"].mT.contiguous().mT
    largest = largest_allocation(device, lambda: results(moesaic.experts, arguments, ["x", "weights"]))
    assert largest < arguments["down"].nbytes / 2


@pytest.mark.parametrize("bad", [-2, 4, 2**32])
def test_a_bad_id_is_refused_or_gives_its_token_nan(device, bad):
    arguments = experts_arguments(3, 8, 8, 4, 2, BF16, device)
    arguments["ids"] = arguments["ids"].long()
    arguments["ids"][1, 0] = bad
    if device == "cpu":
        with pytest.raises(ValueError, match="experts: ids"):
            moesaic.experts(**arguments)
        return
    ours = results(moesaic.experts, arguments)
    for name in ("y", "x", "weights"):
        assert ours[name].isnan().any(-1).tolist() == [False, True, False], name


@pytest.mark.parametrize("wrt", [("x",), ("weights",), ("gate_up",), ("down",), ("x", "down")], ids=str)
def test_each_gradient_is_the_same_without_the_others(device, dtype, wrt):
    arguments = experts_arguments(70, 72, 136, 4, 2, dtype, device, dropped=0.2) | {"limit": 1.3}
    every = results(moesaic.experts, arguments)
    assert_same_bits(results(moesaic.experts, arguments, wrt), {name: every[name] for name in ("y", *wrt)})


def test_the_alignment_of_the_weights_changes_no_bit(device, dtype):
    """On Hopper it decides which kernel multiplies, and so whether SwiGLU is fused."""
    arguments = experts_arguments(70, 72, 264, 4, 2, dtype, device, dropped=0.2)
    shifted = {
        name: torch.nn.functional.pad(arguments[name], (1, 0))[..., 1:] for name in ("gate_up", "down")
    }
    assert_same_bits(results(moesaic.experts, arguments | shifted), results(moesaic.experts, arguments))


@gpu_only
@pytest.mark.parametrize("tokens", [1, 300])
def test_a_captured_layer_follows_its_routing(device, tokens):
    arguments, later = (
        experts_arguments(tokens, 136, 72, 16, 4, BF16, device, dropped) for dropped in (0, 0.3)
    )
    moesaic.experts(**arguments)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = moesaic.experts(**arguments)
    for name, value in later.items():
        arguments[name].copy_(value)
    graph.replay()
    assert_same_bits(y, composed(**later))


def test_weights_that_do_not_fit_each_other_are_refused(device):
    arguments = experts_arguments(3, 8, 4, 4, 2, BF16, device)
    gate_up, down = arguments["gate_up"], arguments["down"]
    for name, wrong in [("down", down.mT), ("down", down.float()), ("gate_up", gate_up[:, 1:])]:
        with pytest.raises(ValueError, match=f"experts: {name}"):
            moesaic.experts(**arguments | {name: wrong})


@gpu_only
@pytest.mark.large
def test_rows_past_2_to_the_31_elements(device):
    """The last tokens own the last rows, and only they get a gradient from above."""
    tokens, hidden = 2**31 // (8 * 4096) + 300, 4096
    arguments = experts_arguments(300, hidden, 64, 9, 8, BF16, device)
    arguments["ids"][:] = 8
    alone = evaluate(moesaic.experts, arguments, FLOATING, lambda y, _: arguments["x"])

    def after_others(tail, value):
        return torch.cat([tail.new_full((tokens - 300, tail.shape[1]), value), tail])

    whole = {name: after_others(arguments[name], 1) for name in ("x", "ids", "weights")}
    (y,), gradients = evaluate(
        moesaic.experts, arguments | whole, FLOATING, lambda y, _: after_others(arguments["x"], 0)
    )
    tails = {name: each[-300:] if name in whole else each for name, each in gradients.items()}
    assert_same_bits(([y[-300:]], tails), alone)

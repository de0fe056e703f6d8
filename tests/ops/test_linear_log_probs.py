"""`linear_log_probs`."""

import gc
import math
import subprocess
import sys
import weakref
from unittest import mock

import pytest
import torch
from support.calls import capture, evaluate, gpu_only
from support.compare import assert_near, assert_same_bits, peak
from support.inputs import integers, matrix, normal, uniform
from support.memory import peak_allocated, saved_for_backward

import moesaic
from moesaic._ops import head_passes

BF16, FP32 = torch.bfloat16, torch.float32
TRAINED = ("hidden", "weight", "bias")
# Three slices, the last of them odd.
VOCAB = 9001

OPTIONS = {
    "plain": {},
    "top-k": {"top_k": 30, "temperature": 0.7},
    "top-k lowest": {"top_k": 300, "ties": "lowest", "keep_target": True},
    "top-p": {"top_p": 0.9, "entropy": "filtered"},
    "top-p lowest": {"top_p": 0.5, "ties": "lowest", "entropy": "full"},
    "greedy": {"temperature": 0.0, "ties": "lowest", "keep_target": True},
    "joint": {"top_k": 700, "top_p": 0.6, "min_p": 0.001, "order": "joint"},
    "padded": {"top_p": 0.7, "vocab_size": 8100},
    "scaled": {"transform": lambda z: z / 6, "top_p": 0.8, "entropy": "filtered"},
    "capped": {"transform": lambda z: (z / 3).tanh() * 3, "top_k": 50, "keep_target": True},
    "in place and widened": {"transform": lambda z: z.mul_(0.5).float(), "min_p": 0.01},
    "fp32 logits": {"out_dtype": FP32, "top_p": 0.9},
}


def unfused(hidden, weight, targets, bias=None, out_dtype=None, transform=None, entropy=None, **options):
    logits = moesaic.linear(hidden, weight, bias, out_dtype=out_dtype)
    logits = logits if transform is None else transform(logits)
    if entropy is None:
        return moesaic.log_probs(logits, targets, **options)
    return moesaic.log_probs_and_entropy(logits, targets, entropy=entropy, **options)


def head(tokens, dtype, device, tied=False):
    """With `tied`, only 5 rows of the weight differ, so each threshold has ties in every slice."""
    weight, bias = (
        2 * matrix(VOCAB, 24, device=device, dtype=dtype),
        normal(VOCAB, device=device, dtype=dtype),
    )
    if tied:
        weight, bias = (each[torch.arange(VOCAB, device=device) % 5] for each in (weight, bias))
    hidden = normal(*tokens, 24, device=device, dtype=dtype)
    targets = moesaic.sample(moesaic.linear(hidden, weight, bias)[..., :8000], top_p=0.3)[0]
    targets.view(-1)[2::7] = -100
    return {"hidden": hidden, "weight": weight, "targets": targets, "bias": bias}


def assert_same_results(fused, expected, weight, columns=slice(None)):
    assert_same_bits(fused[0], expected[0])
    # These are summed over the same tokens in the same order, so a misplaced tie cannot hide.
    assert expected[1]["weight"].any()
    assert_same_bits(fused[1]["bias"], expected[1]["bias"][columns], "bias")
    gradient = expected[1]["weight"][columns]
    if gradient.is_cuda:  # cuBLAS may add in another order, and so round the other way.
        slack = torch.finfo(gradient.dtype).eps
        assert_near(
            fused[1]["weight"], gradient, relative=slack, absolute=1e-6 * peak(gradient), name="weight"
        )
    else:
        assert_same_bits(fused[1]["weight"], gradient, "weight")
    # This is a difference of two means of the weight's rows, summed in another order and then rounded. The
    # errors of equal terms do not cancel, and a term passes through over a hundred fp32 additions.
    gradient = expected[1]["hidden"]
    slack = torch.finfo(gradient.dtype).eps
    assert_near(fused[1]["hidden"], gradient, relative=slack, absolute=1e-5 * peak(weight), name="hidden")


def check_against_unfused(arguments):
    fused, expected = (evaluate(each, arguments, TRAINED) for each in (moesaic.linear_log_probs, unfused))
    hidden = arguments["hidden"]
    if not hidden.is_cuda or arguments.get("out_dtype", hidden.dtype) == hidden.dtype:
        return assert_same_results(fused, expected, arguments["weight"])
    # There the gradient of fp32 logits is rounded to the operands' dtype.
    assert_same_bits(fused[0], expected[0])
    for name, gradient in expected[1].items():
        scale = peak(arguments["weight"] if name == "hidden" else gradient)
        assert_near(fused[1][name], gradient, absolute=2 * torch.finfo(hidden.dtype).eps * scale, name=name)


def chunks_of(logits):
    return mock.patch.object(head_passes, "_limits", lambda *_: head_passes._Limits(logits, 4096))


@pytest.fixture
def chunks_of_five():
    with chunks_of(5 * VOCAB):
        yield


@pytest.mark.parametrize("case", OPTIONS)
@pytest.mark.parametrize("tied", [False, True])
def test_has_the_bits_of_the_unfused_form(device, dtype, case, tied, chunks_of_five):
    check_against_unfused(head((3, 6), dtype, device, tied) | OPTIONS[case])


@pytest.mark.parametrize("case", OPTIONS)
@pytest.mark.parametrize("trained", [TRAINED, ("hidden", "bias")], ids=["all", "frozen"])
def test_few_tokens_take_several_slices_at_once_for_the_same_bits(device, dtype, case, trained):
    def in_spans_of(slices):
        limits, gradient = head_passes._Limits(12 * 18 * 1024 * slices, 1024), head_passes._Slices.gradient
        with (
            mock.patch.object(head_passes, "_limits", lambda *_: limits),
            mock.patch.object(head_passes._Slices, "gradient", autospec=True, side_effect=gradient) as spy,
        ):
            return evaluate(moesaic.linear_log_probs, arguments, trained), spy.call_count

    arguments = head((3, 6), dtype, device, tied=True) | OPTIONS[case]
    (expected, slices), (result, spans) = in_spans_of(1), in_spans_of(3)
    joins = "weight" not in trained or (device == "cuda" and dtype != FP32)
    assert (slices, spans) == (9, 9 if not joins else 5 if case == "padded" else 4)
    assert_same_bits(result[1]["hidden"], expected[1]["hidden"])
    assert_same_bits(result[1]["bias"], expected[1]["bias"])
    if "weight" in trained:
        assert_same_results(result, expected, arguments["weight"])


@pytest.mark.parametrize("shape", [(), (3, 6), (3, 1), (1, 6), (3, 6, 1)], ids=str)
def test_settings_for_each_token(device, shape, chunks_of_five):
    settings = {
        name: uniform(*shape or (1,), device=device, low=0.4).view(shape) for name in ("top_p", "temperature")
    }
    settings["top_k"] = integers(0, 4000, *shape or (1,), device=device).view(shape)
    check_against_unfused(head((3, 6), BF16, device, tied=True) | settings | {"keep_target": True})


def test_a_transposed_frozen_weight(device, dtype):
    arguments = head((3, 6), dtype, device)
    transposed = arguments | {"weight": arguments["weight"].T.contiguous().T}
    assert_same_bits(
        *(evaluate(moesaic.linear_log_probs, each, ["hidden"]) for each in (transposed, arguments))
    )


def test_a_samplers_sets_replay_to_its_bits(device, dtype, chunks_of_five):
    arguments = head((3, 6), dtype, device)
    logits = moesaic.linear(arguments["hidden"], arguments["weight"], arguments["bias"])
    tokens, log_probs, kept = moesaic.sample(logits, top_p=0.9, temperature=0.8, max_kept=64)
    arguments |= {"targets": tokens, "kept": kept, "temperature": 0.8}
    assert_same_bits(moesaic.linear_log_probs(**arguments), log_probs)
    check_against_unfused(arguments)


def test_each_token_has_its_own_upstream_gradient(device):
    arguments = head((3,), FP32, device) | {"targets": torch.tensor([5, 4100, 9000], device=device)}
    upstream = torch.tensor([0.0, 2, -1], device=device)
    _, gradients = evaluate(moesaic.linear_log_probs, arguments, ["weight"], lambda *_: upstream)
    weight = arguments["weight"].double().requires_grad_()
    logits = arguments["hidden"].double() @ weight.T + arguments["bias"]
    logits.log_softmax(-1).gather(-1, arguments["targets"][:, None])[:, 0].backward(upstream.double())
    assert_near(gradients["weight"], weight.grad, absolute=1e-5 * peak(weight.grad))


def test_tile_padding_does_not_enter_the_sum(device, dtype):
    hidden, weight = (
        torch.ones(3, 4, device=device, dtype=dtype),
        torch.full((257, 4), -5.0, dtype=dtype, device=device),
    )
    result = moesaic.linear_log_probs(hidden, weight, torch.tensor([0, 128, 256], device=device))
    assert result.tolist() == pytest.approx([-5.5491] * 3, abs=1e-4)


@pytest.mark.parametrize("case", ["plain", "scaled"])
def test_peak_memory_does_not_grow_with_tokens_times_vocabulary(device, case, unpoisoned):
    def peak_beyond_gradients(vocab):
        arguments = {"hidden": normal(256, 8, device=device), "weight": normal(vocab, 8, device=device)}
        arguments |= OPTIONS[case] | {"targets": integers(0, vocab, 256, device=device)}
        used = peak_allocated(device, lambda: evaluate(moesaic.linear_log_probs, arguments, TRAINED[:2]))
        return used - arguments["weight"].nbytes

    with chunks_of(1 << 20):
        small, large = peak_beyond_gradients(1 << 14), peak_beyond_gradients(1 << 18)
    assert large < 1.1 * small and large < 256 * (1 << 18) * 4 / 8


@gpu_only
@pytest.mark.large
@pytest.mark.parametrize("case", ["plain", "top-p", "scaled", "capped", "fp32 logits"])
def test_a_real_head_takes_512_mib(device, case, unpoisoned):
    hidden = normal(8192, 2048, device=device, dtype=BF16)
    weight = matrix(151936, 2048, device=device, dtype=BF16)
    arguments = {"hidden": hidden, "weight": weight, "targets": integers(0, 151936, 8192, device=device)}
    arguments |= OPTIONS[case]
    used = peak_allocated(device, lambda: evaluate(moesaic.linear_log_probs, arguments, TRAINED[:2]))
    assert used - hidden.nbytes - weight.nbytes <= 512 << 20


@gpu_only
@pytest.mark.large
def test_a_head_past_2_to_the_31_elements(device):
    """The weight, its gradient and the unfused logits all pass the limit."""
    vocab, hidden = 2**19 + 77, normal(4200, 4096, device=device, dtype=BF16)
    weight = matrix(4099, 4096, device=device, dtype=BF16).repeat(128, 1)[:vocab].requires_grad_()
    targets = integers(vocab - 50, vocab, 4200, device=device)
    fused = moesaic.linear_log_probs(hidden, weight, targets)
    unfused = moesaic.log_probs(moesaic.linear(hidden, weight), targets)
    assert_same_bits(fused, unfused)
    ours, expected = (torch.autograd.grad(each.sum(), weight)[0][-77:].double() for each in (fused, unfused))
    assert (ours - expected).norm() <= torch.finfo(BF16).eps * expected.norm()


@gpu_only
def test_a_transform_does_not_wait_for_the_device(device):
    arguments = head((9,), BF16, device) | OPTIONS["scaled"]
    graph, result = capture(lambda: evaluate(moesaic.linear_log_probs, arguments, TRAINED))
    graph.replay()
    assert_same_bits(result, evaluate(moesaic.linear_log_probs, arguments, TRAINED))


def test_backward_keeps_36_bytes_a_token_and_a_frozen_weight_costs_nothing(device):
    arguments = head((2,), FP32, device) | {"weight": matrix(24 * VOCAB, 24, device=device), "bias": None}
    arguments["hidden"].requires_grad_()
    inputs = {each.data_ptr() for each in arguments.values() if each is not None}
    kept = saved_for_backward(lambda: moesaic.linear_log_probs(**arguments))
    assert sum(each.nbytes for each in kept if each is not None and each.data_ptr() not in inputs) == 2 * 36
    loss = moesaic.linear_log_probs(**arguments).sum()
    assert peak_allocated(device, loss.backward) < arguments["weight"].nbytes / 2


def test_a_transform_lives_as_long_as_its_graph(device):
    class Halve:
        def __call__(self, logits):
            return logits / 2

    arguments, transform = head((2,), FP32, device), Halve()
    alive = weakref.ref(transform)
    loss = moesaic.linear_log_probs(
        **arguments | {"bias": arguments["bias"].requires_grad_()}, transform=transform
    ).sum()
    del transform
    gc.collect()
    loss.backward()
    del loss
    assert arguments["bias"].grad.any() and alive() is None


def test_a_transform_is_rerun_under_the_same_autocast(device):
    def transform(logits):
        states.append(torch.is_autocast_enabled(device))
        return logits / 2

    states, arguments = [], head((2,), FP32, device)
    with torch.autocast(device, BF16):
        result = moesaic.linear_log_probs(
            **arguments | {"bias": arguments["bias"].requires_grad_()}, transform=transform
        )
    forward_calls = len(states)
    result.sum().backward()
    assert len(states) > forward_calls and all(states)


def test_a_transform_with_a_parameter_or_another_shape_is_refused(device):
    arguments, scale = head((2,), FP32, device), torch.ones((), device=device, requires_grad=True)
    for transform in (lambda z: z * scale, lambda z: z[:, :1], lambda z: z.double(), lambda z: None):
        with pytest.raises(ValueError, match="transform"):
            moesaic.linear_log_probs(**arguments, transform=transform)


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", ["compile", "checkpoint", "dispatch mode"])
def test_a_transform_under_wrappers(device, wrapper):
    from torch.utils.checkpoint import checkpoint
    from torch.utils.flop_counter import FlopCounterMode

    def score(divisor, **given):
        return moesaic.linear_log_probs(**given, transform=lambda z: z / divisor)

    wrapped = {
        "compile": torch.compile(score, backend="aot_eager"),
        "checkpoint": lambda **given: checkpoint(score, **given, use_reentrant=False),
        "dispatch mode": score,
    }[wrapper]
    for divisor in (2.0, 6.0):
        arguments = head((4,), FP32, device) | {"divisor": divisor}
        with FlopCounterMode(display=False) if wrapper == "dispatch mode" else torch.enable_grad():
            result = evaluate(wrapped, arguments, TRAINED)
        assert_same_bits(result, evaluate(score, arguments, TRAINED))


@pytest.mark.slow
def test_a_transform_does_not_import_the_compiler():
    """Imported after a process group was made, it keeps gloo's threads alive, which can abort the exit."""
    program = """
import sys, torch, moesaic
hidden = torch.randn(4, 8, requires_grad=True)
moesaic.linear_log_probs(hidden, torch.randn(50, 8), torch.arange(4), transform=torch.tanh).sum().backward()
print(sorted({"torch._dynamo", "torch.distributed.nn"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[]"


def check_shards(group, device, dtype, case, uneven):
    whole = head((2, 5), dtype, device, tied=True) | OPTIONS[case]
    whole |= {name: whole[name][:9000] for name in ("weight", "bias")}
    starts = [0, 100, 4700, 4701][: group.size()] if uneven else range(0, 9000, 9000 // group.size())
    columns = slice(*[*starts, 9000][group.rank() : group.rank() + 2])
    own = whole | {name: whole[name][columns] for name in ("weight", "bias")} | {"group": group}
    own |= {"vocab_size": whole.get("vocab_size", 9000), "vocab_start": columns.start} if uneven else {}
    with chunks_of(3 * VOCAB // group.size()):
        fused = evaluate(moesaic.linear_log_probs, own, TRAINED)
    assert_same_results(fused, evaluate(unfused, whole, TRAINED), whole["weight"], columns)


@pytest.mark.slow
@pytest.mark.parametrize(
    "case", ["plain", "top-k", "top-k lowest", "top-p", "top-p lowest", "padded", "scaled"]
)
@pytest.mark.parametrize("uneven", [False, True])
def test_shards_have_the_bits_of_the_whole(ranks, case, uneven):
    for dtype in (BF16, FP32):
        ranks.run(check_shards, dtype, case, uneven)


def check_a_bad_target_on_one_rank(group, device):
    arguments = head((4000,), BF16, device)
    arguments |= {name: arguments[name][:9000].chunk(2)[group.rank()] for name in TRAINED[1:]}
    arguments["targets"][0] = 9000 * group.rank()
    with pytest.raises(ValueError, match="targets"):
        moesaic.linear_log_probs(**arguments, group=group)
    arguments["targets"][0] = 0
    assert math.isfinite(moesaic.linear_log_probs(**arguments, group=group).sum())


@pytest.mark.slow
@pytest.mark.parametrize("ranks", ["cpu-gloo-2"], indirect=True)
def test_a_bad_target_on_one_rank_leaves_none_waiting(ranks):
    ranks.run(check_a_bad_target_on_one_rank)


def test_a_transform_that_changes_before_backward_is_loud(device):
    hidden, weight = normal(6, 8, device=device).requires_grad_(), normal(50, 8, device=device)
    divisors = [6.0]
    y = moesaic.linear_log_probs(
        hidden, weight, torch.arange(6, device=device), transform=lambda z: z / divisors[-1]
    )
    divisors.append(2.0)
    if device == "cuda":
        assert torch.autograd.grad(y.sum(), hidden)[0].isnan().all()
    else:
        with pytest.raises(RuntimeError, match="other results in backward"):
            y.sum().backward()


@pytest.mark.parametrize("transform", [None, torch.tanh])
def test_nan_in_padding_reaches_no_gradient(device, transform):
    hidden, weight = normal(6, 8, device=device), normal(50, 8, device=device)
    targets, results = torch.tensor([-100, 1, 2, 3, 4, 39], device=device), []
    for padding in (0, torch.nan):
        hidden[0] = weight[40:] = padding
        inputs = [each.clone().requires_grad_() for each in (hidden, weight)]
        y = moesaic.linear_log_probs(*inputs, targets, vocab_size=40, transform=transform)
        results.append(torch.autograd.grad(y.sum(), inputs))
    assert_same_bits(*results)
    assert all(each.isfinite().all() and each.any() for each in results[1])

"""`rms_norm`."""

import itertools

import pytest
import torch
from support.calls import evaluate, in_float64
from support.compare import assert_near, assert_same_bits, peak
from support.inputs import normal, uniform

import moesaic
from moesaic import reference

BF16 = torch.bfloat16
DTYPES = (BF16, torch.float16, torch.float32)
# A CUDA block takes many rows of the narrow ones, and cannot hold a row of the last two.
SHAPES = [(3, 2), (5, 15), (33, 128), (9000, 70), (700, 1544), (9, 4099), (140, 8200), (3, 20001)]


@pytest.mark.parametrize(("x_dtype", "weight_dtype"), list(itertools.product(DTYPES, DTYPES)))
@pytest.mark.parametrize(("tokens", "width"), SHAPES)
@pytest.mark.parametrize("rounding", ["before_weight", "after_weight"])
def test_matches_float64(device, x_dtype, weight_dtype, tokens, width, rounding):
    x, weight = normal(tokens, width, device=device, dtype=x_dtype, std=3), normal(width, device=device)
    arguments = {"x": x, "weight": weight.to(weight_dtype), "eps": 0.1, "weight_offset": 0.5}
    arguments["rounding"] = rounding
    (y,), gradients = evaluate(moesaic.rms_norm, arguments, ["x", "weight"])
    (exact,), exact_gradients = evaluate(reference.rms_norm, in_float64(arguments), ["x", "weight"])
    assert y.dtype == reference.rms_norm(**arguments).dtype
    limits = torch.finfo(x_dtype)
    first_rounding = limits.eps / 2 * (rounding == "before_weight")
    assert_near(y, exact, relative=1.01 * first_rounding + 1e-6, absolute=4 * limits.tiny * limits.eps)
    for name, exact in exact_gradients.items():
        assert gradients[name].dtype == arguments[name].dtype
        assert_near(gradients[name], exact, absolute=2e-6 * peak(exact), name=name)


def test_before_weight_rounds_twice_and_after_weight_once(device):
    x, weight = normal(64, 256, device=device, dtype=BF16), uniform(256, device=device, high=2).to(BF16)
    normalized = moesaic.rms_norm(x.float(), torch.ones(256, device=device))
    before, after = (moesaic.rms_norm(x, weight, rounding=each) for each in ("before_weight", "after_weight"))
    assert_same_bits((before, after), (normalized.to(BF16) * weight, (normalized * weight).to(BF16)))
    assert not torch.equal(before, after)


@pytest.mark.parametrize("rows", [1, 15, 255, 256])
def test_a_row_has_the_same_bits_among_any_number(device, dtype, rows):
    x, weight = normal(300, 4096, device=device, dtype=dtype), normal(4096, device=device, dtype=dtype)
    assert_same_bits(moesaic.rms_norm(x[:rows], weight)[0], moesaic.rms_norm(x, weight)[0])


@pytest.mark.parametrize("width", [128, 2048])
@pytest.mark.parametrize("shift", [0, 1])
def test_heads_sliced_from_a_fused_projection(device, dtype, width, shift):
    heads = normal(3, 5, 6 * width + 8, device=device, dtype=dtype)[:, 1:, shift : shift + 4 * width]
    x, weight = heads.unflatten(-1, (4, width)), normal(width, device=device, dtype=dtype)
    strided, dense = (
        evaluate(moesaic.rms_norm, {"x": each, "weight": weight}, ["x", "weight"])
        for each in (x, x.contiguous())
    )
    assert_same_bits(strided, dense)


@pytest.mark.parametrize("width", [128, 8200])
@pytest.mark.parametrize("name", ["x", "weight"])
def test_each_gradient_alone(device, width, name):
    arguments = {"x": normal(150, width, device=device), "weight": normal(width, device=device)}
    alone, both = (evaluate(moesaic.rms_norm, arguments, wrt)[1] for wrt in ([name], ["x", "weight"]))
    assert_same_bits(alone[name], both[name])


def test_a_row_of_zeros_stays_zero(device):
    x = torch.zeros(2, 19, device=device)
    assert_same_bits(moesaic.rms_norm(x, torch.ones(19, device=device)), x)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("folder", "name", "options"),
    [
        ("qwen3_moe", "Qwen3MoeRMSNorm", {}),
        ("gpt_oss", "GptOssRMSNorm", {"rounding": "after_weight"}),
        ("qwen3_5_moe", "Qwen3_5MoeRMSNorm", {"rounding": "after_weight", "weight_offset": 1.0}),
    ],
)
@pytest.mark.parametrize("weight_dtype", [BF16, torch.float32])
def test_rounds_as_transformers_does(device, folder, name, options, weight_dtype):
    norm = getattr(pytest.importorskip(f"transformers.models.{folder}.modeling_{folder}"), name)(256)
    norm.weight.data = normal(256, device=device, dtype=weight_dtype)
    x = normal(64, 256, device=device, dtype=BF16)
    ours, theirs = moesaic.rms_norm(x, norm.weight, **options), norm(x)
    assert ours.dtype == theirs.dtype
    assert (ours != theirs).float().mean() < 1e-3  # Their sum of squares has another order.

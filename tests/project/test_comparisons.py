"""The suite's own comparisons reject wrong results."""

import math

import pytest
import torch
from support.compare import assert_codes_agree, assert_near, assert_same_bits

FP8 = torch.float8_e4m3fn


def codes(dtype, changed=(), size=8192):
    values = torch.full((size,), 16.0)
    values[: len(changed)] = torch.tensor(changed)
    return values.to(dtype)


@pytest.mark.parametrize(
    ("dtype", "changed"),
    [
        (torch.int8, [18]),
        (torch.int8, [-16]),
        (torch.int8, [17] * 41),
        (FP8, [20]),
        (FP8, [-16]),
        (FP8, [math.nan]),
        (FP8, [18] * 41),
    ],
)
def test_code_comparison_rejects(dtype, changed):
    with pytest.raises(AssertionError):
        assert_codes_agree(codes(dtype, changed), codes(dtype))


def test_code_comparison_rejects_nan_one_step_from_448():
    with pytest.raises(AssertionError, match="NaN"):
        assert_codes_agree(codes(FP8, [math.nan]), codes(FP8, [448]))


@pytest.mark.parametrize(("dtype", "neighbour"), [(torch.int8, 17), (FP8, 18)])
def test_code_comparison_accepts_rare_single_steps(dtype, neighbour):
    assert_codes_agree(codes(dtype, [neighbour] * 40), codes(dtype))
    assert_codes_agree(codes(dtype, [neighbour] * 163, size=4096), codes(dtype, size=4096))


@pytest.mark.parametrize(
    ("actual", "exact"),
    [(1.001, 1.0), (math.nan, 1.0), (1.0, math.nan), (-1e30, -math.inf), (math.inf, -math.inf)],
)
def test_float_comparison_rejects(actual, exact):
    with pytest.raises(AssertionError):
        assert_near(torch.tensor(actual), exact, relative=1e-4, absolute=1e-4)


def test_bit_comparison_tells_zeros_apart():
    with pytest.raises(AssertionError):
        assert_same_bits([torch.tensor([0.0])], [torch.tensor([-0.0])])

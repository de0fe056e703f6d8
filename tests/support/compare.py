"""Comparisons: against float64, bit for bit, and between quantized codes."""

import torch

_INTEGER_OF_SIZE = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def peak(x):
    """The largest finite magnitude."""
    return x.detach().double().nan_to_num(0, 0, 0).abs().max().item() if x.numel() else 0.0


def sum_error(device, dtype, depth):
    """What a product's sums of `depth` terms may err by before their rounding, over the largest of them.

    Tensor cores truncate where an adder rounds. Each of their steps of 16 terms may so lose an ulp of fp32,
    and all to the same side. Hopper's cut every product of e4m3 to 13 bits after the leading one of the
    largest term or sum so far, within a run of 128.
    """
    if device == "cpu" or dtype == torch.float32:
        return 1e-6
    return 128**0.5 * 2.0**-13 if dtype == torch.float8_e4m3fn else 1e-6 + depth / 16 * 2.0**-23


def assert_near(actual, exact, *, relative=0.0, absolute=0.0, name="result"):
    """`actual` is `exact` rounded once to its dtype, give or take the stated error before that rounding."""
    exact = torch.as_tensor(exact, dtype=torch.float64, device=actual.device).detach()
    assert actual.shape == exact.shape, f"{name}: shape {actual.shape}, expected {exact.shape}"
    limits = torch.finfo(actual.dtype)
    allowed = (limits.eps / 2 + relative) * exact.abs() + absolute + limits.smallest_normal * limits.eps
    right = ((actual.detach().double() - exact).abs() <= allowed) & exact.isfinite()
    right |= (actual == exact.to(actual.dtype)) | (actual.isnan() & exact.isnan())
    assert_everywhere(right, actual, exact, name)


def assert_same_bits(actual, expected, name="result"):
    """Tensors, or sequences or dicts of them, are identical. Any NaN equals any other."""
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys(), f"{name}: has {list(actual)}, expected {list(expected)}"
        for key in expected:
            assert_same_bits(actual[key], expected[key], f"{name}[{key}]")
    elif not isinstance(expected, torch.Tensor):
        assert_same_bits(dict(enumerate(actual)), dict(enumerate(expected)), name)
    else:
        found, wanted = (actual.dtype, actual.shape), (expected.dtype, expected.shape)
        assert found == wanted, f"{name}: {found}, expected {wanted}"
        actual, expected = actual.detach(), expected.detach().to(actual.device)
        integer = _INTEGER_OF_SIZE[actual.element_size()]
        right = actual.view(integer) == expected.view(integer)
        if actual.element_size() > 1:
            right |= actual.isnan() & expected.isnan()
        assert_everywhere(right, actual, expected, name)


def assert_codes_agree(actual, expected):
    """Quantized codes are at most one step apart, and under 0.5% differ (4% up to 4096 codes)."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), "codes of another dtype or shape"
    assert not actual.float().isnan().any(), "NaN among the codes"
    steps = (_ordinals(actual) - _ordinals(expected)).abs()
    assert_everywhere(steps <= 1, actual, expected, "codes")
    differing, share = steps.count_nonzero().item(), 0.04 if steps.numel() <= 4096 else 0.005
    assert differing == 0 or differing < share * steps.numel(), f"{differing} of {steps.numel()} codes differ"


def assert_everywhere(right, actual, expected, name):
    if right.all():
        return
    first = tuple(torch.unravel_index(right.flatten().byte().argmin().cpu(), right.shape or (1,)))
    index = tuple(int(i) for i in first)[: right.dim()]
    raise AssertionError(
        f"{name}: {(~right).count_nonzero().item()} of {right.numel()} wrong; "
        f"at {list(index)} got {actual[index].item()!r}, expected {expected[index].item()!r}"
    )


def _ordinals(codes):
    """Codes numbered in the order of their values. fp8 is sign and magnitude."""
    signed = codes.view(torch.int8).short()
    return signed if codes.dtype == torch.int8 else torch.where(signed < 0, -(signed & 0x7F), signed)

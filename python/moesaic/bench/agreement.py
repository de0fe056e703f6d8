"""Deciding whether a result is right before its time is reported."""

from collections.abc import Sequence

import torch
from torch import Tensor

_ROUNDING_OF_16_BITS = 2.0**-6  # a few roundings to bf16
_PEER_ERROR = 0.03
_PEER_EDGE_SHARE = 0.15  # targets at the edge of a kept set fall either way with the tie rule


class Mismatch(Exception):
    """A result that differs from the reference."""


def require_close(actual: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float) -> None:
    """Each error must be within `tolerance` of the expected magnitude plus the tensor's typical one."""
    if len(actual) != len(expected):
        raise Mismatch(f"{len(actual)} outputs, expected {len(expected)}")
    for index, (got, want) in enumerate(zip(actual, expected, strict=True)):
        if got.shape != want.shape:
            raise Mismatch(f"output {index} has shape {tuple(got.shape)}, expected {tuple(want.shape)}")
        if not got.is_floating_point():
            right = got == want
        else:
            allowed = max(tolerance, _ROUNDING_OF_16_BITS) if got.element_size() == 2 else tolerance
            magnitude = want.nan_to_num(0.0, 0.0, 0.0).abs()
            bound = allowed * (magnitude + magnitude.square().mean().sqrt())
            right = (got == want) | ((got - want).abs() <= bound)
        if not right.all():
            raise Mismatch(f"output {index}: {_describe(~right, got, want)}")


def require_close_rows(actual: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float) -> None:
    """`require_close` for the norms of rows, where a value is a sum of rounded terms that may cancel."""
    for index, (got, want) in enumerate(zip(actual, expected, strict=True)):
        if got.shape != want.shape:
            raise Mismatch(f"output {index} has shape {tuple(got.shape)}, expected {tuple(want.shape)}")
        allowed = max(tolerance, _ROUNDING_OF_16_BITS) if got.element_size() == 2 else tolerance
        error, size = (got - want).norm(dim=-1), want.norm(dim=-1)
        if wrong := int((~(error <= allowed * (size + size.mean()))).sum()):
            raise Mismatch(f"output {index}: {wrong} of {size.numel()} rows differ")


def require_similar(actual: Sequence[Tensor], expected: Sequence[Tensor]) -> None:
    """That a peer computes the same function, give or take its own rounding and tie rules."""
    for index, (got, want) in enumerate(zip(actual, expected, strict=True)):
        got, want = got.float().reshape(want.shape), want.float()
        both = got.isfinite() & want.isfinite()
        error = torch.where(both, got - want, 0).norm() / torch.where(both, want, 0).norm()
        one_sided = (got.isfinite() != want.isfinite()).float().mean()
        if not (error <= _PEER_ERROR and one_sided <= _PEER_EDGE_SHARE):
            raise Mismatch(f"output {index} is {error:.1%} off, and {one_sided:.1%} finite on one side only")


def require_near_codes(actual: Tensor, expected: Tensor, share: float) -> None:
    """At most `share` of the fp8 codes may differ, each by one step."""
    steps = (_code_rank(actual) - _code_rank(expected)).abs()
    far = (steps > 1) | actual.float().isnan()
    if far.any():
        raise Mismatch(f"codes: {_describe(far, actual.float(), expected.float())}")
    if (differing := int(steps.count_nonzero())) > share * steps.numel():
        raise Mismatch(f"{differing} of {steps.numel()} codes are one step off")


def _code_rank(codes: Tensor) -> Tensor:
    """Sign-and-magnitude bytes as integers in the order of their values."""
    bits = codes.view(torch.uint8).short()
    return torch.where(bits < 128, bits, 128 - bits)


def _describe(wrong: Tensor, actual: Tensor, expected: Tensor) -> str:
    first = int(wrong.flatten().byte().argmax())
    return (
        f"{int(wrong.sum())} of {wrong.numel()} differ, first at {first}: "
        f"{actual.flatten()[first].item():.6g}, expected {expected.flatten()[first].item():.6g}"
    )

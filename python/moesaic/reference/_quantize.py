"""Reference group quantization and SwiGLU."""

import torch
from torch import Tensor
from torch.nn import functional

from moesaic._ops.weights import BLOCK, QuantizedWeight
from moesaic.reference._common import round_up, widen

_LARGEST_CODE = {torch.float8_e4m3fn: 448.0, torch.int8: 127.0}
_MANTISSA_BITS = 23
_NAN_EXPONENT = 255


def quantize(
    x: Tensor,
    group_size: int = 128,
    *,
    dtype: torch.dtype = torch.float8_e4m3fn,
    scale_layout: str = "row",
    pow2: bool = False,
    counts: Tensor | None = None,
    eps: float = 1e-10,
    rounding: str = "nearest",
) -> tuple[Tensor, Tensor]:
    """Codes and one scale a group.

    The rule is defined in fp32, so float64 input is narrowed first. Dead rows, which the kernels leave
    unwritten, are quantized as zeros.
    """
    largest = _LARGEST_CODE[dtype]
    groups = _in_groups(_zero_dead_rows(x.detach().float(), counts), group_size)
    peak = groups.abs().amax(-1, keepdim=True).clamp(min=eps)
    scales = peak * (1 / largest)
    if pow2 or scale_layout == "packed":
        scales = _next_power_of_two(scales)
        codes = groups / scales
    else:
        codes = groups * (torch.full_like(peak, largest) / peak)  # `largest / peak` would use a reciprocal

    codes = torch.where(peak.isfinite(), codes.clamp(-largest, largest), 0.0)
    scales = torch.where(peak.isfinite(), scales, torch.nan).squeeze(-1)
    if dtype == torch.int8:
        codes = codes.trunc() if rounding == "toward_zero" else codes.round()
    return codes.flatten(-2).to(dtype), _lay_out(scales, scale_layout, per_expert=counts is not None)


def quantize_weight(weight: Tensor, *, pow2: bool = False) -> QuantizedWeight:
    """`quantize` with each 128 x 128 block as a group. Zeros fill the last blocks, and change no scale."""
    n, k = weight.shape[-2:]
    padded = functional.pad(weight.detach(), (0, -k % BLOCK, 0, -n % BLOCK))
    blocks = _in_groups(padded, BLOCK).unflatten(-3, (padded.shape[-2] // BLOCK, BLOCK)).transpose(-3, -2)
    codes, scales = quantize(blocks.flatten(-2), BLOCK * BLOCK, pow2=pow2)
    codes = codes.view(blocks.shape).transpose(-3, -2).reshape(padded.shape)[..., :n, :k].contiguous()
    return QuantizedWeight(codes, scales.squeeze(-1), weight if weight.requires_grad else None, pow2)


def dequantize_weight(weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
    """Codes times their block's scale."""
    scales = weight.scales.repeat_interleave(BLOCK, -2)[..., : weight.codes.shape[-2], :]
    return dequantize(weight.codes, scales, BLOCK, dtype=dtype)


def swiglu(
    x: Tensor, *, limit: float | None = None, weights: Tensor | None = None, counts: Tensor | None = None
) -> Tensor:
    """silu(gate) * up of rows [gate | up], rounded to x's dtype after each step."""
    gate, up = _zero_dead_rows(x, counts).tensor_split(2, dim=-1)
    if limit is not None:
        # Not `clamp`, whose gradient for a value on the limit depends on the version of PyTorch.
        gate = gate.masked_fill(gate > limit, limit)
        up = up.masked_fill(up > limit, limit).masked_fill(up < -limit, -limit)
    y = functional.silu(gate) * up
    if weights is None:
        return y
    row_weights = _zero_dead_rows(weights.reshape(*x.shape[:-1], 1), counts)
    return (widen(y) * row_weights).to(x.dtype)


def swiglu_quantize(
    x: Tensor,
    group_size: int = 128,
    *,
    limit: float | None = None,
    weights: Tensor | None = None,
    dtype: torch.dtype = torch.float8_e4m3fn,
    scale_layout: str = "row",
    pow2: bool = False,
    counts: Tensor | None = None,
    eps: float = 1e-10,
    rounding: str = "nearest",
) -> tuple[Tensor, Tensor]:
    """`quantize` of `swiglu`."""
    return quantize(
        swiglu(x, limit=limit, weights=weights),
        group_size,
        dtype=dtype,
        scale_layout=scale_layout,
        pow2=pow2,
        counts=counts,
        eps=eps,
        rounding=rounding,
    )


def dequantize(
    q: Tensor,
    scales: Tensor,
    group_size: int = 128,
    *,
    dtype: torch.dtype = torch.bfloat16,
    counts: Tensor | None = None,
) -> Tensor:
    """Codes times their group's scale; int32 scales are read as packed exponents."""
    groups = _in_groups(q.to(torch.promote_types(dtype, torch.float32)), group_size)
    if scales.dtype == torch.int32:
        scales = _unpack_exponents(scales)[..., : groups.shape[-2]]
    return _zero_dead_rows((groups * scales[..., None]).flatten(-2), counts).to(dtype)


def _in_groups(x: Tensor, group_size: int) -> Tensor:
    return torch.unflatten(x, -1, (x.shape[-1] // group_size, group_size))


def _zero_dead_rows(x: Tensor, counts: Tensor | None) -> Tensor:
    if counts is None:
        return x
    live = torch.arange(x.shape[1], device=x.device) < counts[:, None]
    return torch.where(live[..., None], x, 0.0)


def _next_power_of_two(scales: Tensor) -> Tensor:
    return round_up(scales.view(torch.int32), 1 << _MANTISSA_BITS).view(torch.float32)


def _byte_shifts(device: torch.device) -> Tensor:
    return torch.arange(0, 32, 8, dtype=torch.int32, device=device)


def _pack_exponents(scales: Tensor) -> Tensor:
    exponents = (scales.view(torch.int32) >> _MANTISSA_BITS) & 0xFF
    words = _in_groups(functional.pad(exponents, (0, -scales.shape[-1] % 4)), 4)
    return (words << _byte_shifts(scales.device)).sum(-1, dtype=torch.int32)


def _unpack_exponents(words: Tensor) -> Tensor:
    exponents = ((words[..., None] >> _byte_shifts(words.device)) & 0xFF).flatten(-2)
    return torch.where(
        exponents == _NAN_EXPONENT, torch.nan, (exponents << _MANTISSA_BITS).view(torch.float32)
    )


def _lay_out(scales: Tensor, layout: str, per_expert: bool) -> Tensor:
    """Row-major scales in the memory order of `layout`."""
    if layout == "row":
        return scales.contiguous()
    if layout == "packed":
        scales = _pack_exponents(scales)
    blocks = scales if per_expert else scales.reshape(1, scales.shape[:-1].numel(), scales.shape[-1])
    experts, rows, columns = blocks.shape
    pitch = rows if layout == "column" else round_up(rows, 4)
    column_major = blocks.new_zeros(experts, columns, pitch).mT[:, :rows]
    return column_major.copy_(blocks) if per_expert else column_major[0].copy_(blocks[0]).view(scales.shape)

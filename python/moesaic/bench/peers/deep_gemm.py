"""DeepGEMM: FP8 and grouped products, and the expert layer with moesaic's operations around them."""

from functools import cache, partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import moesaic
from moesaic import QuantizedWeight

from ..timing import Call
from .peer import Form, Peer

_ALIGN = 128
_Rows = Tensor | tuple[Tensor, Tensor]
"""bf16 values, or codes and their scales."""
_Weight = Tensor | QuantizedWeight


@cache
def _library() -> Any:
    """With dependent launches, as the engines run it."""
    library = import_module("deep_gemm")
    library.set_pdl(True)
    return library


def _product(name: str, rows: _Rows, weight: _Weight, *layout: object, **options: object) -> Tensor:
    """`name` is that of its function, with a gap for the type."""
    values = rows if isinstance(rows, Tensor) else rows[0]
    kind, matrices = ("bf16", weight) if isinstance(weight, Tensor) else ("fp8", weight.codes)
    y = values.new_empty(*values.shape[:-1], matrices.shape[-2], dtype=torch.bfloat16)
    operand = weight if isinstance(weight, Tensor) else (weight.codes, weight.scales)
    getattr(_library(), name.format(kind))(rows, operand, y, *layout, **options)
    return y


_contiguous = partial(_product, "m_grouped_{}_gemm_nt_contiguous")


def _linear(x: Tensor, weight: _Weight) -> Call | None:
    if isinstance(weight, Tensor):
        return None
    return lambda: _product("{}_gemm_nt", moesaic.quantize(x, scale_layout="tma"), weight)


def _grouped_linear(
    rows: Tensor, weight: _Weight, offsets: Tensor | None, counts: Tensor | None, scales: Tensor | None = None
) -> Call | None:
    """It needs each expert's rows to start at a multiple of 128."""
    if counts is None:
        return None
    operand = rows if scales is None else (rows, scales)
    if offsets is None:
        mean_count = int(counts.sum()) // len(counts)
        return partial(_product, "m_grouped_{}_gemm_nt_masked", operand, weight, counts, mean_count)
    owners = torch.repeat_interleave(offsets.diff()).int()
    live = torch.arange(len(rows), device=rows.device) < (offsets[:-1] + counts)[owners]
    return partial(_contiguous, operand, weight, owners.where(live, -1))


def _run_experts(
    by_ends: bool, x: Tensor, ids: Tensor, weights: Tensor, gate_up: _Weight, down: _Weight
) -> Tensor:
    """It takes the layout as each row's expert or, `by_ends`, as the end of each expert's rows."""
    plan = moesaic.plan_dispatch(ids, len(down if isinstance(down, Tensor) else down.codes), align=_ALIGN)
    if by_ends:
        layout = plan.offsets[:-1] + plan.counts
        options = {"use_psum_layout": True, "expected_m_for_psum_layout": -(-ids.numel() // len(layout))}
    else:
        layout, options = functional.pad(ids.flatten(), (0, 1), value=-1)[plan.picks], {}
    activation: _Rows
    if isinstance(down, Tensor):
        activation = moesaic.swiglu(_contiguous(moesaic.dispatch(x, plan), gate_up, layout, **options))
    else:
        gated = _contiguous(_dispatch_quantized(x, plan), gate_up, layout, **options)
        activation = moesaic.swiglu_quantize(gated, scale_layout="tma")
    return moesaic.combine(_contiguous(activation, down, layout, **options), weights, plan)


def _dispatch_quantized(x: Tensor, plan: moesaic.DispatchPlan) -> tuple[Tensor, Tensor]:
    """Each token is quantized once, and its codes are copied in pairs."""
    codes, scales = moesaic.quantize(x)
    rows = moesaic.dispatch(codes.view(torch.bfloat16), plan).view(codes.dtype)
    return rows, moesaic.dispatch(scales, plan)


PEER = Peer(
    "DeepGEMM",
    "tokenspeed-deepgemm",
    (
        Form("linear", _linear),
        Form("grouped_linear", _grouped_linear),
        Form("experts", lambda **arguments: partial(_run_experts, False, **arguments), "by rows"),
        Form("experts", lambda **arguments: partial(_run_experts, True, **arguments), "by ends"),
    ),
)

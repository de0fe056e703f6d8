"""SGLang: routing, quantization and hyper-connections."""

import functools
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from ..timing import Call
from . import _mhc
from .peer import Form, Peer

_MHC = "sglang.kernels.ops.layernorm.mhc"
_COLLAPSE_HIDDEN = 5120  # the only width that its two kernels are written for


def _route(logits: Tensor, top_k: int, score: str, scale: float, **options: Any) -> Call | None:
    """SGLang adds a softmax router's bias to the logits, which is another function."""
    bias = options.get("bias")
    if (score == "softmax" and bias is not None) or options.get("group_score") == "max":
        return None
    if score != "softmax" and bias is None:  # its other routers require one
        bias = logits.new_zeros(logits.shape[-1])
    return functools.partial(
        import_module("sglang.kernels.ops.moe.moe_fused_gate").moe_fused_gate,
        logits,
        bias,
        top_k,
        score.replace("_", ""),
        renormalize=options["renormalize"],
        routed_scaling_factor=scale,
        apply_routed_scaling_factor_on_output=True,
        num_expert_group=options.get("num_groups", 1),
        topk_group=options.get("top_groups", 1),
    )


def _quantize(
    fused: bool, x: Tensor, group_size: int, scale_layout: str, counts: Tensor | None = None
) -> Call | None:
    if scale_layout != "column":
        return None
    quantize = import_module("sglang.kernels.ops.quantization.per_token_group_quant").per_token_group_quant
    *experts, tokens, width = x.shape
    width //= 2 if fused else 1
    mean_count = None if counts is None else -(-int(counts.sum()) // len(counts))

    def call() -> object:
        codes = x.new_empty(*experts, tokens, width, dtype=torch.float8_e4m3fn)
        scales = x.new_empty(*experts, width // group_size, tokens, dtype=torch.float32).mT
        return quantize(
            x, codes, scales, group_size, fuse_silu_and_mul=fused, masked_m=counts, expected_m=mean_count
        )

    return call


@functools.cache
def _mhc_kernels() -> _mhc.EngineKernels:
    """Sets up what a server on one GPU would have."""
    parallel = import_module("sglang.srt.runtime_context").get_parallel()
    parallel.override_permanently(tp_group=None, attn_cp_size=1)
    import_module("deep_gemm").set_pdl(True)
    mhc, head = import_module(_MHC), import_module(f"{_MHC}_head")
    return _mhc.EngineKernels(mhc.mhc_post, mhc.mhc_pre, mhc.mhc_fused_post_pre, head.fused_hc_head)


def _triton_post(x: Tensor, residual: Tensor, post: Tensor, comb: Tensor) -> Call:
    return functools.partial(import_module(f"{_MHC}_post_split_h").mhc_post_split_h, x, residual, post, comb)


def _post_collapse(
    x: Tensor, residual: Tensor, post: Tensor, comb: Tensor, pre: Tensor, norm_weight: Tensor | None = None
) -> Call | None:
    if norm_weight is None or x.shape[-1] != _COLLAPSE_HIDDEN:
        return None
    decode, prefill = (import_module(f"{_MHC}_post_combine_norm_{phase}") for phase in ("decode", "prefill"))
    few = len(x) <= decode.MAX_ROWS
    kernel = decode.mhc_post_combine_norm_decode if few else prefill.mhc_post_combine_norm_prefill
    return functools.partial(kernel, x, residual, post.squeeze(-1), comb, pre, norm_weight, _mhc.EPS)


def _coefficients(residual: Tensor, fn: Tensor, scale: Tensor, base: Tensor) -> Call:
    """From 32 tokens on Hopper, it projects with three bf16 terms of fn, which are split at load time."""
    mhc, rows = import_module(_MHC), residual.flatten(1)
    constants = _mhc.SINKHORN_ITERS, _mhc.EPS, _mhc.EPS
    if len(rows) < 32:
        streams = residual.shape[1]
        return functools.partial(mhc.hc_mix_stats_sinkhorn, rows, fn, scale, base, streams, *constants)
    terms = mhc.split_bf16_hc_weight(fn)
    return functools.partial(mhc.hc_mix_stats_sinkhorn_bf16x3, rows, terms, scale, base, *constants)


PEER = Peer(
    "SGLang",
    "sglang",
    (
        Form("route", _route),
        Form("quantize", functools.partial(_quantize, False)),
        Form("swiglu_quantize", functools.partial(_quantize, True)),
        *_mhc.engine_forms(_mhc_kernels),
        Form("mhc_post", _triton_post, "Triton"),
        Form("mhc_post_collapse", _post_collapse),
        Form("mhc_coefficients", _coefficients),
    ),
)

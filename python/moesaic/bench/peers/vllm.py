"""vLLM: the expert layer and hyper-connections. It turns on DeepGEMM and its dependent launches by itself."""

from importlib import import_module
from typing import Any

from torch import Tensor

from ..timing import Call
from . import _mhc, _vllm_experts
from .peer import Form, Peer

_KERNELS = "vllm.model_executor.kernels.mhc"


def _mhc_kernels() -> _mhc.EngineKernels:
    mhc = import_module(f"{_KERNELS}.tilelang")
    return _mhc.EngineKernels(
        mhc.mhc_post_tilelang,
        mhc.mhc_pre_tilelang,
        mhc.mhc_fused_post_pre_tilelang,
        mhc.hc_head_fused_kernel_tilelang,
    )


def _decode_kernels(residual: Tensor) -> Any:
    """Its CuTe kernels for few tokens, which it runs on Hopper too. None if they do not take this shape."""
    kernels = import_module("vllm.models.deepseek_v41.nvidia.specialized_decode.ampere.mhc")
    tokens, streams, hidden = residual.shape
    return kernels if kernels.supports(tokens, hidden, streams) else None


def _cute_post_collapse(
    x: Tensor, residual: Tensor, post: Tensor, comb: Tensor, pre: Tensor, norm_weight: Tensor | None = None
) -> Call | None:
    if norm_weight is None or (kernels := _decode_kernels(residual)) is None:
        return None
    return lambda: kernels.mhc_post_collapse(x, residual, post, comb, pre, norm_weight, _mhc.EPS)[:2]


def _triton_post_collapse(
    x: Tensor, residual: Tensor, post: Tensor, comb: Tensor, pre: Tensor, norm_weight: Tensor | None = None
) -> Call | None:
    if norm_weight is None:
        return None
    kernel = import_module(f"{_KERNELS}.triton").mhc_post_collapse_rms_norm_triton
    return lambda: kernel(residual, x, post, comb, pre, norm_weight, _mhc.EPS)


def _coefficients(residual: Tensor, fn: Tensor, scale: Tensor, base: Tensor) -> Call | None:
    if (kernels := _decode_kernels(residual)) is None:
        return None

    def call() -> tuple[Tensor, ...]:
        post, comb, pre = kernels.mhc_coefficients(
            None, residual, None, None, fn, scale, base, *_mhc.CONSTANTS
        )
        return pre, post, comb

    return call


PEER = Peer(
    "vLLM",
    "vllm",
    (
        *_vllm_experts.FORMS,
        *_mhc.engine_forms(_mhc_kernels),
        Form("mhc_post_collapse", _cute_post_collapse, "CuTe"),
        Form("mhc_post_collapse", _triton_post_collapse, "Triton"),
        Form("mhc_coefficients", _coefficients),
    ),
)

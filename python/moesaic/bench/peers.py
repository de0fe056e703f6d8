"""Other libraries' kernels, timed beside ours when they are installed.

An adapter takes a workload's inputs, converts what the peer wants in another layout, and returns the call to
time, whose outputs are in our order. It returns None for options that the peer does not have.
"""

import functools
import importlib.metadata
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from .timing import Call

Adapter = Callable[..., Call | None]


@dataclass(frozen=True)
class Peer:
    name: str
    distribution: str
    adapters: dict[str, Adapter]

    def version(self) -> str | None:
        try:
            return importlib.metadata.version(self.distribution)
        except importlib.metadata.PackageNotFoundError:
            return None


def _flashinfer_route(logits: Tensor, top_k: int, scale: float, **options: Any) -> Call | None:
    if options["score"] != "sigmoid" or options.get("group_score") != "top2" or not options["renormalize"]:
        return None
    select = import_module("flashinfer.fused_moe").fused_topk_deepseek

    def call() -> tuple[Tensor, Tensor]:
        weights = logits.new_empty(len(logits), top_k)
        ids = torch.empty_like(weights, dtype=torch.int32)
        select(
            logits, options["bias"], options["num_groups"], options["top_groups"], top_k, scale, weights, ids
        )
        return weights, ids

    return call


def _flashinfer_log_probs(logits: Tensor, targets: Tensor, top_k: int | None, top_p: float) -> Call:
    sampling = import_module("flashinfer.sampling")

    def call() -> Tensor:
        probabilities = sampling.softmax(sampling.top_k_mask_logits(logits, top_k) if top_k else logits)
        if top_p < 1:
            probabilities = sampling.top_p_renorm_probs(probabilities, top_p)
        return torch.gather(probabilities, -1, targets[:, None]).squeeze(-1).log()

    return call


def _flashinfer_post(x: Tensor, residual: Tensor, post: Tensor, comb: Tensor) -> Call:
    return functools.partial(import_module("flashinfer.mhc").mhc_post, x, residual, post, comb)


def _flashinfer_pre(fn: Tensor, scale: Tensor, base: Tensor) -> Callable[[Tensor], tuple[Tensor, ...]]:
    """FlashInfer leaves the projection to its caller. This one is cuBLAS's, on weights rounded to bf16."""
    finish, weights = import_module("flashinfer.mhc").mhc_pre_big_fuse_with_prenorm, fn.bfloat16().T

    def pre(residual: Tensor) -> tuple[Tensor, ...]:
        mixes = torch.mm(residual.flatten(1), weights, out_dtype=torch.float32)
        post, comb, layer_input = finish(mixes, residual, scale, base, mhc_post_mult_value=2.0)
        return layer_input, post, comb

    return pre


def _liger_post(x: Tensor, residual: Tensor, post: Tensor, comb: Tensor) -> Call:
    """Straight into bf16, where Liger's autograd function writes fp32 and casts it in a second pass."""
    mix = import_module("liger_kernel.ops.mhc").mhc_post_res_fwd
    by_destination = comb.mT.contiguous()
    return lambda: mix(residual, x, post.squeeze(-1), by_destination, out=torch.empty_like(residual))


def _liger_pre(fn: Tensor, scale: Tensor, base: Tensor) -> Callable[[Tensor], tuple[Tensor, ...]]:
    """Also straight into bf16, and on weights rounded to bf16, which Liger needs to use the tensor cores."""
    liger, weights = import_module("liger_kernel.ops.mhc"), fn.T.bfloat16().contiguous()
    scales = [part.clone() for part in scale]

    def pre(residual: Tensor) -> tuple[Tensor, ...]:
        mixes, _ = liger.mhc_mm_norm_fwd(residual.flatten(1), weights, eps=1e-6)
        own_pre, post, comb = liger.mhc_split_sinkhorn_fwd(
            mixes, base, *scales, tmax=20, pre_eps=1e-6, sinkhorn_eps=1e-6, post_mult=2.0
        )
        layer_input = residual.new_empty(len(residual), residual.shape[-1])
        return liger.mhc_pre_fwd(residual, own_pre, out=layer_input), post[..., None], comb

    return pre


def _liger_log_probs(logits: Tensor, targets: Tensor, top_k: int | None, top_p: float) -> Call | None:
    if top_k or top_p < 1:
        return None
    select = import_module("liger_kernel.ops.grpo_loss").fused_selective_log_softmax
    with_last_position = torch.cat([logits, logits[:1]])[None]  # it expects one, and does not read it
    return lambda: select(with_last_position, targets[None], temperature=1.0)[0]


def _mhc_adapters(make_post: Callable[..., Call], make_pre: Callable[..., Any]) -> dict[str, Adapter]:
    def pre(residual: Tensor, **weights: Tensor) -> Call | None:
        return None if "norm_weight" in weights else functools.partial(make_pre(**weights), residual)

    def post_pre(x: Tensor, residual: Tensor, post: Tensor, comb: Tensor, **weights: Tensor) -> Call | None:
        if "norm_weight" in weights:
            return None
        first, second = make_post(x, residual, post, comb), make_pre(**weights)
        return lambda: (mixed := first(), *second(mixed))

    return {"mhc_post": make_post, "mhc_pre": pre, "mhc_post_pre": post_pre}


def _sglang_route(logits: Tensor, top_k: int, score: str, scale: float, **options: Any) -> Call | None:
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


def _sglang_quantize(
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


def _transformers_balance_loss(logits: list[Tensor], top_k: int, mask: Tensor) -> Call:
    loss = import_module("transformers.models.mixtral.modeling_mixtral").load_balancing_loss_func
    return functools.partial(loss, tuple(logits), logits[0].shape[-1], top_k, mask[None])


PEERS = (
    Peer(
        "FlashInfer",
        "flashinfer-python",
        {
            "route": _flashinfer_route,
            "log_probs": _flashinfer_log_probs,
            **_mhc_adapters(_flashinfer_post, _flashinfer_pre),
        },
    ),
    Peer("Liger", "liger-kernel", {"log_probs": _liger_log_probs, **_mhc_adapters(_liger_post, _liger_pre)}),
    Peer(
        "SGLang",
        "sglang",
        {
            "route": _sglang_route,
            "quantize": functools.partial(_sglang_quantize, False),
            "swiglu_quantize": functools.partial(_sglang_quantize, True),
        },
    ),
    Peer("transformers", "transformers", {"balance_loss": _transformers_balance_loss}),
)

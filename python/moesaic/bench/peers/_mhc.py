"""What the peers' hyper-connections have in common."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..timing import Call
from ..workload import Function
from .peer import Form

EPS = 1e-6
POST_FACTOR = 2.0
SINKHORN_ITERS = 20
CONSTANTS = (EPS, EPS, EPS, POST_FACTOR, SINKHORN_ITERS)
"""In the order of vLLM and SGLang, whose epsilons are for the RMS, for pre and for Sinkhorn."""

Pre = Callable[[Tensor], tuple[Tensor, ...]]


def normalized(layer_input: Tensor, norm_weight: Tensor | None) -> Tensor:
    """PyTorch's fused RMSNorm, for a kernel without its own."""
    if norm_weight is None:
        return layer_input
    return torch.nn.functional.rms_norm(layer_input, norm_weight.shape, norm_weight, EPS)


def separate_forms(bind_post: Function, make_pre: Callable[..., Pre], name: str = "") -> tuple[Form, ...]:
    """`mhc_post`, `mhc_pre`, and one after the other as `mhc_post_pre`."""

    def pre(residual: Tensor, **weights: Tensor) -> Call:
        return partial(make_pre(**weights), residual)

    def post_pre(x: Tensor, residual: Tensor, post: Tensor, comb: Tensor, **weights: Tensor) -> Call:
        first, second = bind_post(x, residual, post, comb), make_pre(**weights)
        return lambda: (mixed := first(), *second(mixed))

    return Form("mhc_post", bind_post, name), Form("mhc_pre", pre, name), Form("mhc_post_pre", post_pre, name)


class EngineKernels(NamedTuple):
    """vLLM and SGLang give these the same signatures."""

    post: Function
    pre: Function
    post_pre: Function
    head: Function


def engine_forms(load: Callable[[], EngineKernels]) -> tuple[Form, ...]:

    def bind_post(x: Tensor, residual: Tensor, post: Tensor, comb: Tensor) -> Call:
        return partial(load().post, x, residual, post, comb)

    def make_pre(fn: Tensor, scale: Tensor, base: Tensor, norm_weight: Tensor | None = None) -> Pre:
        kernel = partial(load().pre, norm_weight=norm_weight, norm_eps=EPS)

        def pre(residual: Tensor) -> tuple[Tensor, ...]:
            post, comb, layer_input = kernel(residual, fn, scale, base, *CONSTANTS)
            return layer_input, post, comb

        return pre

    def fused(norm_weight: Tensor | None = None, **inputs: Tensor) -> Call:
        kernel = partial(load().post_pre, norm_weight=norm_weight, norm_eps=EPS)
        tensors = [inputs[name] for name in ("x", "residual", "post", "comb", "fn", "scale", "base")]

        def call() -> tuple[Tensor, ...]:
            residual, post, comb, layer_input = kernel(*tensors, *CONSTANTS)
            return residual, layer_input, post, comb

        return call

    def head(
        residual: Tensor, fn: Tensor, scale: Tensor, base: Tensor, norm_weight: Tensor | None = None
    ) -> Call:
        kernel = load().head
        return lambda: normalized(kernel(residual, fn, scale, base, EPS, EPS), norm_weight)

    return (
        *separate_forms(bind_post, make_pre, "separate"),
        Form("mhc_post_pre", fused, "fused"),
        Form("mhc_head", head),
    )

"""FlashInfer: grouped routing, log-probabilities, sampling and hyper-connections."""

from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

import moesaic

from ..agreement import Mismatch
from ..timing import Call
from ..workload import Inputs, Workload, tensors_in
from . import _mhc, _top_k_first
from .peer import Form, Peer

_OUTSIDE_SHARE = 0.05  # it keeps every token that ties with the last one of the set
_STANDARD_ERRORS = 5


def _route(logits: Tensor, top_k: int, scale: float, **options: Any) -> Call | None:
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


def _fused_log_probs(logits: Tensor, targets: Tensor, top_k: int | None, top_p: float) -> Call:
    """It takes filters only in its batch-invariant mode."""
    log_probs = import_module("flashinfer.sampling").log_probs
    filters = {"top_k": top_k, "top_p": top_p if top_p < 1 else None}
    return partial(log_probs, logits, targets, batch_invariant=True, **filters)


def _top_k_log_probs(**inputs: Any) -> Call | None:
    return _top_k_first.bind(import_module("flashinfer.topk").top_k, **inputs)


def _renormalized_log_probs(logits: Tensor, targets: Tensor, top_k: int | None, top_p: float) -> Call:
    sampling = import_module("flashinfer.sampling")

    def call() -> Tensor:
        probabilities = sampling.softmax(sampling.top_k_mask_logits(logits, top_k) if top_k else logits)
        if top_p < 1:
            probabilities = sampling.top_p_renorm_probs(probabilities, top_p)
        return torch.gather(probabilities, -1, targets[:, None]).squeeze(-1).log()

    return call


class Draw(Form):
    """A sampler with its own random numbers, so its tokens differ from ours."""

    def require_agreement(self, workload: Workload, inputs: Inputs, call: Call) -> None:
        tokens = tensors_in(call())[0].long()
        theirs = moesaic.log_probs(inputs["logits"], tokens, top_k=inputs["top_k"], top_p=inputs["top_p"])
        ours, inside = tensors_in(workload.bind(workload.kernel(), inputs)())[1], theirs.isfinite()
        if (outside := int((~inside).sum())) > _OUTSIDE_SHARE * len(tokens):
            raise Mismatch(f"{outside} of {len(tokens)} tokens are outside the kept set")
        gaps = (theirs - ours)[inside]
        if len(gaps) > 1 and gaps.mean().abs() > _STANDARD_ERRORS * gaps.std() / len(gaps) ** 0.5:
            raise Mismatch(f"its tokens' mean log-probability is {gaps.mean():.2f} from that of ours")


def _sample(logits: Tensor, uniform: Tensor, top_k: int | None, top_p: float) -> Call:
    """It returns no log-probability."""
    sampling = import_module("flashinfer.sampling")
    seeded = {"seed": 0, "offset": 0}
    if top_k:
        return partial(sampling.top_k_top_p_sampling_from_logits, logits, top_k, top_p, **seeded)
    if top_p < 1:
        return lambda: sampling.top_p_sampling_from_probs(sampling.softmax(logits), top_p, **seeded)
    return partial(sampling.sampling_from_logits, logits, **seeded)


def _post(x: Tensor, residual: Tensor, post: Tensor, comb: Tensor) -> Call:
    return partial(import_module("flashinfer.mhc").mhc_post, x, residual, post, comb)


def _pre(fn: Tensor, scale: Tensor, base: Tensor, norm_weight: Tensor | None = None) -> _mhc.Pre:
    """FlashInfer leaves the projection to its caller. This one is cuBLAS's, on weights rounded to bf16."""
    finish, weights = import_module("flashinfer.mhc").mhc_pre_big_fuse_with_prenorm, fn.bfloat16().T

    def pre(residual: Tensor) -> tuple[Tensor, ...]:
        mixes = torch.mm(residual.flatten(1), weights, out_dtype=torch.float32)
        post, comb, layer_input = finish(mixes, residual, scale, base, *_mhc.CONSTANTS)
        return _mhc.normalized(layer_input, norm_weight), post, comb

    return pre


PEER = Peer(
    "FlashInfer",
    "flashinfer-python",
    (
        Form("route", _route),
        Form("log_probs", _fused_log_probs, "fused"),
        Form("log_probs", _top_k_log_probs, "top-k first"),
        Form("log_probs", _renormalized_log_probs, "whole rows"),
        Draw("sample", _sample),
        *_mhc.separate_forms(_post, _pre),
    ),
)

"""SonicMoE: the expert layer in 16 bits, with its backward pass."""

from importlib import import_module

import torch
from torch import Tensor

from .peer import Peer, unquantized_experts


def _run_experts(x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    """Its layer for a fixed top-k, from after the router. Its call for given ids lets k vary."""
    sonic = import_module("sonicmoe.functional")
    (tokens, top_k), experts = ids.shape, len(down)
    counts, offsets, *orders = (ids.new_empty(size) for size in (experts, experts + 1, *[ids.numel()] * 3))
    sonic.TC_topk_router_metadata_triton(ids, experts, counts, offsets, *orders)
    routing = (top_k, *orders, None, False, sonic.ActivationType.SWIGLU)
    inference, gate_then_up = not (torch.is_grad_enabled() and x.requires_grad), True
    activation, gated = sonic._UpProjection.apply(
        x, gate_up.permute(1, 2, 0), None, offsets, ids.numel(), *routing, inference, gate_then_up
    )
    y: Tensor = sonic._DownProjection.apply(
        activation, gated, down.permute(1, 2, 0), None, weights, offsets, tokens, *routing
    )
    return y


PEER = Peer("SonicMoE", "sonic-moe", (unquantized_experts(_run_experts),), {"experts": _run_experts})

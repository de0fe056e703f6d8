"""transformers: the balance loss on a GPU, and the experts on the CPU."""

import functools
from importlib import import_module

import torch
from torch import Tensor

from ..timing import Call
from ..workload import Function
from .peer import Form, Peer

_MAX_BATCHED_PICKS = 64  # batched_mm copies an expert's weights for each pick


@functools.cache
def _loss(compiled: bool) -> Function:
    loss: Function = import_module("transformers.models.mixtral.modeling_mixtral").load_balancing_loss_func
    return torch.compile(loss, dynamic=False) if compiled else loss


def _balance_loss(compiled: bool, logits: list[Tensor], top_k: int, mask: Tensor) -> Call:
    return functools.partial(_loss(compiled), tuple(logits), logits[0].shape[-1], top_k, mask[None])


@functools.cache
def _experts_module(implementation: str, experts: int, hidden: int, intermediate: int) -> torch.nn.Module:
    qwen = import_module("transformers.models.qwen3_moe.modeling_qwen3_moe")
    config = qwen.Qwen3MoeConfig(num_experts=experts, hidden_size=hidden, moe_intermediate_size=intermediate)
    config._experts_implementation = implementation
    with torch.device("meta"):
        module: torch.nn.Module = qwen.Qwen3MoeExperts(config)
    del module.gate_up_proj, module.down_proj  # so that plain tensors can take their names
    return module


def _run_experts(
    implementation: str, x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor
) -> Tensor:
    module = _experts_module(implementation, *down.shape)
    vars(module).update(gate_up_proj=gate_up, down_proj=down)
    y: Tensor = module(x, ids.long(), weights.to(x.dtype))
    vars(module).update(gate_up_proj=None, down_proj=None)
    return y


def _experts(
    implementation: str, x: Tensor, ids: Tensor, weights: Tensor, **parameters: Tensor
) -> Call | None:
    if implementation == "batched_mm" and ids.numel() > _MAX_BATCHED_PICKS:
        return None
    return functools.partial(_run_experts, implementation, x, ids.long(), weights.to(x.dtype), **parameters)


CPU_PEER = Peer(
    "transformers",
    "transformers",
    tuple(
        Form("experts", functools.partial(_experts, implementation), implementation)
        for implementation in ("eager", "grouped_mm", "batched_mm")
    ),
    {"experts": functools.partial(_run_experts, "grouped_mm")},
    device_type="cpu",
)

PEER = Peer(
    "transformers",
    "transformers",
    (
        Form("balance_loss", functools.partial(_balance_loss, False), "eager"),
        Form("balance_loss", functools.partial(_balance_loss, True), "compiled"),
    ),
)

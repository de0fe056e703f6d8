"""Exact mode's linear layers and dense MLPs.

On the CPU, PyTorch computes SiLU and sigmoid in one way for whole vectors and in another for the elements
that are left over. Which those are depends on the batch, so the kernels take the place of both functions.
"""

from typing import Any

import torch
from torch import Tensor

from moesaic import _ops

from ._experts import check_plain_weights, is_silu
from ._replacement import CannotSwap, Forward, Module, Random, Replacement, StandIn
from ._routing import TRIAL_HIDDEN, TrialLinear, as_rows

KIND = "linear"


def _linear(layer: Module, input: Tensor, product: Forward = _ops.linear) -> Any:
    """Through `product`, a head gives log-probs in place of logits."""
    return product(input, layer.weight, bias=layer.bias)


def _linear_trial(forward: Forward, layer: Module, random: Random) -> dict[str, Tensor]:
    check_plain_weights(layer)
    return {"outputs": forward(StandIn(layer, weight=random(3, 4), bias=random(3)), random(2, 4))}


def _mlp(mlp: Module, x: Tensor) -> Any:
    return mlp.down_proj(_ops.swiglu(torch.cat([mlp.gate_proj(x), mlp.up_proj(x)], -1)))


def _mlp_trial(forward: Forward, mlp: Module, random: Random) -> dict[str, Tensor]:
    if not is_silu(mlp.act_fn):
        raise CannotSwap("its activation is not SiLU")
    layers = {name: TrialLinear(random, TRIAL_HIDDEN) for name in ("gate_proj", "up_proj", "down_proj")}
    return {"outputs": forward(StandIn(mlp, act_fn=StandIn(mlp.act_fn), **layers), random(8, TRIAL_HIDDEN))}


def _qwen2_block(block: Module, hidden_states: Tensor) -> Any:
    """`route` gives the sigmoid of the shared expert's gate, as the weight of the only expert of a router."""
    rows = as_rows(hidden_states)
    shared = block.shared_expert(rows)
    _, weights, ids = block.gate(rows)
    routed = block.experts(rows, ids, weights)
    logit = block.shared_expert_gate(rows)
    share, _ = _ops.route(logit, 1, score="sigmoid", renormalize=False)
    return (routed + share.to(logit.dtype) * shared).reshape(hidden_states.shape)


def _qwen2_block_trial(forward: Forward, block: Module, random: Random) -> dict[str, Tensor]:
    stand_in = StandIn(
        block,
        gate=lambda x: (None, x.cos(), x.argsort()),
        experts=lambda x, ids, weights: x.gather(-1, ids) * weights,
        shared_expert=TrialLinear(random, TRIAL_HIDDEN),
        shared_expert_gate=TrialLinear(random, 1),
    )
    return {"hidden states": forward(stand_in, random(2, 4, TRIAL_HIDDEN))}


LINEAR = Replacement(KIND, _linear, _linear_trial)
MLP = Replacement("activation", _mlp, _mlp_trial, inlined_children=("act_fn",))
QWEN2_BLOCK = Replacement("activation", _qwen2_block, _qwen2_block_trial)

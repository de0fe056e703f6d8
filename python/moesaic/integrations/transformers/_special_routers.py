"""Routers with other arguments or results than logits, weights and ids."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from moesaic import _ops

from ._replacement import Forward, LiveStandIn, Module, Random, Replacement, StandIn
from ._routing import (
    TRIAL_HIDDEN,
    TRIAL_TOKENS,
    Gate,
    TrialLinear,
    as_rows,
    by_expert,
    linear,
    linear_without_autocast,
    route,
    trial_router,
)

Results = dict[str, Tensor]

_router = functools.partial(Replacement, "router", routes_tokens=True)


def _llama4(self: Module, hidden_states: Tensor, routing: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Every expert gets a weight, which is 0 unless it won."""
    logits = nn.Linear.forward(self, hidden_states)
    weights, ids = route(logits, self.top_k, routing, {"score": "sigmoid", "renormalize": False})
    # On CUDA a bad id comes back as -2 with a NaN weight, which must not become an index.
    return torch.zeros_like(logits).scatter_add(-1, ids.clamp_min(0), weights.to(logits.dtype)), logits


def _llama4_trial(forward: Forward, router: Module, random: Random) -> Results:
    weights, logits = forward(
        trial_router(router, random, router.num_experts), random(TRIAL_TOKENS, TRIAL_HIDDEN)
    )
    return {"logits": logits, "weights": weights}


def _gemma4(self: Module, hidden_states: Tensor, routing: Tensor | None = None) -> tuple[Tensor, ...]:
    """Each expert has a learned scale, and probabilities take the place of the logits."""
    logits = self.proj(self.norm(hidden_states) * self.scale * self.scalar_root_size)
    weights, ids = route(logits, self.config.top_k_experts, routing, {})
    return logits.softmax(-1, dtype=torch.float32), weights * self.per_expert_scale[ids], ids


def _gemma4_trial(forward: Forward, router: Module, random: Random) -> Results:
    experts = router.config.num_experts
    stand_in = StandIn(
        router,
        norm=torch.tanh,
        scale=random(TRIAL_HIDDEN) / router.scalar_root_size,
        proj=TrialLinear(random, experts),
        per_expert_scale=random(experts),
    )
    probabilities, weights, ids = forward(stand_in, random(TRIAL_TOKENS, TRIAL_HIDDEN))
    return by_expert(weights, ids, probabilities=probabilities)


def _inkling(
    gate: Gate, self: Module, hidden_states: Tensor, routing: Tensor | None = None
) -> tuple[Tensor, ...]:
    """The shared experts have the last logits. They always win, and are normalised with the winners."""
    logits, top_k = gate(self, as_rows(hidden_states)), self.top_k
    routed, shared = logits.split([self.num_experts, self.n_shared_experts], -1)
    _, ids = route(
        routed.detach(), top_k, routing, {"score": "sigmoid", "bias": self.e_score_correction_bias}
    )
    # The original normalises logarithms, which cannot underflow. On CUDA, a bad id comes back as -2.
    winners = routed.gather(-1, ids.clamp_min(0)).masked_fill(ids < 0, torch.nan)
    weights = nn.functional.logsigmoid(torch.cat([winners, shared], -1).float()).softmax(-1)
    weights = (weights * (self.route_scale * self.global_scale.float())).to(hidden_states.dtype)
    return routed, weights[:, :top_k].contiguous(), ids, weights[:, top_k:].contiguous()


def _inkling_trial(forward: Forward, router: Module, random: Random) -> Results:
    weight = random(router.num_experts + router.n_shared_experts, TRIAL_HIDDEN)
    stand_in = StandIn(
        trial_router(router, random, router.num_experts), weight=weight, global_scale=random(1)
    )
    logits, weights, ids, shared = forward(stand_in, random(2, TRIAL_TOKENS // 2, TRIAL_HIDDEN))
    return by_expert(weights, ids, logits=logits, shared_weights=shared)


def _zaya(
    self: Module, hidden_states: Tensor, router_states: Tensor | None = None, routing: Tensor | None = None
) -> tuple[Tensor, ...]:
    """The gate is an MLP with a state that passes from layer to layer. Its last logit is for no expert."""
    states = self.down_proj(hidden_states)
    if self.use_eda and router_states is not None:
        states = states + router_states * self.router_states_scale
    logits = as_rows(self.router_mlp(states))
    weights, ids = route(logits, self.top_k, routing, {"bias": self.balancing_biases, "renormalize": False})
    no_expert = ids == self.config.num_experts
    return (
        logits,
        weights.to(logits.dtype).masked_fill(no_expert, 0),
        ids.masked_fill(no_expert, 0),
        states.clone(),
    )


def _zaya_trial(forward: Forward, router: Module, random: Random) -> Results:
    stand_in = StandIn(
        router,
        down_proj=torch.tanh,
        router_states_scale=random(TRIAL_HIDDEN),
        router_mlp=TrialLinear(random, router.num_router_classes),
        balancing_biases=0.1 * random(router.num_router_classes).float(),
    )
    logits, weights, ids, states = forward(stand_in, *random(2, 1, TRIAL_TOKENS, TRIAL_HIDDEN))
    return by_expert(weights, ids, logits=logits, states=states)


def _jetmoe(self: Module, hidden_states: Tensor, routing: Tensor | None = None) -> tuple[Any, ...]:
    """Also sorts the picks by expert, and like the original gives the experts' loads as a list."""
    if routing is not None:
        raise ValueError("routing: JetMoE's layers have two routers each, so one set of ids cannot serve")
    logits = self.layer(hidden_states).float()
    weights, ids = _ops.route(logits, self.top_k)
    plan = _ops.plan_dispatch(ids, self.num_experts)
    picks, row_weights = plan.picks.long(), _ops.dispatch_weights(weights, plan).to(hidden_states.dtype)
    return picks, picks // self.top_k, row_weights, plan.counts.tolist(), logits


def _jetmoe_trial(forward: Forward, router: Module, random: Random) -> Results:
    stand_in = trial_router(router, random, router.num_experts)
    picks, tokens, weights, counts, logits = forward(stand_in, random(TRIAL_TOKENS, TRIAL_HIDDEN))
    experts = torch.repeat_interleave(torch.tensor(counts))
    order = picks.argsort()  # The order of an expert's rows has no meaning.
    return {"logits": logits, "ids": experts[order], "tokens": tokens[order], "weights": weights[order]}


_METHOD = "route_tokens_to_experts"


def _in_a_block(method: Forward, trial: Callable[[Forward, Module, Random], Results]) -> Replacement:
    """For a block that routes in a method. Its own `forward` runs, so the trial compares just the methods."""

    def forward(block: Module, *args: Any, routing: Tensor | None = None, **kwargs: Any) -> Any:
        stand_in = LiveStandIn(block, **{_METHOD: functools.partial(method, block, routing)})
        return block._moesaic_swap.original(stand_in, *args, **kwargs)

    def method_trial(given: Forward, block: Module, random: Random) -> Results:
        ours = functools.partial(method, block, None)
        return trial(ours if given is forward else getattr(block, _METHOD), block, random)

    return _router(forward, method_trial, inlined_methods=(_METHOD,))


def _dbrx(block: Module, routing: Tensor | None, logits: Tensor) -> tuple[Tensor, Tensor]:
    order = block.moe_normalize_expert_weights
    weights, ids = route(logits, block.top_k, routing, {"renormalize": order == 1})
    if order not in (None, 1):
        weights = weights / torch.linalg.vector_norm(weights, order, dim=-1, keepdim=True)
    return weights.to(logits.dtype), ids


def _dbrx_trial(method: Forward, block: Module, random: Random) -> Results:
    return by_expert(*method(random(TRIAL_TOKENS, block.experts.num_experts)))


def _jamba(
    block: Module, routing: Tensor | None, hidden_states: Tensor, logits: Tensor
) -> tuple[Tensor, Tensor]:
    weights, ids = route(logits, block.top_k, routing, {"renormalize": False})
    return ids, weights.to(hidden_states.dtype)


def _jamba_trial(method: Forward, block: Module, random: Random) -> Results:
    ids, weights = method(random(TRIAL_TOKENS, TRIAL_HIDDEN), random(TRIAL_TOKENS, block.num_experts))
    return by_expert(weights, ids)


def _aria(block: Module, routing: Tensor | None, logits: Tensor) -> tuple[Tensor, Tensor]:
    weights, ids = route(logits, block.config.moe_topk, routing, {})
    return ids, weights.to(logits.dtype)


def _aria_trial(method: Forward, block: Module, random: Random) -> Results:
    ids, weights = method(random(TRIAL_TOKENS, block.config.moe_num_experts))
    return by_expert(weights, ids)


LLAMA4 = _router(_llama4, _llama4_trial)
GEMMA4 = _router(_gemma4, _gemma4_trial)
INKLING = tuple(
    _router(functools.partial(_inkling, gate), _inkling_trial) for gate in (linear_without_autocast, linear)
)
ZAYA = _router(_zaya, _zaya_trial)
JETMOE = _router(_jetmoe, _jetmoe_trial)
DBRX_BLOCK = _in_a_block(_dbrx, _dbrx_trial)
JAMBA_BLOCK = _in_a_block(_jamba, _jamba_trial)
ARIA_BLOCK = _in_a_block(_aria, _aria_trial)

"""The terms in which routers are written: a gate, one call of `route`, and a trial."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional

from moesaic import _ops

from ._replacement import Forward, Module, Random, Replacement, StandIn
from ._swap import SWAP_ATTRIBUTE

Gate = Callable[[Module, Tensor], Tensor]
"""From a router and its input, the logits."""

TRIAL_TOKENS, TRIAL_HIDDEN = 16, 4


def _product(router: Module) -> Callable[[Tensor, Tensor], Tensor]:
    swap = getattr(router, SWAP_ATTRIBUTE, None)
    return _ops.linear if swap is not None and swap.is_exact else functional.linear


def linear(router: Module, x: Tensor) -> Tensor:
    return _product(router)(x, router.weight)


def linear_in_fp32(router: Module, x: Tensor) -> Tensor:
    """Autocast still rounds it, as it does the original."""
    return _product(router)(x.float(), router.weight.float())


def linear_without_autocast(router: Module, x: Tensor) -> Tensor:
    device_type = x.device.type
    if device_type == "meta" or not torch.is_autocast_enabled(device_type):
        return linear_in_fp32(router, x)
    with torch.autocast(device_type, enabled=False):
        return linear_in_fp32(router, x)


def as_rows(x: Tensor) -> Tensor:
    return x if x.dim() == 2 else x.reshape(-1, x.shape[-1])


def route(
    logits: Tensor, top_k: int, routing: Tensor | None, options: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    """`_ops.route`, with int64 ids. Where `routing`, [tokens, k], has an id, that is weighed instead."""
    if routing is not None:
        _, chosen = _ops.route(logits.detach(), top_k, **options)
        options = options | {"ids": _completed(routing.to(logits.device), as_rows(chosen)).view(chosen.shape)}
    weights, ids = _ops.route(logits, top_k, **options)
    return weights, ids.long()


def _completed(given: Tensor, chosen: Tensor) -> Tensor:
    """Fills each -1 with the best of the router's own picks that the token does not have yet."""
    if given.shape != chosen.shape:
        raise ValueError(
            f"routing: expected {chosen.shape[1]} ids for each of a router's {chosen.shape[0]} tokens, "
            f"got {given.shape[1]} for each of {given.shape[0]}"
        )
    taken = (chosen[:, :, None] == given[:, None, :]).any(-1)
    spare = chosen.gather(-1, taken.argsort(dim=-1, stable=True))
    is_open = given == -1
    return torch.where(is_open, spare.gather(-1, is_open.cumsum(-1) - is_open.long()), given)


@dataclass(frozen=True)
class Router:
    """A router that returns its logits, its weights and its ids."""

    gate: Gate = linear
    options: Callable[..., dict[str, Any]] = lambda router: {}
    """`route`'s keywords, from the router and the other arguments of its `forward`."""
    choose: Callable[[Module, Tensor], Tensor] | None = None
    """The ids, from the logits, if `route` cannot both choose and weigh in one call."""
    rescale: Callable[[Module, Tensor], Tensor] | None = None
    """What becomes of the fp32 weights."""
    dtype: Literal["logits", "input", "float32"] = "logits"
    """The weights' dtype."""
    flattens: bool = True
    """Whether it turns its input into [tokens, hidden]."""
    returns: tuple[str, ...] | None = None
    """Another order of "logits", "weights" and "ids"."""
    experts: Callable[[Module], int] = lambda router: router.num_experts
    """The number of logits, for the trial."""
    made_up: Callable[[Module, Random], dict[str, Any]] = lambda router, random: {}
    """The attributes that the trial must replace, besides those of `trial_router`."""

    def forward(
        self, router: Module, hidden_states: Tensor, *args: Any, routing: Tensor | None = None, **kwargs: Any
    ) -> tuple[Tensor, ...]:
        logits = self.gate(router, as_rows(hidden_states) if self.flattens else hidden_states)
        options = self.options(router, *args, **kwargs)
        if self.choose is not None:
            options["ids"] = self.choose(router, logits)
        weights, ids = route(logits, router.top_k, routing, options)
        if self.rescale is not None:
            weights = self.rescale(router, weights)
        if self.dtype != "float32":
            weights = weights.to(logits.dtype if self.dtype == "logits" else hidden_states.dtype)
        if self.returns is None:
            return logits, weights, ids
        results = {"logits": logits, "weights": weights, "ids": ids}
        return tuple(results[name] for name in self.returns)

    def trial(self, forward: Forward, router: Module, random: Random) -> dict[str, Tensor]:
        stand_in = trial_router(router, random, self.experts(router))
        stand_in = StandIn(stand_in, **self.made_up(stand_in, random))
        tokens = (2, TRIAL_TOKENS // 2) if self.flattens else (TRIAL_TOKENS,)
        # The second argument is the tokens' ids for a hash router, and the bias for any other.
        token_ids, bias = random(*tokens).flatten().argsort().view(tokens), stand_in.e_score_correction_bias
        others = [token_ids if name == "input_ids" else bias for name in router._moesaic_swap.parameters[1:]]
        results = forward(stand_in, random(*tokens, TRIAL_HIDDEN), *others)
        return by_expert(**dict(zip(self.returns or ("logits", "weights", "ids"), results, strict=True)))

    def replacement(self, routes_tokens: bool = True, **inlined: Any) -> Replacement:
        return Replacement("router", self.forward, self.trial, routes_tokens=routes_tokens, **inlined)


class TrialLinear:
    """Stands in for a submodule that both sides call. The real one may hold adapters or quantized weights."""

    def __init__(self, random: Random, out_features: int) -> None:
        self.weight, self.in_features = random(out_features, TRIAL_HIDDEN), TRIAL_HIDDEN

    def __call__(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.weight)


def trial_router(router: Module, random: Random, experts: int) -> StandIn:
    """One set of made-up tensors serves all routers, each of which reads those that it has."""
    bias, inlined = 0.1 * random(experts).float(), router._moesaic_swap.replacement.inlined_children
    children = {
        name: StandIn(child, e_score_correction_bias=bias[None])
        if name in inlined
        else TrialLinear(random, experts)
        for name, child in router.named_children()
    }
    weights = {"weight": random(experts, TRIAL_HIDDEN), "e_score_correction_bias": bias}
    return StandIn(router, hidden_dim=TRIAL_HIDDEN, **weights, **children)


def by_expert(weights: Tensor, ids: Tensor, **others: Tensor) -> dict[str, Tensor]:
    """A trial's results. The order of a token's picks has no meaning, so they are sorted."""
    ids, order = ids.sort()
    return {**others, "ids": ids, "weights": weights.gather(-1, order)}

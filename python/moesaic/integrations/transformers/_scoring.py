"""Log-probs of a batch's completions from an exact model, without its logits.

They are computed inside the model's call and its head's, where DDP and FSDP2 expect weights to be used.
"""

import functools
import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from moesaic import _ops

from ._replacement import Forward, Module
from ._subclass import ensure_exact
from ._swap import is_exact

_KEYWORD = "moesaic_request"

_Protected = tuple[Tensor, Tensor]
"""An fp32 result and its bits. FSDP2's mixed precision rounds every floating tensor that a unit returns."""


@dataclass(frozen=True)
class Request:
    length: int
    """That of the completions, which are the last columns of the batch."""
    temperature: float
    kept: Tensor | None
    with_entropy: bool
    with_balance_loss: bool


def install(model: Module) -> None:
    """Lets `score` call this language model, and any wrapper that it has or gets."""
    forward = functools.partial(_forward, model, model.forward)
    vars(forward)["replaced"] = vars(model).get("forward")
    vars(forward)["__signature__"] = inspect.signature(model.forward)  # `generate` reads it.
    model.forward = forward


def remove_unless_exact(model: Module) -> None:
    """Under a later wrapper it stays, and passes every ordinary call on."""
    forward: Any = vars(model).get("forward")
    if getattr(forward, "func", None) is not _forward or is_exact(model.base_model):
        return
    del model.forward
    if forward.replaced is not None:
        model.forward = forward.replaced


def score(model: Module, input_ids: Tensor, attention_mask: Tensor, request: Request) -> dict[str, Tensor]:
    """Has "log_probs", and "entropy" and "aux_loss" if they are asked for. Padding gets zeros."""
    results = model(input_ids=input_ids, attention_mask=attention_mask, **{_KEYWORD: request})
    return {name: _restored(*result) for name, result in results.items()}


def _protected(values: Tensor) -> _Protected:
    return values, values.detach().view(torch.int32)


def _restored(rounded: Tensor, bits: Tensor) -> Tensor:
    """The exact values, with the gradient of the rounded ones."""
    return bits.view(torch.float32) + (rounded - rounded.detach())


def _forward(model: Module, previous: Forward, *args: Any, **kwargs: Any) -> Any:
    request = kwargs.get(_KEYWORD)
    if request is None:
        return previous(*args, **kwargs)
    ensure_exact(model)  # PEFT calls `forward` itself, and so runs no hook.
    input_ids, mask = kwargs["input_ids"], kwargs["attention_mask"]
    options = {"output_router_logits": True} if request.with_balance_loss else {}
    output = model.model(input_ids=input_ids, attention_mask=mask, use_cache=False, **options)
    live = mask[:, -request.length :] != 0
    head = functools.partial(_head, model.config, request, input_ids[:, -request.length :], live)
    results = model.lm_head(output.last_hidden_state[:, -request.length - 1 : -1][live], product=head)
    if request.with_balance_loss:
        results["aux_loss"] = _protected(_balance_loss(model.config, output.router_logits, mask))
    return results


def _head(
    config: Any, request: Request, tokens: Tensor, live: Tensor, hidden: Tensor, weight: Tensor, bias: Tensor
) -> dict[str, _Protected]:
    is_scaled = config.model_type == "granitemoe"
    results = _ops.linear_log_probs(
        hidden,
        weight,
        tokens[live],
        bias=bias,
        transform=(lambda logits: logits / config.logits_scaling) if is_scaled else None,
        entropy="full" if request.with_entropy else None,
        temperature=request.temperature,
        kept=None if request.kept is None else request.kept[live],
    )
    named = zip(("log_probs", "entropy"), results if request.with_entropy else [results], strict=False)
    return {name: _protected(each.new_zeros(live.shape).masked_scatter(live, each)) for name, each in named}


def _balance_loss(config: Any, router_logits: tuple[Tensor, ...] | None, mask: Tensor) -> Tensor:
    if not router_logits:  # transformers 5.17 records none for GraniteMoE, and TRL then adds no loss either.
        return mask.new_zeros((), dtype=torch.float32)
    return _ops.balance_loss(router_logits, config.num_experts_per_tok, mask=mask.flatten())

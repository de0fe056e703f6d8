"""The balance loss of a causal language model.

The model's own `forward` still runs, on a stand-in whose backbone keeps the router logits to itself. Seeing
none, it skips its loss, and we add ours. The real backbone and its hooks get and give what they always do.
"""

from typing import Any

import torch
from torch import Tensor

from moesaic import _ops

from ._masks import cached_length, live_tokens
from ._replacement import Forward, Module, Random, Replacement, StandIn

_FLAG = "output_router_logits"


class _RouterLogitsTap:
    """Stands in for the backbone during one call."""

    def __init__(self, backbone: Module, pass_flag: bool) -> None:
        self.backbone = backbone
        self.flag = {_FLAG: True} if pass_flag else {}
        self.router_logits: tuple[Tensor, ...] | None = None
        self.live: Tensor | None = None

    def __call__(self, **arguments: Any) -> StandIn:
        mask = arguments.get("attention_mask")
        past = 0 if mask is None else cached_length(arguments)  # before the backbone extends the cache
        del arguments[_FLAG]
        outputs = self.backbone(**arguments, **self.flag)
        self.router_logits = outputs.router_logits
        batch, length = outputs.last_hidden_state.shape[:2]
        self.live = live_tokens(mask, batch, length, past)
        return StandIn(outputs, router_logits=None)


def _causal_lm(self: Module, *args: Any, **kwargs: Any) -> Any:
    swap = self._moesaic_swap
    arguments = swap.by_name(args, kwargs)
    if not _wants_router_logits(self, arguments):
        return NotImplemented
    # In versions where the flag is not a parameter, the backbone reads it from the config if it is not given.
    tap = _RouterLogitsTap(self.model, pass_flag=_FLAG in arguments or _FLAG in swap.parameters)
    output = swap.original(StandIn(self, model=tap), **arguments | {_FLAG: False, "return_dict": True})
    output = _with_balance_loss(self, output, tap)
    return_dict = arguments.get("return_dict")
    return output if (self.config.return_dict if return_dict is None else return_dict) else output.to_tuple()


def _wants_router_logits(model: Module, arguments: dict[str, Any]) -> bool:
    """None means the config's value only in versions where the flag is a parameter of `forward`."""
    default = getattr(model.config, _FLAG, False)
    wanted = arguments.get(_FLAG, default)
    return bool(default if wanted is None and _FLAG in model._moesaic_swap.parameters else wanted)


def _with_balance_loss(model: Module, output: Any, tap: _RouterLogitsTap) -> Any:
    if not tap.router_logits:
        if output.loss is not None:
            raise RuntimeError(
                f"{_FLAG} is set, but transformers recorded no router logits, so there is no balance loss "
                "to add. It records none for a backbone that is itself an FSDP unit, or that was unpickled "
                "in a process which has not constructed such a model"
            )
        return output
    aux_loss = _balance_loss(tap.router_logits, model.num_experts_per_tok, tap.live)
    fields = {**output, "aux_loss": aux_loss, "router_logits": tap.router_logits}
    if output.loss is not None:
        fields["loss"] = output.loss + model.router_aux_loss_coef * aux_loss.to(output.loss.device)
    return type(output)(**fields)  # A new one has its fields in order, which `to_tuple` relies on.


def _balance_loss(router_logits: tuple[Tensor, ...], top_k: int, live: Tensor | None) -> Tensor:
    device = router_logits[0].device
    mask = None if live is None else live.flatten().to(device)
    return _ops.balance_loss([layer.to(device) for layer in router_logits], top_k, mask=mask)


def _trial(forward: Forward, model: Module, random: Random) -> dict[str, Tensor]:
    """A training step with padding, on a made-up backbone, head and language-model loss."""
    from transformers.modeling_outputs import MoeModelOutputWithPast

    batch, length, hidden = 2, 4, 8
    hidden_states: Any = random(batch, length, hidden)
    router_logits: Any = tuple(random(batch * length, model.num_experts) for _ in range(2))

    def backbone(**arguments: Any) -> Any:
        recorded = router_logits if arguments.get(_FLAG) else None
        return MoeModelOutputWithPast(last_hidden_state=hidden_states, router_logits=recorded)

    stand_in = StandIn(
        model,
        model=backbone,
        lm_head=torch.tanh,
        loss_function=lambda logits, *args, **kwargs: logits.float().mean(),
        router_aux_loss_coef=0.5,
    )
    mask = (random(batch, length) > 0).long()
    arguments = {"attention_mask": mask, "labels": mask, "num_items_in_batch": 3, "return_dict": True}
    output = forward(stand_in, mask, **arguments, **{_FLAG: True})
    return {**output, "router_logits": torch.stack(output.router_logits)}


BALANCE_LOSS = Replacement(
    "balance loss", _causal_lm, _trial, inlined_functions=("load_balancing_loss_func",)
)

"""The balance loss of a language model.

The model's own `forward` still runs, on a stand-in whose backbone keeps the router logits to itself. Seeing
none, it skips its loss, and we add ours. The real backbone and its hooks get and give what they always do.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from moesaic import _ops

from ._masks import cached_length, live_tokens
from ._replacement import CannotSwap, Forward, LiveStandIn, Module, Random, Replacement, StandIn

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

    def __getattr__(self, name: str) -> Any:
        return getattr(self.backbone, name)


def _text_config(model: Module) -> Any:
    config = model.config
    return config.text_config if "text_config" in config.sub_configs else config


@dataclass(frozen=True)
class _BalanceLoss:
    """Where a model keeps what its loss needs."""

    backbone: str = "model"
    sizes: Callable[[Module], Any] = lambda model: model
    """What holds `num_experts` and `num_experts_per_tok`."""
    coefficient: Callable[[Module], float] = lambda model: model.router_aux_loss_coef
    follows_config: bool = True
    """Whether the config's flag is enough to ask for the loss."""
    returns_logits: bool = True
    """Whether the output has the router logits too."""

    def forward(self, model: Module, *args: Any, **kwargs: Any) -> Any:
        swap = model._moesaic_swap
        arguments = swap.by_name(args, kwargs)
        if not self._is_wanted(model, arguments):
            return NotImplemented
        # In versions where the flag is not a parameter, the backbone reads it from the config if not given.
        pass_flag = _FLAG in arguments or _FLAG in swap.parameters
        tap = _RouterLogitsTap(getattr(model, self.backbone), pass_flag)
        stand_in = LiveStandIn(model, **{self.backbone: tap})
        output = self._with_loss(
            model, swap.original(stand_in, **arguments | {_FLAG: False, "return_dict": True}), tap
        )
        return_dict = arguments.get("return_dict")
        return (
            output
            if (model.config.return_dict if return_dict is None else return_dict)
            else output.to_tuple()
        )

    def _is_wanted(self, model: Module, arguments: dict[str, Any]) -> bool:
        """None means the config's value only in versions where the flag is a parameter of `forward`."""
        default = self.follows_config and getattr(_text_config(model), _FLAG, False)
        wanted = arguments.get(_FLAG, default)
        return bool(default if wanted is None and _FLAG in model._moesaic_swap.parameters else wanted)

    def _with_loss(self, model: Module, output: Any, tap: _RouterLogitsTap) -> Any:
        if not tap.router_logits:
            if output.loss is not None:
                raise RuntimeError(
                    f"{_FLAG} is set, but transformers recorded no router logits, so there is no balance "
                    "loss to add. It records none for a backbone that is itself an FSDP unit, or that was "
                    "unpickled in a process which has not constructed such a model"
                )
            return output
        aux_loss = _balance_loss(tap.router_logits, self.sizes(model).num_experts_per_tok, tap.live)
        fields = {**output, "aux_loss": aux_loss}
        if self.returns_logits:
            fields["router_logits"] = tap.router_logits
        if output.loss is not None:
            fields["loss"] = output.loss + self.coefficient(model) * aux_loss.to(output.loss.device)
        return type(output)(**fields)  # A new one has its fields in order, which `to_tuple` relies on.

    def trial(self, forward: Forward, model: Module, random: Random) -> dict[str, Tensor]:
        """Training steps with padding, on a made-up backbone, head and language-model loss."""
        if not _records_router_logits(model):
            raise CannotSwap("this version of transformers records no router logits for it")
        mask = (random(2, 4) > 0).long()
        inputs = {"inputs_embeds": random(2, 4, 8), "position_ids": mask, "attention_mask": mask}
        arguments = inputs | {"labels": mask, "num_items_in_batch": 3, "return_dict": True}
        router_logits = tuple(random(2, mask.numel(), self.sizes(model).num_experts))

        def step(in_config: bool, **flag: bool) -> Any:
            stand_in = self._trial_model(model, router_logits, in_config)
            output = forward(stand_in, **arguments, **flag)
            return model._moesaic_swap.original(stand_in, **arguments) if output is NotImplemented else output

        results = dict(step(in_config=False, **{_FLAG: True}))
        if "aux_loss" not in results:
            raise CannotSwap("it has no balance loss in this version of transformers")
        if "router_logits" in results:
            results["router_logits"] = torch.stack(results["router_logits"])
        return results | {"loss for the config's flag": step(in_config=True).loss}

    def _trial_model(self, model: Module, router_logits: tuple[Tensor, ...], in_config: bool) -> StandIn:
        def backbone(inputs_embeds: Tensor, **arguments: Any) -> _TrialOutput:
            return _TrialOutput(inputs_embeds, router_logits if arguments.get(_FLAG, in_config) else None)

        settings = {_FLAG: in_config, "router_aux_loss_coef": 0.25}
        return StandIn(
            model,
            config=StandIn(model.config, text_config=StandIn(_text_config(model), **settings), **settings),
            lm_head=torch.tanh,
            loss_function=lambda logits, *args, **kwargs: logits.float().mean(),
            router_aux_loss_coef=0.5,
            aux_loss_coef=0.75,
            rope_deltas=None,
            **{self.backbone: backbone},
        )

    def replacement(self) -> Replacement:
        return Replacement(
            "balance loss", self.forward, self.trial, inlined_functions=("load_balancing_loss_func",)
        )


@dataclass
class _TrialOutput:
    """A backbone's output. Its other fields differ from model to model, and are all None."""

    last_hidden_state: Tensor
    router_logits: tuple[Tensor, ...] | None

    def __getattr__(self, name: str) -> None:
        return None

    def __getitem__(self, index: int) -> Tensor:
        return (self.last_hidden_state,)[index]


def _records_router_logits(model: Module) -> bool:
    return any(
        "router_logits" in (getattr(module, "_can_record_outputs", None) or ()) for module in model.modules()
    )


def _balance_loss(router_logits: tuple[Tensor, ...], top_k: int, live: Tensor | None) -> Tensor:
    device = router_logits[0].device
    mask = None if live is None else live.flatten().to(device)
    return _ops.balance_loss([layer.to(device) for layer in router_logits], top_k, mask=mask)


def _text_coefficient(model: Module) -> Any:
    return model.config.text_config.router_aux_loss_coef


def _with_either_flag(loss: _BalanceLoss) -> tuple[Replacement, ...]:
    """In transformers 5.17, these models add the loss only if the call itself has the flag."""
    return loss.replacement(), replace(loss, follows_config=False).replacement()


MIXTRAL = _BalanceLoss().replacement()
DBRX = _BalanceLoss(backbone="transformer").replacement()
JETMOE = _with_either_flag(_BalanceLoss(coefficient=lambda model: model.aux_loss_coef))
GLM4V = _with_either_flag(_BalanceLoss(coefficient=_text_coefficient))
QWEN3_VL = _with_either_flag(_BalanceLoss(sizes=_text_config, coefficient=_text_coefficient))
QWEN3_OMNI = (MIXTRAL, _BalanceLoss(returns_logits=False).replacement())

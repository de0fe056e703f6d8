"""Exact mode's attention, and the backbone that tells it where each sequence lies.

Both run transformers' own `forward`. The backbone passes each token's span of keys in place of the mask, as
[B, 1, length, 2]: transformers hands any 4-D mask to the layers as it is, and checkpointing saves it.
"""

import inspect
from typing import Any

import torch
from torch import Tensor

from moesaic._ops.attention import attention

from ._masks import cache_of, cached_length
from ._replacement import (
    CannotSwap,
    Forward,
    LiveStandIn,
    Module,
    Random,
    Replacement,
    StandIn,
    inexact,
    no_trial,
    without_onednn,
)
from ._spans import spans_and_positions
from ._swap import CARRIER

_NAME = "moesaic_exact"
_FIXED_ROPE = ("default", "linear", "llama3", "yarn")


def _backbone(model: Module, *args: Any, **kwargs: Any) -> Any:
    swap = model._moesaic_swap
    arguments = swap.by_name(args, kwargs)
    inputs = arguments.get("input_ids")
    inputs = arguments.get("inputs_embeds") if inputs is None else inputs
    if inputs is None:
        return NotImplemented  # The original says what is missing.
    _check_call(model.config, arguments)
    past, (batch, length) = int(cached_length(arguments)), inputs.shape[:2]
    slots = torch.arange(past, past + length, device=inputs.device).expand(batch, length)
    spans, positions = spans_and_positions(
        arguments.get("attention_mask"), arguments.get("position_ids"), slots
    )
    # A sliding cache drops old keys by their slots, whatever sequence they belong to.
    drops_keys = past > 0 and any(cache_of(arguments).is_sliding)
    _check_window(model.config, past + length if drops_keys else int(spans.diff().max()))
    return swap.original(model, **arguments | {"attention_mask": spans[:, None], "position_ids": positions})


def _check_call(config: Any, arguments: dict[str, Any]) -> None:
    if False in (getattr(config, "is_causal", True), arguments.get("is_causal")):
        raise inexact("its attention is not causal")
    if "Quantized" in type(cache_of(arguments)).__name__:
        raise inexact("its cache is quantized")


def _check_window(config: Any, length: int) -> None:
    window = getattr(config, "sliding_window", None)
    slides = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    if window and slides and length > window:
        raise inexact(f"{length} tokens exceed its sliding window of {window}")


def _attention_module(module: Module, *args: Any, **kwargs: Any) -> Any:
    """The implementation is named in the config, which other models may share."""
    stand_in = LiveStandIn(module, config=StandIn(module.config, _attn_implementation=_NAME))
    return module._moesaic_swap.original(stand_in, *args, **kwargs)


def _attend(
    module: Module, q: Tensor, k: Tensor, v: Tensor, spans: Any, *, scaling: float, **kwargs: Any
) -> tuple[Tensor, None]:
    if not (isinstance(spans, Tensor) and spans.dtype == torch.int64 and spans.shape[-1] == 2):
        raise inexact("its attention got a mask that did not come from its patched backbone")
    return attention(q, k, v, spans[:, 0], scaling), None


def _register(forward: Forward, module: Module, random: Random) -> dict[str, Tensor]:
    """In place of a trial, which runs in every process before the module does."""
    from transformers import AttentionInterface

    if "ALL_ATTENTION_FUNCTIONS" not in inspect.unwrap(module._moesaic_swap.original).__code__.co_names:
        raise CannotSwap("it does not use transformers' attention interface")
    AttentionInterface.register(_NAME, _attend)
    return {}


def _rotary(module: Module, *args: Any, **kwargs: Any) -> Any:
    """transformers 5.17 finds the angles by a matrix product, which oneDNN rounds only if it is large."""
    with without_onednn():
        return module._moesaic_swap.original(module, *args, **kwargs)


def _check_rope(forward: Forward, module: Module, random: Random) -> dict[str, Tensor]:
    if module.rope_type not in _FIXED_ROPE:
        raise CannotSwap(f"its {module.rope_type} RoPE depends on the length")
    return {}


ROTARY = Replacement(CARRIER, _rotary, _check_rope, libraries=("torch.utils._contextlib",))
# If Hugging Face's `kernels` is installed, it wraps the `forward` of every attention class.
ATTENTION = Replacement("attention", _attention_module, _register, libraries=("kernels.",))
BACKBONE = Replacement(CARRIER, _backbone, no_trial)

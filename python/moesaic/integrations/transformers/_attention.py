"""Exact mode's attention, and the backbone that tells it where each sequence lies.

The backbone hands the tokens' spans of keys to the layers as a keyword, which checkpointing saves. Their
bounds also take the place of the mask, as [B, 1, length, 2], since transformers leaves a 4-D mask as it is.
"""

import functools
import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from moesaic._ops.attention import attention, rope
from moesaic._ops.branches import side_by_side
from moesaic._ops.spans import Spans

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
)
from ._routing import TRIAL_HIDDEN, TrialLinear
from ._spans import spans_and_positions
from ._swap import CARRIER

SPANS = "moesaic_spans"
"""A caller that passes this keyword and `position_ids` vouches for both. The call then waits for nothing."""

_NAME = "moesaic_exact"


def _backbone(model: Module, *args: Any, **kwargs: Any) -> Any:
    swap = model._moesaic_swap
    arguments = swap.by_name(args, kwargs)
    inputs = arguments.get("input_ids")
    inputs = arguments.get("inputs_embeds") if inputs is None else inputs
    if inputs is None:
        return NotImplemented  # The original says what is missing.
    _check_call(model.config, arguments)
    if SPANS not in arguments:
        arguments[SPANS], arguments["position_ids"] = _checked_spans(model.config, inputs, arguments)
    return swap.original(model, **arguments | {"attention_mask": arguments[SPANS].bounds[:, None]})


def _check_call(config: Any, arguments: dict[str, Any]) -> None:
    if False in (getattr(config, "is_causal", True), arguments.get("is_causal")):
        raise inexact("its attention is not causal")
    if "Quantized" in type(cache_of(arguments)).__name__:
        raise inexact("its cache is quantized")


def _checked_spans(config: Any, inputs: Tensor, arguments: dict[str, Any]) -> tuple[Spans, Tensor]:
    past, (batch, length) = int(cached_length(arguments)), inputs.shape[:2]
    slots = torch.arange(past, past + length, device=inputs.device).expand(batch, length)
    bounds, positions = spans_and_positions(
        arguments.get("attention_mask"), arguments.get("position_ids"), slots
    )
    # A sliding cache drops old keys by their slots, whatever sequence they belong to.
    drops_keys = past > 0 and any(cache_of(arguments).is_sliding)
    check_window(config, past + length, lambda: past + length if drops_keys else int(bounds.diff().max()))
    return Spans(bounds, past + length), positions


def check_window(config: Any, keys: int, longest_span: Callable[[], int]) -> None:
    """`longest_span` waits for the device, so it is called only if all the keys exceed a sliding window."""
    window = getattr(config, "sliding_window", None)
    slides = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    if window and slides and keys > window and (length := longest_span()) > window:
        raise inexact(f"{length} tokens exceed its sliding window of {window}")


def _through_interface(module: Module, *args: Any, **kwargs: Any) -> Any:
    """transformers' own `forward`. Its config names the implementation, and other models may share it."""
    stand_in = LiveStandIn(module, config=StandIn(module.config, _attn_implementation=_NAME))
    return module._moesaic_swap.original(stand_in, *args, **kwargs)


def _attend(
    module: Module, q: Tensor, k: Tensor, v: Tensor, mask: Any, *, scaling: float, **kwargs: Any
) -> tuple[Tensor, None]:
    if not (
        SPANS in kwargs and isinstance(mask, Tensor) and mask.dtype == torch.int64 and mask.shape[-1] == 2
    ):
        raise inexact("its attention got a mask that did not come from its patched backbone")
    return attention(q, k, v, kwargs[SPANS], scaling), None


def _register(forward: Forward, module: Module, random: Random) -> dict[str, Tensor]:
    """In place of a trial, which runs in every process before the module does."""
    from transformers import AttentionInterface

    if "ALL_ATTENTION_FUNCTIONS" not in inspect.unwrap(module._moesaic_swap.original).__code__.co_names:
        raise CannotSwap("it does not use transformers' attention interface")
    AttentionInterface.register(_NAME, _attend)
    return {}


def _llama_style(module: Module, *args: Any, **kwargs: Any) -> tuple[Tensor, None]:
    """Llama's and Qwen3's `forward`, with one kernel in place of the ten that their RoPE takes."""
    swap = module._moesaic_swap
    arguments = swap.by_name(args, kwargs)
    x, cache = arguments["hidden_states"], cache_of(arguments)
    q, k, v = side_by_side(*(functools.partial(_heads, module, name, x) for name in "qkv"))
    q, k, v = (each.transpose(1, 2) for each in (*rope(q, k, *arguments["position_embeddings"]), v))
    others = {name: value for name, value in arguments.items() if name not in swap.parameters}
    if cache is not None:  # The release that renamed the cache also hands it the other keywords.
        k, v = cache.update(
            k, v, module.layer_idx, **({"kwargs": others} if "cache" in swap.parameters else {})
        )
    y, _ = _attend(module, q, k, v, arguments.get("attention_mask"), scaling=module.scaling, **others)
    return module.o_proj(y.flatten(2)), None


def _heads(module: Module, name: str, x: Tensor) -> Any:
    heads = getattr(module, f"{name}_proj")(x).unflatten(-1, (-1, module.head_dim))
    return getattr(module, f"{name}_norm")(heads) if f"{name}_norm" in module._modules else heads


def _llama_style_trial(forward: Forward, module: Module, random: Random) -> dict[str, Tensor]:
    _register(forward, module, random)
    length, width = 3, module.head_dim
    heads = {"q_proj": 2, "k_proj": 1, "v_proj": 1}
    stand_in = StandIn(
        module,
        config=StandIn(module.config, _attn_implementation=_NAME),
        training=False,
        q_norm=torch.sin,
        k_norm=torch.cos,
        o_proj=torch.asinh,
        **{name: TrialLinear(random, count * width) for name, count in heads.items()},
    )
    bounds = torch.tensor([[[0, end + 1] for end in range(length)]])
    cache = SimpleNamespace(update=lambda k, v, layer, **more: (k / width, v + len(more)))
    x, tables = random(1, length, TRIAL_HIDDEN), random(2, 1, length, width)
    y, _ = forward(stand_in, x, tables.unbind(), bounds[:, None], cache, **{SPANS: Spans(bounds, length)})
    return {"hidden states": y}


# If Hugging Face's `kernels` is installed, it wraps the `forward` of every attention class.
ATTENTION = Replacement("attention", _through_interface, _register, libraries=("kernels.",))
LLAMA_STYLE = Replacement(
    "attention",
    _llama_style,
    _llama_style_trial,
    inlined_functions=("apply_rotary_pos_emb", "rotate_half"),
    is_special_case=True,
    libraries=ATTENTION.libraries,
)
BACKBONE = Replacement(CARRIER, _backbone, no_trial)

"""Lets a compiled model's attention skip the masked half of its scores, as an eager one's does.

transformers looks at the positions' values before it leaves the mask out, so under `torch.compile` it always
builds one, and attention takes three times as long. A call without a mask, positions or a cache has no values
to look at. Its backbone then tells the layers to drop the mask, and the compiler removes what built it.
"""

from typing import Any

from ._masks import CACHE_KEYWORDS
from ._replacement import Module

KEYWORD = "moesaic_only_causal"
_MASK_SOURCES = ("attention_mask", "position_ids", *CACHE_KEYWORDS)


def backbone_keywords(backbone: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    config = backbone.config
    is_only_causal = (
        config._attn_implementation == "sdpa"
        and not getattr(config, "sliding_window", None)
        and getattr(config, "is_causal", True)
        and kwargs.get("is_causal", True)
        and all(value is None for value in (*args[1:], *map(kwargs.get, _MASK_SOURCES)))
    )
    return kwargs | {KEYWORD: True} if is_only_causal else kwargs


def layer_keywords(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {name: None if name == "attention_mask" else kwargs[name] for name in kwargs if name != KEYWORD}

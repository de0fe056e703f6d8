"""Lets a compiled model's attention skip the masked half of its scores, as an eager one's does.

transformers looks at the positions' values before it leaves the mask out, so under `torch.compile` it always
builds one, and attention takes three times as long. A call without a mask, positions or a cache has no values
to look at. Its backbone then tells the layers to drop the mask, and the compiler removes what built it.
"""

import sys
from typing import Any

from ._classes import is_backbone, supported_class
from ._masks import CACHE_KEYWORDS
from ._replacement import Forward, Module
from ._wrappers import is_stock

_KEYWORD = "moesaic_only_causal"
_MASK_SOURCES = ("attention_mask", "position_ids", *CACHE_KEYWORDS)
Code = tuple[tuple[Any, str, Forward], ...]
"""As `Swap.functions`."""


class Layer:
    """A base of the swapped decoder layers. Their hooks and wrappers get None, as in an eager call."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs.pop(_KEYWORD, False):
            kwargs["attention_mask"] = None
        return super().__call__(*args, **kwargs)  # type: ignore[misc]


def stock_mask_code(cls: Any) -> Code:
    """What builds the mask of such a backbone. It is empty unless all of that is transformers' own."""
    if not is_backbone(cls) or supported_class(cls) is not cls:
        return ()
    places = ((cls, "forward"), (sys.modules[cls.__module__], "create_causal_mask"))
    code = tuple((owner, name, getattr(owner, name)) for owner, name in places)
    return code if all(is_stock(function) for *_, function in code) else ()


def backbone_keywords(code: Code, backbone: Module, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    # The compiler cannot trace an import from transformers' lazy package.
    config, masking_utils = backbone.config, sys.modules["transformers.masking_utils"]
    is_only_causal = (
        config._attn_implementation == "sdpa"
        and not getattr(config, "sliding_window", None)
        and getattr(config, "is_causal", True)
        and kwargs.get("is_causal", True)
        and all(value is None for value in (*args[1:], *map(kwargs.get, _MASK_SOURCES)))
        and all(getattr(owner, name) is function for owner, name, function in code)
        and masking_utils.ALL_MASK_ATTENTION_FUNCTIONS["sdpa"] is masking_utils.sdpa_mask
        and all(isinstance(layer, Layer) for layer in backbone.layers)
    )
    return kwargs | {_KEYWORD: True} if is_only_causal else kwargs

"""The table of supported models. A class's name only proposes a replacement; a trial run decides."""

import re
import sys
from typing import Any

from . import _hyper_connections, _routers
from ._balance_loss import BALANCE_LOSS
from ._replacement import Replacement

_OLDEST_VERSION = (5, 17)

# The architecture's name, its folder in `transformers.models`, and the replacement for each class.
_MODELS: list[tuple[str, str, dict[str, Replacement]]] = [
    (
        "DeepSeek-V4",
        "deepseek_v4",
        {
            "DeepseekV4TopKRouter": _routers.DEEPSEEK_V4,
            "DeepseekV4HashRouter": _routers.DEEPSEEK_V4_HASH,
            "DeepseekV4HyperConnection": _hyper_connections.CONNECTION,
            "DeepseekV4HyperHead": _hyper_connections.HEAD,
            "DeepseekV4DecoderLayer": _hyper_connections.DECODER_LAYER,
            "DeepseekV4ForCausalLM": BALANCE_LOSS,
        },
    ),
    ("DeepSeek-V3", "deepseek_v3", {"DeepseekV3TopkRouter": _routers.DEEPSEEK_V3}),
    ("Qwen3-MoE", "qwen3_moe", {"Qwen3MoeTopKRouter": _routers.QWEN3, "Qwen3MoeForCausalLM": BALANCE_LOSS}),
    ("Mixtral", "mixtral", {"MixtralTopKRouter": _routers.MIXTRAL, "MixtralForCausalLM": BALANCE_LOSS}),
    (
        "ERNIE-4.5-MoE",
        "ernie4_5_moe",
        {"Ernie4_5_MoeTopKRouter": _routers.ERNIE, "Ernie4_5_MoeForCausalLM": BALANCE_LOSS},
    ),
]

ARCHITECTURES = [architecture for architecture, _, _ in _MODELS]

# Remote code reuses the class names with other contents, so the defining module counts too.
_REPLACEMENTS = {
    (f"transformers.models.{folder}.modeling_{folder}", name): replacement
    for _, folder, classes in _MODELS
    for name, replacement in classes.items()
}


def known_class(cls: type) -> Any:
    """The class in the table that `cls` is or derives from, or None."""
    return next((base for base in cls.__mro__ if (base.__module__, base.__name__) in _REPLACEMENTS), None)


def replacement_for(cls: type) -> Replacement:
    known = known_class(cls)
    return _REPLACEMENTS[known.__module__, known.__name__]


def check_version() -> None:
    """There is no upper limit, since each module gets a trial run."""
    if "transformers" not in sys.modules:
        return  # Then no model of transformers exists, and `patch` says so.
    version = sys.modules["transformers"].__version__
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST_VERSION:
        oldest = ".".join(map(str, _OLDEST_VERSION))
        raise ValueError(f"moesaic.patch needs transformers {oldest} or later, got transformers {version}")

"""Tells transformers' classes apart, above all those of the architectures that exact mode supports."""

from torch import nn

from ._replacement import Module

_MODELING_FILES = ("transformers.models.", "transformers.modeling_")
# Each folder of `transformers.models`, and what its classes' names start with.
ARCHITECTURES = {
    "deepseek_v3": "DeepseekV3",
    "ernie4_5_moe": "Ernie4_5_Moe",
    "glm4_moe": "Glm4Moe",
    "granitemoe": "GraniteMoe",
    "llama": "Llama",
    "mixtral": "Mixtral",
    "olmoe": "Olmoe",
    "qwen2_moe": "Qwen2Moe",
    "qwen3": "Qwen3",
    "qwen3_moe": "Qwen3Moe",
}
_PREFIXES = {
    f"transformers.models.{folder}.modeling_{folder}": name for folder, name in ARCHITECTURES.items()
}


def is_model_class(cls: type) -> bool:
    from transformers.modeling_utils import PreTrainedModel

    return issubclass(cls, PreTrainedModel)


def is_from_transformers(module: Module) -> bool:
    """PEFT's wrapper also has a base from transformers, but none from a modeling file."""
    return any(cls.__module__.startswith(_MODELING_FILES) for cls in type(module).__mro__)


def supported_class(cls: type) -> type | None:
    return next((base for base in cls.__mro__ if base.__module__ in _PREFIXES), None)


def role_of(cls: type) -> str | None:
    """What follows the architecture's name in that of a class of a supported modeling file."""
    known = supported_class(cls)
    return None if known is None else known.__name__.removeprefix(_PREFIXES[known.__module__])


def is_backbone(cls: type) -> bool:
    return role_of(cls) == "Model"


def is_head_model(cls: type) -> bool:
    """Such a model only applies a head and a loss, so accelerate and TRL may wrap its `forward`."""
    return is_model_class(cls) and not is_backbone(cls)


def language_models(model: nn.Module) -> list[Module]:
    """The outermost transformers models of a supported architecture. A wrapper around one is the user's."""
    if role_of(type(model)) is not None and is_model_class(type(model)):
        return [model]
    return [found for child in model.children() for found in language_models(child)]

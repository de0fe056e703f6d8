"""What exact mode puts in place of each class."""

from collections.abc import Sequence

from torch import nn

from . import _attention, _dense, _experts, _rope
from ._classes import is_model_class, role_of, supported_class
from ._models import replacements_for
from ._replacement import Replacement, no_trial, refused
from ._swap import CARRIER, no_change

# For a module that only calls others, and adds or scales their results. That is exact as it stands.
_UNCHANGED = Replacement(CARRIER, no_change, no_trial)
_ROLES: dict[str, Sequence[Replacement]] = {
    "Model": [_attention.BACKBONE],
    "Attention": [_attention.ATTENTION],
    "RotaryEmbedding": _rope.TABLES,
    "MLP": [_dense.MLP],
    "DecoderLayer": [_UNCHANGED],
    "SparseMoeBlock": [_UNCHANGED],
    "MoE": [_UNCHANGED],
}
# Classes that need more than their role's replacement. No trial could rule out a clamp such as OLMoE's.
_CLASSES: dict[str, Sequence[Replacement]] = {"Qwen2MoeSparseMoeBlock": [_dense.QWEN2_BLOCK]} | {
    f"{name}Attention": [_attention.LLAMA_STYLE, _attention.ATTENTION]
    for name in ("GraniteMoe", "Llama", "Mixtral", "Qwen2Moe", "Qwen3", "Qwen3Moe")
}
# The model's own activation would round by the batch, as `_dense` explains.
_OTHER_EXPERTS = refused(_experts.KIND, "it is not a plain SwiGLU")


def exact_replacements_for(cls: type) -> Sequence[Replacement]:
    if general := replacements_for(cls):
        return [
            _OTHER_EXPERTS if each in (_experts.COMPOSED, _experts.FP8_COMPOSED) else each for each in general
        ]
    if issubclass(cls, nn.Linear):
        return [_dense.LINEAR]
    if (name := getattr(supported_class(cls), "__name__", None)) in _CLASSES:
        return _CLASSES[name]
    role = role_of(cls)
    if role in _ROLES:
        return _ROLES[role]
    return [_UNCHANGED] if role is not None and is_model_class(cls) else []

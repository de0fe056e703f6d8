"""The language model around an exact backbone: finds it inside wrappers, and keeps its head checked."""

from typing import Any

from torch import nn

from . import _exact
from ._classes import language_models
from ._replacement import Module, check_is_module, inexact
from ._subclass import ensure_exact
from ._swap import is_exact


def watch_wrapped_heads(model: nn.Module) -> None:
    """A language model whose `forward` was wrapped before `patch` has no swap that would check its head."""
    for language_model in language_models(model):
        if not is_exact(language_model):
            language_model.register_forward_pre_hook(check_head)


def check_head(model: Module, inputs: Any) -> None:
    """Stored pickles name this function, so it cannot move."""
    ensure_exact(model)


def stop_watching_head(model: Module) -> None:
    for key in [key for key, hook in model._forward_pre_hooks.items() if hook is check_head]:
        if not is_exact(model.base_model):
            del model._forward_pre_hooks[key]


def exact_language_model(model: nn.Module) -> Module:
    """The one causal language model inside any wrappers, which has passed `ensure_exact`."""
    check_is_module(model)
    _exact.check_architecture(model)
    found, *others = language_models(model)
    if others or not hasattr(found, "lm_head"):
        raise ValueError(f"model: expected one causal language model, got {type(model).__name__}")
    if not is_exact(found.model):
        raise ValueError('model: expected one that moesaic.patch(model, mode="exact") has patched')
    if any(config.is_prompt_learning for config in getattr(model, "peft_config", {}).values()):
        raise inexact("PEFT's prompt learning adds tokens to each call")
    ensure_exact(found)
    return found

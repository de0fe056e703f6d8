"""Sets a model that is being trained up for many small forward passes, and restores it afterwards."""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from moesaic._ops.gemm import autocast
from moesaic.integrations.transformers import _dense, _experts, _lora
from moesaic.integrations.transformers._masks import CACHE_KEYWORDS
from moesaic.integrations.transformers._replacement import check_is_module
from moesaic.integrations.transformers._swap import is_exact, swap_of


@contextlib.contextmanager
def inference(model: nn.Module) -> Iterator[nn.Module]:
    """Gives the module to call. Its calls need no collective, so each rank can make as many as it likes."""
    check_is_module(model)
    while isinstance(model, DistributedDataParallel):
        model = model.module
    with contextlib.ExitStack() as undo, torch.no_grad():
        # A cast that autocast caches now has no gradient, and a later training pass would reuse it.
        undo.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        torch.set_autocast_cache_enabled(False)
        for module in model.modules():
            # In training, checkpointing would turn the cache off.
            undo.callback(setattr, module, "training", module.training)
            module.training = False
            _stay_unsharded(module, undo)
        _cast_weights(model, undo)
        for module in model.modules():
            _prepare_adapters(module, undo)
        yield model


def cache_keyword(model: nn.Module) -> str:
    """The name under which the model, or the outermost one inside it that has one, takes its cache."""
    for module in model.modules():
        parameters = inspect.signature(type(module).forward).parameters
        if names := [name for name in CACHE_KEYWORDS if name in parameters]:
            return names[0]
    raise ValueError(f"model: expected a causal language model with a cache, got {type(model).__name__}")


def _stay_unsharded(module: Any, undo: contextlib.ExitStack) -> None:
    """FSDP2's hooks still run, since they cast as they do in training. They find the weights gathered."""
    if not hasattr(type(module), "_get_fsdp_state"):
        return
    module.unshard()
    undo.callback(module.reshard)
    # `set_reshard_after_forward` has no getter, and cannot restore a number of ranks or the default.
    state = vars(module._get_fsdp_state())
    for group in filter(None, state.get("_fsdp_param_groups") or [state.get("_fsdp_param_group")]):
        group.reshard = lambda: None
        undo.callback(vars(group).pop, "reshard", None)


def _cast_weights(module: nn.Module, undo: contextlib.ExitStack) -> None:
    """Does once what autocast would do to these weights on every call."""
    swap = swap_of(module)
    is_product = swap is not None and swap.is_exact and swap.replacement.kind in (_dense.KIND, _experts.KIND)
    # FP8 weights keep their fp32 scales, and offloaded ones are not here.
    if is_product and not any(each.element_size() == 1 or each.is_meta for each in module.parameters(False)):
        undo.callback(module._parameters.update, dict(module._parameters))
        module._parameters.update({name: autocast(each) for name, each in module._parameters.items()})
    # PEFT multiplies the factors of a router's adapter in their own precision.
    is_left_to_peft = swap is None and _lora.is_wrapper_class(type(module))
    for child in () if is_left_to_peft else module.children():
        _cast_weights(child, undo)


def _prepare_adapters(wrapper: Any, undo: contextlib.ExitStack) -> None:
    """Does once what a wrapper of PEFT's would do to its factors on every call."""
    if (swap := swap_of(wrapper)) and swap.replacement.kind == _lora.WRAPPER.kind:
        undo.enter_context(_lora.keeping_factors(wrapper))
    elif _lora.is_wrapper_class(type(wrapper)) and is_exact(wrapper.base_layer):
        undo.enter_context(_lora.keeping_adapted_weight(wrapper))

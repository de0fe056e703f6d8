"""Routing replay: takes `routing=` from the model's `forward` to its routers.

The ids travel as an argument of every call on the way, and are never stored on a module. So whatever
checkpoints a layer, or a part of one, saves them with the call's other arguments, and calls that overlap
cannot see each other's. There are three steps:

1. The model checks the ids and wraps them in a `_Replay`, which transformers passes on like any keyword.
2. A decoder layer takes its `_Column` out. The layer and its MoE block pass no keywords to their submodules,
   so they run on a stand-in whose submodules add it.
3. The router weighs the ids and counts the use, so that the model can raise if some were passed over.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._classes import is_from_transformers, is_model_class
from ._models import routes_tokens
from ._replacement import LiveStandIn, Module, StandIn
from ._swap import swap_of
from ._wrappers import reaches_class_forward

KEYWORD = "routing"

Compute = Callable[[Module, tuple[Any, ...], dict[str, Any]], Any]
"""Runs a module's replacement, or else its own `forward`."""


class _Column:
    """One MoE layer's ids, [tokens, k], and the modules of the model that lead to a router."""

    def __init__(self, ids: Tensor, path: set[Module]) -> None:
        self.ids, self.path, self.uses = ids, path, 0


class _Replay:
    """The ids of one call of the model."""

    def __init__(self, model: Module, routing: Tensor) -> None:
        path = _path_to_routers(model)
        _check_swapped(model, path)
        layers = [module for module in path if _is_layer(module)]
        _check_ids(routing, len(layers))
        # It is always a copy, since the caller may refill the tensor before backward reruns the routers.
        by_layer = routing.permute(2, 0, 1, 3).to(
            torch.int64, copy=True, memory_format=torch.contiguous_format
        )
        self.shape, on_path = tuple(routing.shape), set(path)
        self.columns = {
            layer: _Column(ids, on_path) for layer, ids in zip(layers, by_layer.flatten(1, 2), strict=True)
        }


class _WithColumn(StandIn):
    """A submodule whose calls get the ids too. Its hooks and wrappers run as they always do."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._original(*args, **kwargs, **{KEYWORD: self.moesaic_column})


def carriers(model: Module) -> list[Module]:
    """The modules that have to hand the ids on. Wrappers from other libraries pass keywords by themselves."""
    path = [module for module in _path_to_routers(model) if not routes_tokens(type(module))]
    # Dense layers are included, so that all layers keep one class, by which FSDP's policies find them.
    layer_classes = {type(module) for module in path if _is_layer(module)}
    layers = [module for module in model.modules() if type(module) in layer_classes]
    return [
        module for module in path + layers if is_from_transformers(module) and reaches_class_forward(module)
    ]


def signature_with_keyword(model_class: Any) -> inspect.Signature:
    """`Trainer` drops the columns of a dataset that the signature of the model's `forward` does not name."""
    signature = inspect.signature(model_class.forward)
    keyword = inspect.Parameter(KEYWORD, inspect.Parameter.KEYWORD_ONLY, default=None)
    parameters = {KEYWORD: keyword, **signature.parameters}.values()
    return signature.replace(parameters=sorted(parameters, key=lambda parameter: parameter.kind))


def refuse_in_generate(model_kwargs: dict[str, Any]) -> None:
    """`generate` accepts what that signature names, and would give every step the same ids."""
    if model_kwargs.get(KEYWORD) is not None:
        raise ValueError("routing: generate cannot replay ids; pass them to the model's forward")


def run(compute: Compute, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """A call of a swapped module that has the keyword."""
    routing = kwargs.pop(KEYWORD)
    if routing is None:
        return compute(module, args, kwargs)
    if isinstance(routing, _Column):
        return _run_with_column(compute, module, args, kwargs, routing)
    if not isinstance(routing, _Replay):
        return _run_model(compute, module, args, kwargs, routing)
    if _is_layer(module):
        return _run_layer(compute, module, args, kwargs, routing)
    return compute(module, args, kwargs | {KEYWORD: routing})


def _run_model(compute: Compute, model: Module, args: Any, kwargs: Any, routing: Tensor) -> Any:
    if not _is_model(model):
        raise ValueError(
            f"routing: expected in a call of the model or its backbone, got in {model._get_name()}"
        )
    replay = _Replay(model, routing)
    output = compute(model, args, kwargs | {KEYWORD: replay})
    for layer, column in replay.columns.items():
        if column.uses != 1:
            raise ValueError(
                f"routing: the ids of {_name(layer, model)} must reach a router once, "
                f"but did so {column.uses} times"
            )
    return output


def _run_layer(compute: Compute, layer: Module, args: Any, kwargs: Any, replay: _Replay) -> Any:
    tokens = tuple((args[0] if args else kwargs["hidden_states"]).shape[:2])
    if tokens != replay.shape[:2]:
        raise ValueError(
            f"routing: expected shape {[*tokens, *replay.shape[2:]]} for this call's batch and length, "
            f"got {list(replay.shape)}"
        )
    if layer not in replay.columns:
        return compute(layer, args, kwargs)
    return _run_with_column(compute, layer, args, kwargs, replay.columns[layer])


def _run_with_column(compute: Compute, module: Module, args: Any, kwargs: Any, column: _Column) -> Any:
    if routes_tokens(type(module)):
        column.uses += 1
        return compute(module, args, kwargs | {KEYWORD: column.ids})
    children = {
        name: _WithColumn(child, moesaic_column=column)
        for name, child in module._modules.items()
        if child in column.path
    }
    return compute(LiveStandIn(module, **children), args, kwargs)


def _check_ids(routing: Any, layers: int) -> None:
    if not isinstance(routing, Tensor):
        raise TypeError(f"routing: expected a tensor, got {type(routing).__name__}")
    if routing.is_floating_point() or routing.is_complex() or routing.dtype == torch.bool:
        raise ValueError(f"routing: expected integer expert ids, got {routing.dtype}")
    if routing.dim() != 4 or routing.shape[2] != layers:
        raise ValueError(
            f"routing: expected shape [batch, length, {layers}, k] for {layers} MoE layers, "
            f"got {list(routing.shape)}"
        )


def _check_swapped(model: Module, path: list[Module]) -> None:
    for module in path:
        swap = swap_of(module)
        if swap is None and is_from_transformers(module) and not _is_model(module):
            cause = "patch skipped it, or it was added or unpatched since"
        elif swap is not None and swap.replacement.routes_tokens and not swap.holds(module):
            cause = "code that its kernel would bypass has been replaced or hooked since patch"
        else:
            continue
        raise ValueError(f"routing: {_name(module, model)} cannot replay ids, because {cause}")


def _path_to_routers(module: Module) -> list[Module]:
    """The routers in `module` and the modules that contain them, each before its submodules."""
    if routes_tokens(type(module)):
        return [module]
    below = [
        found for child in module._modules.values() if child is not None for found in _path_to_routers(child)
    ]
    return [module, *below] if below else []


def _is_layer(module: Module) -> bool:
    from transformers.modeling_layers import GradientCheckpointingLayer

    return isinstance(module, GradientCheckpointingLayer)


def _is_model(module: Module) -> bool:
    return is_model_class(module.__class__)


def _name(module: Module, model: Module) -> str:
    return next(str(name) for name, each in model.named_modules() if each is module)

"""Exact mode's check that nothing in a model could make bits depend on the batch."""

from collections.abc import Callable, Iterator

from torch import nn

from . import _lora
from ._classes import ARCHITECTURES, is_head_model, language_models
from ._replacement import Module, inexact
from ._swap import Swap, base_class, swap_of
from ._wrappers import is_parallelized, reaches_class_forward

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.ParameterDict)
_WRAPPERS = {
    "peft.tuners.lora.layer.Linear",
    "peft.tuners.lora.layer.ParamWrapper",
    "peft.utils.other.ModulesToSaveWrapper",
    "torch.distributed.algorithms._checkpoint.checkpoint_wrapper.CheckpointWrapper",
}


def check_architecture(model: nn.Module) -> None:
    if not language_models(model):
        raise ValueError(
            f"model: exact mode supports the architectures {', '.join(ARCHITECTURES)}; "
            f"got {getattr(getattr(model, 'config', None), 'model_type', type(model).__name__)}"
        )


def check_plan(model: nn.Module, swaps: dict[nn.Module, Swap], reasons: dict[str, str]) -> None:
    """Raises unless these swaps would make the model exact. `reasons` are those of the skipped modules."""
    names = {module: name for name, module in model.named_modules()}
    for language_model in language_models(model):
        for _, module in _called_modules(language_model, swaps.get):
            if cause := _obstacle(module, swaps.get(module), reasons.get(names[module])):
                raise inexact(f"of {names[module] or 'the model itself'}: {cause}")


def check_call(model: Module) -> list[Module]:
    """Raises unless a call is exact now, apart from the linear layers that were added since `patch`.

    It returns those, which are how PEFT holds LoRA's factors.
    """
    added = []
    for name, module in _called_modules(model, swap_of):
        swap = swap_of(module)
        if swap is None and _is_plain_linear(module):
            added.append(module)
        elif cause := _obstacle(module, swap) or _randomness(module):
            raise inexact(f"of {name or 'the model itself'}: {cause}")
    return added


def _called_modules(
    module: Module, swap_for: Callable[[Module], Swap | None], name: str = ""
) -> Iterator[tuple[str, Module]]:
    yield name, module
    swap = swap_for(module)
    for key, child in module._modules.items():
        if child is not None and not (swap and key in swap.replacement.inlined_children):
            yield from _called_modules(child, swap_for, f"{name}.{key}" if name else key)


def _is_plain_linear(module: Module) -> bool:
    """Its class may be ours, or one that FSDP2 has derived."""
    return base_class(module).forward is nn.Linear.forward and reaches_class_forward(module)


def _obstacle(module: Module, swap: Swap | None, reason: str | None = None) -> str | None:
    if is_head_model(type(module)):
        return None
    if is_parallelized(module):
        return "it runs under tensor or expert parallelism"
    if not reaches_class_forward(module):
        return "its forward has been replaced or wrapped on the instance"
    # A module that was skipped may still have a swap, which only hands `routing` on.
    is_checked = swap is not None and (swap.is_exact or swap.replacement is _lora.WRAPPER)
    return None if is_checked else reason or _obstacle_without_swap(module)


def _obstacle_without_swap(module: Module) -> str | None:
    cls = type(module)
    if isinstance(module, _CONTAINERS):
        return "it holds weights that are not applied by a linear layer" if module._parameters else None
    if _WRAPPERS & {f"{base.__module__}.{base.__name__}" for base in cls.__mro__}:
        if getattr(module, "lora_variant", None):
            return "it is a variant of LoRA, such as DoRA"
        is_for_experts = _lora.is_wrapper_class(cls) and hasattr(_lora.unwrapped(module), "has_gate")
        return "patch left this adapter of the experts to PEFT" if is_for_experts else None
    if cls.forward in (nn.Embedding.forward, nn.Identity.forward, nn.Dropout.forward):
        return None
    if cls.__module__.startswith("peft."):
        return f"it is PEFT's {cls.__name__}, and only LoRA on linear layers and experts is exact"
    return f"this {cls.__name__} is not known to be batch invariant"


def _randomness(module: Module) -> str | None:
    if not module.training:
        return None
    settings = vars(module)
    if settings.get("attention_dropout") or (isinstance(module, nn.Dropout) and module.p):
        return "it applies dropout in training"
    return "it applies router jitter in training" if settings.get("jitter_noise") else None

"""Swaps a module by giving it a generated subclass of its class, with the same name.

A `forward` stored on the instance would have to be bound to it: a reference cycle, which replicas would
share. A subclass has a real method, and transformers wraps it for checkpointing as it does the original.
"""

import functools
import inspect
import warnings
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from . import _causal, _classes, _dense, _exact, _experts, _lora, _replay
from ._check import checked_swap
from ._models import check_version
from ._replacement import CannotSwap, Forward, Module, inexact
from ._swap import (
    CARRIER,
    SWAP_ATTRIBUTE,
    UNCHECKED,
    UNCHECKED_EXACT,
    Swap,
    base_class,
    carrier_swap,
    swap_of,
)
from ._wrappers import ACCELERATE_SLOT, holds_class_forward


class _Generated:
    """The first base of every generated class. An instance without a `Swap` runs the original `forward`."""

    _moesaic_base: type
    _moesaic_forward: Forward

    def __reduce_ex__(self: Module, protocol: Any) -> tuple[Any, ...]:
        """Pickle finds a class by its name, which here leads to the base."""
        return new_module, (vars(type(self)).get("_moesaic_base", type(self)),), self.__getstate__()

    def __setstate__(self: Module, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[misc]
        mark = vars(self).get(SWAP_ATTRIBUTE)
        if mark in (UNCHECKED, UNCHECKED_EXACT):
            check_unpickled(self, is_exact=mark == UNCHECKED_EXACT)
        elif mark == CARRIER:
            setattr(self, SWAP_ATTRIBUTE, carrier_swap())

    def __setattr__(self, name: str, value: Any) -> None:
        """This is how PEFT puts a wrapper in place of a submodule."""
        super().__setattr__(name, value)
        if isinstance(value, nn.Module) and _needs_swap(self, value):
            _swap_new_wrapper(value)


class _GeneratedModel(_Generated):
    def _validate_model_kwargs(self, model_kwargs: dict[str, Any]) -> Any:
        """`generate` calls this first."""
        _replay.refuse_in_generate(model_kwargs)
        return super()._validate_model_kwargs(model_kwargs)  # type: ignore[misc]


def _needs_swap(parent: Module, module: Module) -> bool:
    """Whether it is a wrapper of PEFT's that has just been put around swapped experts or a linear layer."""
    if swap_of(module) is not None:
        return False
    if _lora.is_wrapper_class(type(module)):
        inner = swap_of(module.get_base_layer())
        return inner is not None and inner.replacement.kind == _experts.KIND
    return _lora.WATCHES in vars(parent) and _lora.is_linear_wrapper_class(type(module))


def _swap_new_wrapper(wrapper: Module) -> None:
    """Adding an adapter gives no report, so a wrapper that cannot be swapped is named in a warning."""
    try:
        install(wrapper, checked_swap(wrapper, base_class(wrapper)), class_for(wrapper))
    except CannotSwap as reason:
        adapted = "the experts" if _lora.is_wrapper_class(type(wrapper)) else "a linear layer"
        warnings.warn(f"moesaic leaves a LoRA adapter of {adapted} to PEFT: {reason}", stacklevel=1)


def ensure_exact(model: Module) -> None:
    """Swaps the linear layers that were added since `patch`, and raises for anything else that is inexact."""
    if added := _exact.check_call(model):
        # They share an existing swap, so that the report that made it also undoes them.
        swaps = filter(None, map(swap_of, model.modules()))
        shared = next((each for each in swaps if each.replacement is _dense.LINEAR), None)
        swap = shared or checked_swap(added[0], nn.Linear, is_exact=True)
        for module in added:
            install(module, swap, class_for(module))


def check_unpickled(module: Module, is_exact: bool = False) -> None:
    """Loading a pickle gives no report, so a module that cannot be swapped here is named in a warning."""
    check_version()
    try:
        install(module, checked_swap(module, base_class(module), is_exact), type(module))
    except CannotSwap as reason:
        remove(module)
        warnings.warn(f"moesaic loaded a {type(module).__name__} unpatched: {reason}", stacklevel=1)


def new_module(base: type) -> Module:
    """An empty instance, for pickle to fill. Stored pickles name this function, so it cannot move."""
    return object.__new__(generated_class(base))


def class_for(module: Module) -> Any:
    """The class that the module needs in order to be swapped."""
    cls = type(module)
    if parametrize.is_parametrized(module) and not issubclass(cls, _Generated):
        # PyTorch edits that class and later strips it off, so it has to stay the outermost.
        return type(cls.__name__, (generated_class(cls.__bases__[0]),), dict(vars(cls)))
    return generated_class(cls)


def generated_class(base: Any) -> Any:
    return base if issubclass(base, _Generated) else _generate(base)


def install(module: Module, swap: Swap, cls: type) -> None:
    _set_class(module, cls)
    setattr(module, SWAP_ATTRIBUTE, swap)


def remove(module: Module) -> None:
    """Our class stays, with no effect, if someone has since derived from it (as FSDP2 does) or edited it."""
    delattr(module, SWAP_ATTRIBUTE)
    module.__dict__.pop(_lora.WATCHES, None)
    cls = type(module)
    if "_moesaic_base" in vars(cls) and cls.forward is cls._moesaic_forward:
        _set_class(module, cls._moesaic_base)


def _set_class(module: Module, cls: type) -> None:
    """A method that was bound earlier, and stored on the instance, would keep running the old class's."""
    bound = [slot for slot in ("forward", ACCELERATE_SLOT) if holds_class_forward(module, slot)]
    module.__class__ = cls
    if "forward" in bound:
        del module.forward
    if ACCELERATE_SLOT in bound:
        setattr(module, ACCELERATE_SLOT, type(module).forward.__get__(module))


@functools.cache
def _generate(base: Any) -> Any:
    is_model, stock_mask = _classes.is_model_class(base), _causal.stock_mask_code(base)

    def forward(self: Module, *args: Any, **kwargs: Any) -> Any:
        # A wrapper may hold on to this method after the swap has been removed.
        swap = getattr(self, SWAP_ATTRIBUTE, None)
        if swap is None:
            return base.forward(self, *args, **kwargs)
        return (run_exactly if swap.is_exact else run)(swap, self, args, kwargs)

    @torch._disable_dynamo  # type: ignore[attr-defined]
    def run_exactly(swap: Swap, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A compiler would fuse element-wise operations, and so round differently from an eager sampler."""
        if is_model:
            ensure_exact(module)
        if not swap.holds(module) and not _classes.is_head_model(base):
            raise inexact(f"code that its {base.__name__}'s kernels bypass has been replaced or hooked")
        return run(swap, module, args, kwargs)

    def run(swap: Swap, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if _replay.KEYWORD in kwargs:
            return _replay.run(functools.partial(compute, swap), module, args, kwargs)
        return compute(swap, module, args, kwargs)

    def compute(swap: Swap, module: Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if swap.holds(module):
            result = swap.replacement.forward(module, *args, **kwargs)
            if result is not NotImplemented:
                return result
        if stock_mask and torch.compiler.is_compiling():
            kwargs = _causal.backbone_keywords(stock_mask, module, args, kwargs)
        return base.forward(module, *args, **kwargs)

    # `generate` and `Trainer` read the signature. `functools.wraps` would also set `__wrapped__`, which
    # accelerate follows when it removes its own wrappers, and so would remove us.
    forward.__doc__ = base.forward.__doc__
    vars(forward)["__signature__"] = (
        _replay.signature_with_keyword(base) if is_model else inspect.signature(base.forward)
    )
    names = {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
    mixins = (_causal.Layer,) if _classes.role_of(base) == "DecoderLayer" else ()
    cls: Any = type(
        base.__name__,
        (_GeneratedModel if is_model else _Generated, *mixins, base),
        names | {"forward": forward, "_moesaic_base": base},
    )
    cls._moesaic_forward = cls.forward  # with any wrapper that the base's `__init_subclass__` has added
    return cls

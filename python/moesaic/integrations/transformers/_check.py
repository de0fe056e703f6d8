"""Decides whether a replacement computes what a module does, by running both."""

import contextlib
import inspect
import sys
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ._exact_table import exact_replacements_for
from ._models import known_class, replacements_for
from ._replacement import CannotSwap, Forward, Module, Replacement, StandIn
from ._swap import SWAP_ATTRIBUTE, Swap
from ._wrappers import is_stock, reaches_class_forward, without_grad_mode, without_hub_layer

# Both sides compute in fp32, and differ by about a tenth of this.
_RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE = 1e-4, 1e-5
_ONEDNN_LOCK = threading.Lock()


def candidates_for(cls: type, is_exact: bool) -> Sequence[Replacement]:
    return exact_replacements_for(cls) if is_exact else replacements_for(cls)


def checked_swap(module: Module, base: Any, is_exact: bool = False) -> Swap:
    """The swap for a module whose class, without ours, is `base`. Changes nothing.

    Of a class's replacements, the first that agrees is taken. If none does, the first gives the reason.
    """
    reasons = []
    for replacement in candidates_for(base, is_exact):
        try:
            swap = _describe(module, base, replacement, is_exact)
            check_by_trial(module, swap)
        except CannotSwap as reason:
            if not replacement.is_special_case:
                reasons.append(str(reason))
        else:
            return swap
    raise CannotSwap(reasons[0])


def check_by_trial(module: Module, swap: Swap) -> None:
    """Raises `CannotSwap` unless the swap's original and its replacement agree."""
    # Autocast, grad mode, the default device and dispatch modes belong to a thread. A new one has none.
    with _without_onednn(), ThreadPoolExecutor(1) as thread:
        reason = thread.submit(_find_difference, module, swap).result()
    if reason is not None:
        raise CannotSwap(reason)


@contextlib.contextmanager
def _without_onednn() -> Iterator[None]:
    """Under `set_float32_matmul_precision("medium")`, oneDNN may round fp32 products to bf16."""
    onednn: Any = torch.backends.mkldnn
    with _ONEDNN_LOCK:
        was_enabled, onednn.enabled = onednn.enabled, False
        try:
            yield
        finally:
            onednn.enabled = was_enabled


def _describe(module: Module, base: Any, replacement: Replacement, is_exact: bool) -> Swap:
    """Foreign code is left in place even if it gives the same numbers, since it may do other things too."""
    if not all(is_stock(cls.forward, replacement.libraries) for cls in (base, type(module))):
        raise CannotSwap("a subclass or another library has replaced its class's forward")
    modeling = sys.modules[(known_class(base) or base).__module__]
    functions = [(modeling, name, _stock_function(modeling, name)) for name in replacement.inlined_functions]
    methods = [(base, name, _stock_method(module, name)) for name in replacement.inlined_methods]
    parameters = inspect.signature(base.forward).parameters.values()
    return Swap(
        replacement,
        original=base.forward,
        parameters=tuple(p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD)[1:],
        functions=((base, "forward", base.forward), *functions, *methods),
        children=tuple((name, _stock_child_forward(module, name)) for name in replacement.inlined_children),
        is_exact=is_exact,
    )


def _stock_method(module: Module, name: str) -> Any:
    method = getattr(type(module), name)
    if name in vars(module) or not is_stock(without_grad_mode(method)):
        raise CannotSwap(f"its {name} is not transformers' own")
    return method


def _stock_function(modeling: ModuleType, name: str) -> Any:
    function = getattr(modeling, name, None)
    if not is_stock(without_hub_layer(function)):
        raise CannotSwap(f"the {name} that it calls is not transformers' own")
    return function


def _stock_child_forward(module: Module, name: str) -> Any:
    child = module._modules.get(name)
    if child is None or not (is_stock(type(child).forward) and reaches_class_forward(child)):
        raise CannotSwap(f"the forward of its {name} is not transformers' own")
    return type(child).forward


def _find_difference(module: Module, swap: Swap) -> str | None:
    """Compares values in fp32. In bf16 the original rounds more often, so only dtypes and shapes count."""
    for dtype in (torch.float32, torch.bfloat16):
        try:
            expected = _run_trial(swap.original, module, swap, dtype)
            actual = _run_trial(swap.replacement.forward, module, swap, dtype)
        except CannotSwap as reason:
            return str(reason)
        except Exception as error:  # An operation refused the settings, or the class has other attributes.
            return f"a trial run failed with {type(error).__name__}: {error}"
        if list(actual) != list(expected):
            return f"a trial run gave {list(expected)}, and its replacement {list(actual)}"
        for name, tensor in expected.items():
            if not _agree(actual[name], tensor, compare_values=dtype is torch.float32):
                return f"its replacement gave other {name} in a trial run"
    return None


def _run_trial(forward: Forward, module: Module, swap: Swap, dtype: torch.dtype) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(0)

    def random(*sizes: int) -> Tensor:
        return torch.randn(sizes, generator=generator, dtype=dtype, device="cpu")

    return swap.replacement.trial(forward, StandIn(module, **{SWAP_ATTRIBUTE: swap}), random)


def _agree(actual: Tensor, expected: Tensor, compare_values: bool) -> bool:
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return False
    return not compare_values or torch.allclose(actual, expected, _RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE)

"""The record that a swapped module carries."""

from dataclasses import dataclass
from typing import Any

from ._fp8 import is_rewrapped
from ._replacement import Forward, Module, Replacement
from ._wrappers import is_intercepted

SWAP_ATTRIBUTE = "_moesaic_swap"
UNCHECKED = "unchecked"
"""What a pickle holds in place of a `Swap`. The process that loads it may have other code."""
UNCHECKED_EXACT = "unchecked exact"
CARRIER = "carrier"
"""The kind of a swap that only hands arguments on, and what a pickle holds in place of a `carrier_swap`."""


@dataclass(frozen=True, eq=False)
class Swap:
    """A replacement, and the code that it was checked against.

    It does not refer to its module, so it forms no cycle, and copies and replicas can share it.
    """

    replacement: Replacement
    original: Forward
    parameters: tuple[str, ...]
    """The names of the original's positional parameters, after `self`."""
    functions: tuple[tuple[Any, str, Forward], ...]
    """(class or modeling file, name, function), for the original and each inlined function or method."""
    children: tuple[tuple[str, Forward], ...]
    """(name, its class's forward), for each inlined child."""
    is_exact: bool = False
    """Whether it was made in exact mode, where the original must not run in the replacement's place."""

    def holds(self, module: Module) -> bool:
        """False while someone has replaced or hooked code that the replacement would bypass."""
        for owner, name, function in self.functions:
            if (now := getattr(owner, name)) is not function and not is_rewrapped(now, function):
                return False
        for name, forward in self.children:
            child = module._modules[name]
            if type(child).forward is not forward or is_intercepted(child):
                return False
        for name in self.replacement.inlined_methods:  # noqa: SIM110 (a generator costs more host time)
            if name in module.__dict__:
                return False
        return True

    def by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """A call's arguments as keywords. Their positions differ between versions of transformers."""
        arguments = dict(zip(self.parameters, args, strict=False)) | kwargs
        if len(arguments) != len(args) + len(kwargs):
            raise TypeError(
                f"forward() takes {', '.join(self.parameters)}, each once; "
                f"got {len(args)} positional arguments and the keywords {list(kwargs)}"
            )
        return arguments

    def __deepcopy__(self, memo: dict[int, Any]) -> "Swap":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        if self.is_exact:
            return str, (UNCHECKED_EXACT,)
        return str, (CARRIER if self.replacement.kind == CARRIER else UNCHECKED,)


def no_change(*args: Any, **kwargs: Any) -> Any:
    return NotImplemented


def carrier_swap() -> Swap:
    """For a module between the model and its routers. It keeps its own `forward`, so it needs no trial."""
    return Swap(Replacement(CARRIER, no_change, no_change), no_change, (), (), ())


def swap_of(module: Module) -> Swap | None:
    """Looks at the instance alone, since wrappers such as PEFT's answer for the module inside them."""
    swap: Swap | None = module.__dict__.get(SWAP_ATTRIBUTE)
    return swap


def is_exact(module: Module) -> bool:
    swap = swap_of(module)
    return swap is not None and swap.is_exact


def base_class(module: Module) -> Any:
    """The class whose `forward` the module runs when it is not swapped."""
    return getattr(type(module), "_moesaic_base", type(module))

"""The terms in which each kind of replacement is written."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

Module = Any  # a transformers module, whose attributes a type checker cannot know
Forward = Callable[..., Any]
Random = Callable[..., Tensor]
"""Takes sizes, and returns normally distributed values on the CPU."""


@dataclass(frozen=True)
class Replacement:
    """What can run in place of one class's `forward`."""

    kind: str
    """Its heading in the report."""
    forward: Forward
    """Returns `NotImplemented` to leave a call to the original."""
    trial: Callable[[Forward, Module, Random], dict[str, Tensor]]
    """Runs the given forward with a module's settings, on small random weights and inputs.

    It must not read the module's tensors, which may be sharded, offloaded or on the meta device.
    """
    inlined_children: tuple[str, ...] = ()
    """The submodules whose work `forward` does itself, without calling them."""
    inlined_functions: tuple[str, ...] = ()
    """The same for functions of the modeling file."""


class StandIn:
    """Has an object's attributes, except for those that are given. The object itself is not changed.

    It lets a `forward` run with other weights or submodules. Calling it runs no hook.
    """

    def __init__(self, original: Any, **attributes: Any) -> None:
        self._original = original
        for name, value in attributes.items():
            setattr(self, name, value)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def forward(self, *args: Any) -> Any:
        """transformers' checkpointing wrapper also looks this up, on the class."""
        return type(self._original).forward(self, *args)

    __call__ = forward

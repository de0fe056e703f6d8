"""The terms in which each kind of replacement is written."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

Module = Any  # a transformers module, whose attributes a type checker cannot know
Forward = Callable[..., Any]
Random = Callable[..., Tensor]
"""Takes sizes, and returns normally distributed values on the CPU."""


class CannotSwap(Exception):
    """Its message is the reason, as the report gives it."""


def check_is_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model: expected a torch.nn.Module, got {type(model).__name__}")


def inexact(cause: str) -> ValueError:
    return ValueError(f"moesaic cannot keep this model exact, because {cause}")


@dataclass(frozen=True)
class Replacement:
    """What can run in place of one class's `forward`."""

    kind: str
    """Its heading in the report."""
    forward: Forward
    """Returns `NotImplemented` to leave a call to the original."""
    trial: Callable[[Forward, Module, Random], dict[str, Tensor]]
    """Runs the given forward with a module's settings, on small random weights and inputs.

    It must not read the module's tensors, which may be sharded, offloaded or on the meta device. It raises
    `CannotSwap` for a difference that such a run would not show.
    """
    inlined_children: tuple[str, ...] = ()
    """The submodules whose work `forward` does itself, without calling them."""
    inlined_functions: tuple[str, ...] = ()
    """The same for functions of the modeling file."""
    inlined_methods: tuple[str, ...] = ()
    """The same for the module's other methods. A class without them is no candidate."""
    routes_tokens: bool = False
    """Whether this is a router of the sequence's tokens. Its `forward` then takes `routing`, [tokens, k]."""
    is_special_case: bool = False
    """Whether a later candidate covers all that this one does. The reason for a skip is then that one's."""
    libraries: tuple[str, ...] = ()
    """The prefixes of the Python modules, besides transformers', in which the original may be written."""


def no_trial(forward: Forward, module: Module, random: Random) -> dict[str, Tensor]:
    """For a replacement that runs the original, and so has nothing to compare with it."""
    return {}


def refused(kind: str, reason: str) -> Replacement:
    """For a module that the kernels cannot express. It is listed so that the report can say why."""

    def refuse(*args: Any) -> Any:
        raise CannotSwap(reason)

    return Replacement(kind, refuse, refuse, routes_tokens=kind == "router")


class StandIn:
    """Has an object's attributes, except for those that are given. The object itself is not changed.

    It lets a `forward` run with other weights or submodules. Calling it runs no hook.
    """

    _original: Any = None  # torch.compile looks at an instance before `__init__` has run.

    def __init__(self, original: Any, **attributes: Any) -> None:
        for name, value in (("_original", original), *attributes.items()):
            object.__setattr__(self, name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        """`super()` checks this, in a `forward` that extends its parent's."""
        return type(self) if self._original is None else self._original.__class__

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def __getitem__(self, key: Any) -> Any:
        return self._original[key]

    def forward(self, *args: Any) -> Any:
        """transformers' checkpointing wrapper also looks this up, on the class."""
        return type(self._original).forward(self, *args)

    __call__ = forward


class LiveStandIn(StandIn):
    """For a real call, as opposed to a trial: what the `forward` stores on it goes to the module."""

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._original, name, value)

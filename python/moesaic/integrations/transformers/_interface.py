"""Our entry in transformers' table of experts implementations."""

from typing import Any

from ._experts import COMPOSED, SWIGLU, check_fp8_scheme, is_plain_swiglu
from ._models import check_version
from ._replacement import CannotSwap, Module, StandIn
from ._swap import swap_of
from ._wrappers import is_intercepted

_NAME = "moesaic"


def register() -> None:
    """Adds `experts_implementation="moesaic"` to transformers. Only models that ask for it change."""
    from transformers.integrations.finegrained_fp8 import FP8ExpertsInterface
    from transformers.integrations.moe import ExpertsInterface

    check_version()
    ExpertsInterface.register(_NAME, _experts_forward)
    FP8ExpertsInterface.register(_NAME, _fp8_experts_forward)


def _experts_forward(experts: Module, *args: Any, **kwargs: Any) -> Any:
    """A module that has had no trial is taken for what it declares to the interface."""
    swap = swap_of(experts)
    if swap is not None and swap.holds(experts):
        return swap.replacement.forward(experts, *args, **kwargs)
    is_fused = swap is None and is_plain_swiglu(experts) and not is_intercepted(experts.act_fn)
    return (SWIGLU if is_fused else COMPOSED).forward(experts, *args, **kwargs)


def _fp8_experts_forward(experts: Module, *args: Any, **kwargs: Any) -> Any:
    try:
        check_fp8_scheme(experts)
    except CannotSwap as reason:
        raise ValueError(f"experts_implementation {_NAME!r} cannot run this module: {reason}") from None
    return _experts_forward(experts, *args, **kwargs)


def select(experts: Module) -> None:
    """Selects our entry for this one module, whose config other modules and models may share.

    That is the way into a module under tensor or expert parallelism, whose wrapper holds the `forward` of
    the class that it found.
    """
    register()
    experts.config = StandIn(experts.config, _experts_implementation=_NAME)


def deselect(module: Module) -> None:
    config = vars(module).get("config")
    if type(config) is StandIn:
        module.config = config._original

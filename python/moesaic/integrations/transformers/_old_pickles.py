"""Loads the pickles of patched models that moesaic 0.1.0 wrote, and patches them in today's way.

That version stored a `functools.partial` of a replacement as the instance's `forward`, or in accelerate's
slot. Its pickles name that class and the replacements in two modules, for which this one stands in.
"""

import functools
import gc
import sys
from typing import Any

from ._classes import is_model_class
from ._models import known_class, routes_tokens
from ._replacement import Module
from ._replay import carriers
from ._subclass import check_unpickled, class_for, generated_class, install
from ._swap import SWAP_ATTRIBUTE, UNCHECKED, carrier_swap, swap_of

sys.modules[f"{__package__}._patch"] = sys.modules[f"{__package__}._forwards"] = sys.modules[__name__]

# The table of models decides anew what replaces a module, so these only have to exist.
_mixtral_router = _qwen3_router = _ernie_router = _deepseek_v3_router = None
_deepseek_v4_router = _deepseek_v4_hash_router = _hyper_connection = _hyper_head = None
_deepseek_v4_layer = _causal_lm = None


class _Patched:
    """Marks its module as a new pickle would, and then acts as the module's bound `forward`.

    The module drops or rebinds it like any such method. A wrapper that holds it can go on calling it.
    """

    def __init__(self, replacement: None) -> None:
        pass

    def __setstate__(self, state: tuple[Any, tuple[Module], Any, dict[str, Any]]) -> None:
        _, (module,), _, attributes = state
        module.__class__ = generated_class(type(module))
        module.__dict__[SWAP_ATTRIBUTE] = UNCHECKED
        vars(self).update(attributes)
        self.__self__, self.__func__ = module, type(module).forward
        # Usually pickle fills the module after this, and the check runs then. A pickle of `forward` itself,
        # or of something that reaches the module through it, has filled the module already.
        if "_modules" in vars(module):
            check_unpickled(module)
        if routes_tokens(type(module)):
            for model in _models_being_loaded(known_class(type(module)).__module__):
                model.__dict__["__setstate__"] = functools.partial(_fill_and_add_carriers, model)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__func__(self.__self__, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.__self__, "forward")


def _models_being_loaded(modeling_file: str) -> list[Module]:
    """The models around a router, which pickle has allocated and will fill after it.

    They have to hand `routing` on, but these pickles hold nothing of ours in them, and a router does not
    refer to its parents. So only the garbage collector's list leads there.
    """
    classes = tuple(
        cls
        for cls in vars(sys.modules[modeling_file]).values()
        if isinstance(cls, type) and cls.__module__ == modeling_file and is_model_class(cls)
    )
    return [
        each for each in gc.get_objects() if issubclass(type(each), classes) and "_modules" not in vars(each)
    ]


def _fill_and_add_carriers(model: Module, state: dict[str, Any]) -> None:
    """pickle looks `__setstate__` up on the instance."""
    del model.__dict__["__setstate__"]
    model.__setstate__(state)
    if any(map(swap_of, model.modules())):
        for module in carriers(model):
            if swap_of(module) is None:
                install(module, carrier_swap(), class_for(module))

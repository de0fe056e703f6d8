"""Loads the pickles of patched models that moesaic 0.1.0 wrote, and patches them in today's way.

That version stored a `functools.partial` of a replacement as the instance's `forward`, or in accelerate's
slot. Its pickles name that class and the replacements in two modules, for which this one stands in.
"""

import sys
from typing import Any

from ._replacement import Module
from ._subclass import check_unpickled, generated_class
from ._swap import SWAP_ATTRIBUTE, UNCHECKED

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

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__func__(self.__self__, *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.__self__, "forward")

"""An op of PyTorch's dispatcher, called by keyword.

Names, order, types and enums all come from the op's schema, which src/torch/declare.h derives from the C++
function. Python adds what a schema lacks: the layouts of the results, and in autograd.py the gradient.
"""

import inspect
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active
from torch.compiler import is_compiling

from moesaic import _native
from moesaic._ops import checks as check

registry = torch.library.Library("_moesaic", "FRAGMENT")

# Takes the arguments by keyword, and gives an empty tensor for each result, by its name.
Layouts = Callable[..., dict[str, Tensor]]
_Function = TypeVar("_Function", bound=Callable[..., Any])
_Convert = Callable[[str, Any], Any]

# For each type of a schema: the Python types that need no check, and what checks and converts the others.
_TYPES: dict[str, tuple[tuple[type, ...], _Convert]] = {
    "Tensor": ((Tensor, torch.nn.Parameter), check.tensor),
    "List[Tensor]": ((), check.tensors),
    "int": ((int,), check.integer),
    "float": ((float,), check.number),
    "bool": ((bool,), check.flag),
    "str": ((str,), lambda name, value: value),
    "List[int]": ((), lambda name, value: value),
}


class Op:
    """`op(**arguments)` checks the arguments' types, and returns the schema's results.

    `call` takes checked arguments in the schema's order. It is `run` unless autograd.py replaces it.
    """

    def __init__(self, name: str, layouts: Layouts | None, choices: dict[str, dict[Any, int]]) -> None:
        self.name, self.choices = name, choices
        self.overload = getattr(torch.ops._moesaic, name).default
        schema = self.overload._schema
        self.names = tuple(argument.name for argument in schema.arguments)
        self.types = {argument.name: str(argument.type) for argument in schema.arguments}
        self.written = tuple(argument.name for argument in schema.arguments if argument.is_write)
        self.results = tuple(result.name for result in schema.returns)
        self._parameters = tuple((each, *self._conversion(each)) for each in self.names)
        self.call: Callable[[list[Any]], Any] = self.run
        # The op's Python kernels lie at and above autograd. An eager call has done their work already.
        self.below_autograd = (
            torch._C._AutoDispatchBelowADInplaceOrView
            if self.written
            else torch._C._AutoDispatchBelowAutograd
        )
        self._dispatch = self.overload._op
        registry.impl(name, self._refuse_vmap, "FuncTorchBatched")
        if layouts is not None:
            torch.library.register_fake(self.overload, partial(self._fake, layouts), lib=registry)

    def __call__(self, **given: Any) -> Any:
        if is_compiling() or _are_functorch_transforms_active():
            return self.overload(*[convert(name, given[name]) for name, _, convert in self._parameters])
        return self.call(
            [
                value if type(value := given[name]) in ready else convert(name, value)
                for name, ready, convert in self._parameters
            ]
        )

    def run(self, values: Sequence[Any]) -> Any:
        """Runs the kernel, unseen by autograd."""
        try:
            with self.below_autograd():
                return self._dispatch(*values)
        except (RuntimeError, ValueError) as error:
            self._explain(values, error)
            raise

    def run_with(self, known: dict[str, Any]) -> Any:
        """`run`, on those of the checked values in `known` that this op takes."""
        return self.run([known[name] for name in self.names])

    def serves(
        self, *, own: Iterable[str] = (), fixed: Iterable[str] = ()
    ) -> Callable[[_Function], _Function]:
        """Fails the import unless the decorated function has exactly this op's arguments.

        `own` are parameters that the function handles itself, and `fixed` arguments that it sets itself.
        """

        def check_parameters(function: _Function) -> _Function:
            derived = {name for name in self.names if name.startswith("with_") or name.endswith("_tensor")}
            expected = {*self.names, *own} - derived - {*fixed}
            if differing := expected ^ set(inspect.signature(function).parameters):
                raise ImportError(f"{function.__name__} and the op {self.name} differ in {sorted(differing)}")
            return function

        return check_parameters

    def _conversion(self, name: str) -> tuple[tuple[type, ...], _Convert]:
        if name in self.choices:
            return (), partial(check.choice, self.choices[name])
        if (inner := self.types[name].removeprefix("Optional[")) == self.types[name]:
            return _TYPES[inner]
        ready, convert = _TYPES[inner.removesuffix("]")]
        return (type(None), *ready), lambda name, value: None if value is None else convert(name, value)

    def _explain(self, values: Sequence[Any], error: Exception) -> None:
        """Raises the error that `error` stands for, if any. The stable ABI loses a C++ error's type."""
        message = str(error)
        if "out of memory" in message and not isinstance(error, torch.OutOfMemoryError):
            raise torch.OutOfMemoryError(message) from None
        if (refusal := _native.last_refusal()) and refusal in message:
            raise ValueError(refusal) from None
        # A sparse tensor and a huge int have the right Python types.
        for (name, _, convert), value in zip(self._parameters, values, strict=True):
            if name not in self.choices:
                convert(name, value)

    def _fake(self, layouts: Layouts, *values: Any) -> Any:
        given = dict(zip(self.names, values, strict=True))
        self._check_one_device(given)
        made = layouts(**given)
        results = tuple(made[name] if given.get(f"with_{name}", True) else None for name in self.results)
        return results[0] if len(results) == 1 else results or None

    def _check_one_device(self, given: dict[str, Any]) -> None:
        """One meta tensor sends a call to `_fake`, and must not turn real inputs into garbage outputs."""
        device = None
        for name, value in given.items():
            for tensor in value if isinstance(value, list | tuple) else [value]:
                if isinstance(tensor, Tensor) and tensor.device != (device := device or tensor.device):
                    shown = name.removesuffix("_tensor")
                    raise ValueError(
                        f"{self.name}: {shown} must be on {device} like {self.names[0]}, got {tensor.device}"
                    )

    def _refuse_vmap(self, *_: Any) -> NoReturn:
        """PyTorch's fallback would loop over the batch underneath autograd."""
        raise RuntimeError(
            f"moesaic.{self.name} does not support vmap; it takes any leading dimensions itself"
        )


def no_results(**_: Any) -> dict[str, Tensor]:
    return {}


def native_op(name: str, layouts: Layouts | None, dtypes: Sequence[torch.dtype] = ()) -> Op:
    """The op that the compiled library declares under `name`. `dtypes` are those that its `dtype` may be."""
    choices: dict[str, dict[Any, int]] = {
        argument: {option: number for number, option in enumerate(options)}
        for argument, options in _native.choices(name).items()
    }
    if dtypes:
        choices["dtype"] = {dtype: choices["dtype"][str(dtype)] for dtype in dtypes}
    return Op(name, layouts, choices)


def python_op(
    name: str, signature: str, kernel: Callable[..., Any], layouts: Layouts, like: Op | None = None
) -> Op:
    """An op whose `kernel`, which takes keywords, is Python that a tracer should see as a single call.

    In `signature`, {arguments} and {results} stand for those of `like`.
    """
    if like is not None:
        arguments, results = str(like.overload._schema).partition("(")[2].split(") -> ")
        signature = signature.format(arguments=arguments, results=results)
    registry.define(name + signature)
    op = Op(name, layouts, like.choices if like else {})

    def by_keyword(*values: Any) -> Any:
        return kernel(**dict(zip(op.names, values, strict=True)))

    registry.impl(name, by_keyword, "CompositeExplicitAutograd")
    return op

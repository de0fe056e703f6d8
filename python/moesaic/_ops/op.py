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

from moesaic import _native
from moesaic._ops import checks as check
from moesaic._ops.entry import is_observed, make_entry

registry = torch.library.Library("_moesaic", "FRAGMENT")

# Takes the arguments by keyword, and gives an empty tensor for each result, by its name.
Layouts = Callable[..., dict[str, Tensor]]
_Function = TypeVar("_Function", bound=Callable[..., Any])


class Op:
    """`op.call(**arguments)` checks the arguments' types, and returns the schema's results.

    `direct` runs the kernel, unseen by autograd. `choices` gives the number of each enum's options. `neutral`
    gives, for each argument that may be a number or a tensor, the value that None stands for.
    """

    def __init__(
        self,
        name: str,
        direct: Callable[..., Any],
        layouts: Layouts | None,
        choices: dict[str, dict[Any, int]],
        neutral: dict[str, float],
    ) -> None:
        self.name, self.direct, self.choices, self.neutral = name, direct, choices, neutral
        self.overload = getattr(torch.ops._moesaic, name).default
        schema = self.overload._schema
        self.names = tuple(argument.name for argument in schema.arguments)
        self.types = {argument.name: str(argument.type) for argument in schema.arguments}
        self.written = tuple(argument.name for argument in schema.arguments if argument.is_write)
        self.results = tuple(result.name for result in schema.returns)
        self.parameters = [
            each for each in self.names if each not in [f"{number}_tensor" for number in neutral]
        ]
        self.rule: Callable[[list[Any]], Any] = self.run
        self.call = make_entry(self)
        registry.impl(name, self._refuse_vmap, "FuncTorchBatched")
        if layouts is not None:
            for overload in getattr(torch.ops._moesaic, name).overloads():
                qualified = f"_moesaic::{name}.{overload}".removesuffix(".default")
                torch.library.register_fake(qualified, partial(self._fake, layouts), lib=registry)

    def run(self, values: Sequence[Any]) -> Any:
        """Runs the kernel, unseen by autograd, on checked values in the schema's order."""
        try:
            if not is_observed():
                return self.direct(*values)
            if torch.compiler.is_dynamo_compiling():  # a backward op, under compiled autograd
                return self.overload(*values)
            with torch._C._AutoDispatchBelowADInplaceOrView():
                return self.overload(*values)
        except (RuntimeError, ValueError) as error:
            self.explain(values, error)
            raise

    def run_with(self, known: dict[str, Any]) -> Any:
        """`run`, on those of the values in `known` that this op takes."""
        return self.run([known[name] for name in self.names])

    def serves(
        self, *, own: Iterable[str] = (), fixed: Iterable[str] = ()
    ) -> Callable[[_Function], _Function]:
        """Fails the import unless the decorated function has exactly this op's arguments.

        `own` are parameters that the function handles itself, and `fixed` arguments that it sets itself.
        """

        def check_parameters(function: _Function) -> _Function:
            expected = {*own, *(name for name in self.parameters if not name.startswith("with_"))} - {*fixed}
            if differing := expected ^ set(inspect.signature(function).parameters):
                raise ImportError(f"{function.__name__} and the op {self.name} differ in {sorted(differing)}")
            return function

        return check_parameters

    def explain(self, values: Sequence[Any], error: Exception) -> None:
        """Raises the error that `error` stands for, if any. The stable ABI loses a C++ error's type."""
        message = str(error)
        if "out of memory" in message and not isinstance(error, torch.OutOfMemoryError):
            # After a fault in a kernel every allocation fails. Then this raises the real error.
            if "CUDA" in message:
                torch.cuda.mem_get_info((values[0][0] if isinstance(values[0], list) else values[0]).device)
            raise torch.OutOfMemoryError(message) from None
        if (refusal := _native.last_refusal()) and refusal in message:
            raise ValueError(refusal) from None
        # A sparse tensor and a huge int have the right Python types, so they have not been checked yet.
        for name, value in zip(self.names, values, strict=True):
            shown = name.removesuffix("_tensor")
            for each in value if isinstance(value, list) else [value]:
                if isinstance(each, Tensor):
                    check.tensor(shown, each)
                elif type(each) is int:
                    check.integer(shown, each)

    def _fake(self, layouts: Layouts, *values: Any) -> Any:
        return self.fake(layouts, dict(zip(self.names, values, strict=True)))

    def fake(self, layouts: Layouts, given: dict[str, Any]) -> Any:
        """Empty results, for tensors without data."""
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


def native_op(
    name: str,
    layouts: Layouts | None,
    *,
    dtypes: Sequence[torch.dtype] = (),
    neutral: dict[str, float] | None = None,
) -> Op:
    """The op that the compiled library declares under `name`. A dtype argument accepts `dtypes`."""
    choices: dict[str, dict[Any, int]] = {
        argument: {option: number for number, option in enumerate(options)}
        for argument, options in _native.choices(name).items()
    }
    for argument in [argument for argument in choices if argument.endswith("dtype")]:
        choices[argument] = {dtype: choices[argument][str(dtype)] for dtype in dtypes}
    registry.impl(f"{name}.direct", torch.library.fallthrough_kernel, "Autograd")
    return Op(name, getattr(torch.ops._moesaic, name).direct._op, layouts, choices, neutral or {})


def python_op(
    name: str,
    signature: str,
    kernel: Callable[..., Any],
    layouts: Layouts,
    like: Op | None = None,
    choices: dict[str, dict[Any, int]] | None = None,
) -> Op:
    """An op whose `kernel`, which takes keywords, is Python that a tracer should see as a single call.

    In `signature`, {arguments} and {results} stand for those of `like`, and {options} for its arguments
    after the first. `choices` gives the enums that `like` does not have.
    """

    def by_keyword(*values: Any) -> Any:
        return kernel(**dict(zip(op.names, values, strict=True)))

    if like is not None:
        arguments, results = str(like.overload._schema).partition("(")[2].split(") -> ")
        options = arguments.partition(", ")[2]
        signature = signature.format(arguments=arguments, options=options, results=results)
    registry.define(name + signature)
    registry.impl(name, by_keyword, "CompositeExplicitAutograd")
    op = Op(
        name,
        by_keyword,
        layouts,
        (like.choices if like else {}) | (choices or {}),
        like.neutral if like else {},
    )
    return op

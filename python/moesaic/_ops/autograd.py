"""What autograd knows of each op: its gradient, that it has none, or that it writes its arguments.

A rule is registered as the op's autograd kernel, so that it survives `torch.export`. An eager call enters it
directly, which saves a round trip through the dispatcher.
"""

from collections.abc import Iterable, Sequence
from operator import itemgetter
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

from moesaic._ops.op import Op, python_op, registry


class _Rule:
    """Sends a call to `record` if one of `inputs` requires grad. `refused` tensors must not require it."""

    def __init__(
        self, op: Op, inputs: Sequence[str], refused: Sequence[str], public_name: str | None
    ) -> None:
        self.op, self.inputs, self.refused = op, inputs, refused
        self.public_name = public_name or op.name
        # The router losses take a list of layers, and are differentiable in nothing else.
        self.takes_layers = any(op.types[name] == "List[Tensor]" for name in inputs)
        self._input_indices = [op.names.index(name) for name in inputs]
        self._refused_indices = [op.names.index(name) for name in refused]
        watched = self._input_indices + self._refused_indices
        # With a single index, itemgetter would not give a tuple.
        self._watched = self._watched_layers if self.takes_layers else itemgetter(*watched, watched[0])
        methods = {"forward": staticmethod(self.forward), "backward": staticmethod(self.backward)}
        self._function: Any = type(op.name.title().replace("_", ""), (torch.autograd.Function,), methods)
        op.call = self.call
        registry.impl(op.name, self.kernel, "Autograd")

    def kernel(self, *values: Any) -> Any:
        return self.call(list(values))

    def call(self, values: list[Any]) -> Any:
        if forward_ad._current_level >= 0:
            self._refuse_tangents(values)
        if torch.is_grad_enabled():
            for tensor in self._watched(values):
                if tensor is not None and tensor.requires_grad:
                    return self.record(values)
        return self.op.run(values)

    def record(self, values: list[Any]) -> Any:
        for name, index in zip(self.refused, self._refused_indices, strict=True):
            if values[index] is not None and values[index].requires_grad:
                raise ValueError(
                    f"{self.public_name}: {name.removesuffix('_tensor')} must not require grad, "
                    "since it would get none; detach it"
                )
        return self._function.apply(values, *self.input_tensors(values))

    def input_tensors(self, values: list[Any]) -> list[Tensor | None]:
        tensors = [values[index] for index in self._input_indices]
        return tensors[0] if self.takes_layers else tensors  # type: ignore[no-any-return]

    def forward(self, ctx: Any, values: list[Any], *tensors: Tensor | None) -> Any:
        raise NotImplementedError

    def backward(self, ctx: Any, *grads: Tensor | None) -> Any:
        raise NotImplementedError

    def _watched_layers(self, values: list[Any]) -> list[Tensor | None]:
        return [*self.input_tensors(values), *(values[index] for index in self._refused_indices)]

    def _refuse_tangents(self, values: list[Any]) -> None:
        for tensor in self._watched(values):
            if tensor is not None and forward_ad.unpack_dual(tensor).tangent is not None:
                raise NotImplementedError(f"moesaic.{self.public_name} has no forward-mode derivative")


class Gradient(_Rule):
    """Makes `backward` the gradient of `op`, matching the two by name.

    Each argument of `backward` is an argument or a result of `op`, or grad_<result>, or with_grad_<argument>.
    Its results are grad_<argument>. If `op` has a result out_saved, it is made only when backward may run.

    `fixed` gives arguments of `backward` that are neither, or that it does not read, so that they are not
    saved. `only_for` maps a tensor to the one input whose gradient needs it.
    """

    def __init__(
        self,
        op: Op,
        backward: Op,
        *,
        fixed: dict[str, Any] | None = None,
        only_for: dict[str, str] | None = None,
        refused: Sequence[str] = (),
        public_name: str | None = None,
    ) -> None:
        super().__init__(op, [name.removeprefix("grad_") for name in backward.results], refused, public_name)
        self._backward, self._fixed = backward, fixed or {}
        self._only_for = [(name, 1 + self.inputs.index(user)) for name, user in (only_for or {}).items()]
        self._known = op.names + op.results
        self._grad_names = [f"grad_{name}" for name in op.results]
        self._with_names = [f"with_grad_{name}" for name in self.inputs]
        given = {*self._fixed, *self._grad_names, *self._with_names}
        needed = [name for name in backward.names if name not in given]
        if unknown := set(needed) - set(self._known):
            raise ImportError(f"{backward.name} takes {sorted(unknown)}, which {op.name} does not have")
        self._saved = [name for name in needed if backward.types[name] in ("Tensor", "Optional[Tensor]")]
        self._options = [name for name in needed if "Tensor" not in backward.types[name]]
        self._with_saved = op.names.index("with_out_saved") if "out_saved" in op.results else None
        # Zeros stand in for an unused result's gradient, but not for that of integer results.
        self._materializes = len(set(self._grad_names) & set(backward.names)) > 1

    def forward(self, ctx: Any, values: list[Any], *tensors: Tensor | None) -> Any:
        hides_saved = self._with_saved is not None and not values[self._with_saved]
        if self._with_saved is not None:
            values[self._with_saved] = True
        returned = self.op.run(values)
        results = returned if isinstance(returned, tuple) else (returned,)
        known = dict(zip(self._known, (*values, *results), strict=True))
        for name, index in self._only_for:
            if not ctx.needs_input_grad[index]:
                known[name] = None
        ctx.set_materialize_grads(self._materializes)
        ctx.options = {name: known[name] for name in self._options}
        ctx.save_for_backward(*[known[name] for name in self._saved], *(tensors if self.takes_layers else ()))
        return (*results[:-1], None) if hides_saved else returned

    def backward(self, ctx: Any, *grads: Tensor | None) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError(
                f"moesaic.{self.public_name} has no double backward; call backward without create_graph"
            )
        if grads[0] is None:
            return (None,) * len(ctx.needs_input_grad)
        saved = ctx.saved_tensors
        known = self._fixed | ctx.options
        known.update(zip(self._saved, saved, strict=False))
        known.update(zip(self._grad_names, grads, strict=True))
        known.update(zip(self._with_names, ctx.needs_input_grad[1:], strict=False))
        if self.takes_layers:
            layers = known[self.inputs[0]] = saved[len(self._saved) :]
            return None, *_split_like(self._backward.run_with(known), layers)
        results = self._backward.run_with(known)
        return (None, *results) if isinstance(results, tuple) else (None, results)


def _split_like(rows: Tensor, layers: Sequence[Tensor]) -> Sequence[Tensor]:
    shape = layers[0].shape
    if all(layer.shape == shape for layer in layers):  # one call instead of one a layer
        return rows.view(len(layers), *shape).unbind()
    parts = rows.split([layer.numel() // shape[-1] for layer in layers])
    return [part.view(layer.shape) for part, layer in zip(parts, layers, strict=True)]


class NoGradient(_Rule):
    """Lets `op` run on `inputs` that require grad, and raises if backward reaches it."""

    def __init__(self, op: Op, inputs: Sequence[str]) -> None:
        super().__init__(op, inputs, (), None)

    def forward(self, ctx: Any, values: list[Any], *tensors: Tensor | None) -> Any:
        ctx.set_materialize_grads(False)
        ctx.shapes = [None if tensor is None else tensor.shape for tensor in tensors]
        returned = self.op.run(values)
        if not any(
            each.is_floating_point() for each in (returned if isinstance(returned, tuple) else [returned])
        ):
            raise ValueError(
                f"{self.public_name}: {' and '.join(self.inputs)} must not require grad when all results are "
                "integers, since backward could not report the missing gradient; detach first"
            )
        return returned

    def backward(self, ctx: Any, *grads: Tensor | None) -> Any:
        # The error comes from an op, because a compiler traces backward even if it will never run.
        grad = next((grad for grad in grads if grad is not None), None)
        return None, *(
            _missing_gradient.run([grad, shape, self.public_name]) if needed and grad is not None else None
            for shape, needed in zip(ctx.shapes, ctx.needs_input_grad[1:], strict=True)
        )


def _raise_missing_gradient(call: str, **_: Any) -> NoReturn:
    raise RuntimeError(
        f"moesaic.{call} has no gradient. If none should pass through it, detach its inputs; "
        "for a straight-through gradient, use x + (y - x).detach()"
    )


_missing_gradient = python_op(
    "missing_gradient",
    "(Tensor grad, SymInt[] shape, str call) -> (Tensor never)",
    _raise_missing_gradient,
    lambda grad, shape, call: {"never": grad.new_empty(shape, dtype=torch.float32)},
)


class InPlace:
    """Treats the tensors that `op` writes as PyTorch's in-place operations do.

    `shown` gives the names by which users know them. `refused` tensors must not require grad.
    """

    def __init__(
        self, op: Op, public_name: str, *, shown: dict[str, str] | None = None, refused: Iterable[str] = ()
    ) -> None:
        self.op, self.public_name, self._shown = op, public_name, shown or {}
        self._written = [op.names.index(name) for name in op.written]
        self._refused = [op.names.index(name) for name in refused]
        op.call = self.call
        for key in ("Autograd", "ADInplaceOrView"):
            registry.impl(op.name, self.kernel, key)

    def kernel(self, *values: Any) -> None:
        self.call(list(values))

    def call(self, values: list[Any]) -> None:
        if torch.is_grad_enabled() or forward_ad._current_level >= 0:
            for index in self._refused:
                if values[index] is not None and _is_differentiated(values[index]):
                    raise ValueError(
                        self._about(index, "must not require grad when writing in place; detach it")
                    )
        written = [values[index] for index in self._written]
        for index, tensor in zip(self._written, written, strict=True):
            if tensor.is_neg():
                raise ValueError(self._about(index, "must not have its negative bit set; call resolve_neg"))
            if tensor.is_inference() and not torch.is_inference_mode_enabled():
                raise RuntimeError(
                    "Inplace update to inference tensor outside InferenceMode is not allowed. "
                    + self._about(index, "is one; clone it first")
                )
        self.op.run(values)
        torch._C._increment_version(written)

    def _about(self, index: int, complaint: str) -> str:
        name = self.op.names[index]
        return f"{self.public_name}: {self._shown.get(name, name)} {complaint}"


def _is_differentiated(tensor: Tensor) -> bool:
    if forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None:
        return True
    return tensor.requires_grad and torch.is_grad_enabled()

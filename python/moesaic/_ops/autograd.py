"""What autograd knows of each op: its gradient, that it has none, or that it writes its arguments.

A rule is registered as the op's autograd kernel, so that it survives `torch.export`. An eager call enters it
directly, and only if it has to.
"""

from collections.abc import Callable, Iterable, Sequence
from operator import itemgetter
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active
from torch.autograd import forward_ad

from moesaic._ops.entry import make_entry
from moesaic._ops.op import Op, python_op, registry


def _picker(wanted: Sequence[str], names: Sequence[str]) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """Takes the `wanted` ones from values that come in the order of `names`."""
    indices = [names.index(name) for name in wanted]
    if len(indices) > 1:
        return itemgetter(*indices)
    return itemgetter(slice(indices[0], indices[0] + 1) if indices else slice(0))


def _may_be_differentiated(op: Op, names: Iterable[str]) -> str:
    """The test, as source for the op's entry, of whether autograd may care about these arguments."""
    tests = {
        "Tensor": "{0}.requires_grad",
        "Optional[Tensor]": "({0} is not None and {0}.requires_grad)",
        "List[Tensor]": "any([each.requires_grad for each in {0}])",
    }
    any_requires_grad = " or ".join(tests[op.types[name]].format(name) for name in names) or "False"
    return f"({any_requires_grad}) and is_grad_enabled() or forward_ad._current_level >= 0"


def _refuse_tangents(tensors: Iterable[Tensor | None], public_name: str) -> None:
    if any(each is not None and forward_ad.unpack_dual(each).tangent is not None for each in tensors):
        raise NotImplementedError(f"moesaic.{public_name} has no forward-mode derivative")


class _Rule:
    """Records a call in the graph if one of `inputs` requires grad. `refused` tensors must not require it."""

    def __init__(
        self, op: Op, inputs: Sequence[str], refused: Sequence[str], public_name: str | None
    ) -> None:
        self.op, self.inputs, self.public_name = op, inputs, public_name or op.name
        # The router losses take a list of layers, and are differentiable in nothing else.
        self.takes_layers = op.types[inputs[0]] == "List[Tensor]"
        self._inputs_of = (
            itemgetter(op.names.index(inputs[0])) if self.takes_layers else _picker(inputs, op.names)
        )
        self._refused = [op.names.index(name) for name in refused]
        # Compiled autograd traces only plain functions, not bound methods.
        methods = {
            "forward": staticmethod(lambda ctx, *arguments: self.forward(ctx, *arguments)),
            "backward": staticmethod(lambda ctx, *grads: self.backward(ctx, *grads)),
        }
        self._function: Any = type(op.name.title().replace("_", ""), (torch.autograd.Function,), methods)
        # Function.apply spends microseconds on what only torch.func needs, and then calls this.
        self._record = super(torch.autograd.Function, self._function).apply  # type: ignore[misc]
        op.rule, op.call = self.apply, make_entry(op, _may_be_differentiated(op, [*inputs, *refused]))
        registry.impl(op.name, lambda *values: self.apply(list(values)), "Autograd")

    def apply(self, values: list[Any]) -> Any:
        tensors = self._inputs_of(values)
        if forward_ad._current_level >= 0:
            _refuse_tangents([*tensors, *(values[index] for index in self._refused)], self.public_name)
        if torch.is_grad_enabled():
            for index in self._refused:
                if values[index] is not None and values[index].requires_grad:
                    name = self.op.names[index].removesuffix("_tensor")
                    raise ValueError(
                        f"{self.public_name}: {name} must not require grad, as it would get none; detach it"
                    )
            for tensor in tensors:
                if tensor is not None and tensor.requires_grad:
                    record = self._function.apply if _are_functorch_transforms_active() else self._record
                    return record(values, *tensors)
        return self.op.run(values)

    def forward(self, ctx: Any, values: list[Any], *tensors: Tensor | None) -> Any:
        raise NotImplementedError

    def backward(self, ctx: Any, *grads: Tensor | None) -> Any:
        raise NotImplementedError


class Gradient(_Rule):
    """Makes `backward` the gradient of `op`, matching the two by name.

    Each argument of `backward` is an argument or a result of `op`, or grad_<result>, or with_grad_<argument>.
    Its results are grad_<argument>. If `op` has a result out_saved, it is made only when backward may run.

    `fixed` gives arguments of `backward` that are neither, or that it does not read, so that they are not
    saved. `only_for` maps a tensor to the one input whose gradient needs it. `missing` are inputs that
    have no gradient: backward raises if it reaches one.
    """

    def __init__(
        self,
        op: Op,
        backward: Op,
        *,
        fixed: dict[str, Any] | None = None,
        only_for: dict[str, str] | None = None,
        refused: Sequence[str] = (),
        missing: Sequence[str] = (),
        public_name: str | None = None,
    ) -> None:
        inputs = [*(name.removeprefix("grad_") for name in backward.results), *missing]
        super().__init__(op, inputs, refused, public_name)
        self._missing = missing
        fixed, known = fixed or {}, op.names + op.results
        grads = [f"grad_{name}" for name in op.results]
        flags = ["", *(f"with_grad_{name}" for name in self.inputs)]  # in the order of ctx.needs_input_grad
        needed = [name for name in backward.names if name not in (*fixed, *grads, *flags)]
        if unknown := set(needed) - set(known):
            raise ImportError(f"{backward.name} takes {sorted(unknown)}, which {op.name} does not have")
        saved = [name for name in needed if backward.types[name] in ("Tensor", "Optional[Tensor]")]
        options = [name for name in needed if "Tensor" not in backward.types[name]]
        layers = self.inputs if self.takes_layers else []

        self._backward, self._fixed, self._saved_count = backward, tuple(fixed.values()), len(saved)
        self._saved_of, self._options_of = _picker(saved, known), _picker(options, known)
        known_in_backward = [*fixed, *options, *grads, *saved, *layers, *flags]
        self._argument_indices = tuple(known_in_backward.index(name) for name in backward.names)
        self._only_for = [
            (known.index(name), 1 + self.inputs.index(user)) for name, user in (only_for or {}).items()
        ]
        self._with_saved = op.names.index("with_out_saved") if "out_saved" in op.results else None
        # Where several results have gradients, zeros stand in for that of an unused one.
        self._materializes = len(set(grads) & set(backward.names)) > 1

    def forward(self, ctx: Any, values: list[Any], *tensors: Tensor | None) -> Any:
        hides_saved = self._with_saved is not None and not values[self._with_saved]
        if self._with_saved is not None:
            values[self._with_saved] = True
        results = self.op.run(values)
        known = [*values, *results] if type(results) is tuple else [*values, results]
        for index, user in self._only_for:
            if not ctx.needs_input_grad[user]:
                known[index] = None
        ctx.set_materialize_grads(self._materializes)
        ctx.options = self._options_of(known)
        if self._missing:
            ctx.shapes = _shapes(tensors[-len(self._missing) :])
        ctx.save_for_backward(*self._saved_of(known), *(tensors if self.takes_layers else ()))
        return (*results[:-1], None) if hides_saved else results

    def backward(self, ctx: Any, *grads: Tensor | None) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError(
                f"moesaic.{self.public_name} has no double backward; call backward without create_graph"
            )
        if grads[0] is None:
            return (None,) * len(ctx.needs_input_grad)
        saved = ctx.saved_tensors
        if self.takes_layers:
            saved = (*saved[: self._saved_count], saved[self._saved_count :])
        known = (*self._fixed, *ctx.options, *grads, *saved, *ctx.needs_input_grad)
        results = self._backward.run([known[index] for index in self._argument_indices])
        if self.takes_layers:
            return None, *_split_like(results, saved[-1])
        if self._missing:
            call = f"{self.public_name} with respect to {' and '.join(self._missing)}"
            return None, *results, *_missing_gradients(ctx, grads[0], call)
        return (None, *results) if type(results) is tuple else (None, results)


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
        ctx.shapes = _shapes(tensors)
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
        grad = next((grad for grad in grads if grad is not None), None)
        return None, *_missing_gradients(ctx, grad, self.public_name)


def _shapes(tensors: Sequence[Tensor | None]) -> list[torch.Size | None]:
    return [None if tensor is None else tensor.shape for tensor in tensors]


def _missing_gradients(ctx: Any, grad: Tensor | None, call: str) -> list[Tensor | None]:
    """For the last inputs, which have `ctx.shapes`. It raises if any of them is needed."""
    # The error comes from an op, because a compiler traces backward even if it will never run.
    return [
        _missing_gradient.run([grad, shape, call]) if needed and grad is not None else None
        for shape, needed in zip(ctx.shapes, ctx.needs_input_grad[-len(ctx.shapes) :], strict=True)
    ]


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
        self, op: Op, public_name: str, *, shown: dict[str, str] | None = None, refused: Sequence[str] = ()
    ) -> None:
        self.op, self.public_name, self._shown, self._refused = op, public_name, shown or {}, refused
        unwritable = "{0}.is_neg() or ({0}.is_inference() and not is_inference_mode_enabled())"
        needs_rule = " or ".join([_may_be_differentiated(op, refused), *map(unwritable.format, op.written)])
        op.rule, op.call = (
            self.apply,
            make_entry(op, needs_rule, f"increment_version([{', '.join(op.written)}])"),
        )
        for key in ("Autograd", "ADInplaceOrView"):
            registry.impl(op.name, lambda *values: self.apply(list(values)), key)

    def apply(self, values: list[Any]) -> None:
        given = dict(zip(self.op.names, values, strict=True))
        if forward_ad._current_level >= 0:
            _refuse_tangents([given[name] for name in self._refused], self.public_name)
        for name in self._refused if torch.is_grad_enabled() else ():
            if given[name] is not None and given[name].requires_grad:
                raise ValueError(self._about(name, "must not require grad when writing in place; detach it"))
        for name in self.op.written:
            if given[name].is_neg():
                raise ValueError(self._about(name, "must not have its negative bit set; call resolve_neg"))
            if given[name].is_inference() and not torch.is_inference_mode_enabled():
                raise RuntimeError(
                    "Inplace update to inference tensor outside InferenceMode is not allowed. "
                    + self._about(name, "is one; clone it first")
                )
        self.op.run(values)
        torch.autograd.graph.increment_version([given[name] for name in self.op.written])

    def _about(self, name: str, complaint: str) -> str:
        return f"{self.public_name}: {self._shown.get(name, name)} {complaint}"

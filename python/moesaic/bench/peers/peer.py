"""A peer is a library with one or more forms of some of our operations."""

import importlib.metadata
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from torch import Tensor

from ..agreement import require_similar
from ..timing import Call
from ..workload import Adapter, Backward, Function, Inputs, Workload, map_tensors, tensors_in


@dataclass(frozen=True)
class Form:
    op: str
    adapter: Adapter
    name: str = ""
    """Tells apart a peer's forms of one operation."""
    negated: bool = False
    """It returns losses. Changing their sign would cost it a kernel, so that is left to the comparison."""

    def bind(self, inputs: Inputs) -> Call | None:
        return self.adapter(**inputs)

    def require_agreement(self, workload: Workload, inputs: Inputs, call: Call) -> None:
        """Raises `Mismatch` unless the call gives what moesaic does."""
        theirs, ours = tensors_in(call()), tensors_in(workload.bind(workload.kernel(), inputs)())
        if self.negated:
            theirs = [-output for output in theirs]
        require_similar(workload.comparable(inputs, theirs), workload.comparable(inputs, ours))


@dataclass(frozen=True)
class Peer:
    name: str
    distribution: str
    forms: tuple[Form, ...]
    differentiable: dict[str, Function] = field(default_factory=dict)
    """Functions with our signatures, by operation, whose backward passes are timed."""
    device_type: str = "cuda"

    def version(self) -> str | None:
        return installed_version(self.distribution)

    def forms_of(self, workload: Workload) -> Iterator[Form]:
        if not workload.has_peers:
            return
        if not isinstance(workload, Backward):
            own = (form for form in self.forms if form.op == workload.op)
            yield from (replace(form, adapter=workload.adapt(form.adapter)) for form in own)
        elif workload.op in self.differentiable:
            yield Form(workload.op, partial(self._bind_backward, workload))

    def _bind_backward(self, workload: Backward, **inputs: Any) -> Call | None:
        """On copies of the outputs' gradients, since a peer may accumulate into them."""
        forward_forms = list(self.forms_of(workload.forward))
        if forward_forms and not any(form.bind(inputs["arguments"]) for form in forward_forms):
            return None
        copies = map_tensors(Tensor.clone, inputs["grad_outputs"])
        return workload.bind(self.differentiable[workload.op], inputs | {"grad_outputs": copies})


def unquantized_experts(function: Function) -> Form:
    """The form of a function that has the signature of `experts`, but takes no FP8 weights."""

    def adapter(**arguments: Any) -> Call | None:
        return partial(function, **arguments) if isinstance(arguments["down"], Tensor) else None

    return Form("experts", adapter)


def installed_version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None

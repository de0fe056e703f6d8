"""A workload is one call at one shape: its inputs, its fewest bytes and its right answer."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

import moesaic
from moesaic import reference

from . import timing
from .agreement import require_close, require_close_rows

Inputs = dict[str, Any]
Outputs = list[Tensor]
Function = Callable[..., Any]
Adapter = Callable[..., timing.Call | None]
"""Takes an operation's arguments, converts what a peer wants in another layout, and returns the call to time,
whose outputs are in our order. Returns None for options that the peer does not have."""

_POWER_LIMITED_FLOPS = 2e11


def tensors_in(value: object) -> list[Tensor]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


def bytes_in(*values: object) -> int:
    return sum(tensor.nbytes for tensor in tensors_in(values))


def map_tensors(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Maps the tensors in dicts and lists. Tuples, such as a dispatch plan, stay as they are."""
    if isinstance(value, dict):
        return {name: map_tensors(function, item) for name, item in value.items()}
    if isinstance(value, list):
        return [map_tensors(function, item) for item in value]
    return function(value) if isinstance(value, Tensor) else value


def kept_bytes(call: timing.Call, inputs: Inputs) -> int:
    """What autograd saves during the call, beyond the inputs."""
    saved: dict[int, torch.UntypedStorage] = {}  # held, so that no two share an address

    def note(tensor: Tensor) -> Tensor:
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        call()
    given = {tensor.untyped_storage().data_ptr() for tensor in tensors_in(inputs)}
    return sum(storage.nbytes() for address, storage in saved.items() if address not in given)


def in_float64(inputs: Inputs) -> Inputs:
    return dict(map_tensors(lambda x: x.detach().double() if x.is_floating_point() else x, inputs))


class Workload(ABC):
    """Subclasses are frozen dataclasses, so that equal shapes are equal workloads."""

    tolerance = 1e-4
    checked_rows: int | None = None
    """Set where the reference is too slow for all tokens. All tensors but `shared` have a row per token."""
    shared: ClassVar[tuple[str, ...]] = ()
    checks_whole_rows = False
    differentiable: ClassVar[tuple[str, ...]] = ()
    backward_reads_inputs = True
    has_peers = True

    @property
    @abstractmethod
    def op(self) -> str:
        """The public function's name."""

    @property
    @abstractmethod
    def shape(self) -> str: ...

    @abstractmethod
    def inputs(self) -> Inputs:
        """Fresh keyword arguments, on the default device."""

    @property
    def label(self) -> str:
        return f"{self.op} {self.shape}"

    @property
    def flops(self) -> float:
        """Those of its matrix products."""
        return 0

    @property
    def reports_kept_memory(self) -> bool:
        return False

    def is_power_limited(self, device: torch.device) -> bool:
        return device.type == "cuda" and self.flops >= _POWER_LIMITED_FLOPS

    def input_sets(self, count: int) -> list[Inputs]:
        return [self.inputs() for _ in range(count)]

    def kernel(self) -> Function:
        function: Function = getattr(moesaic, self.op)
        return function

    def reference(self) -> Function:
        function: Function = getattr(reference, self.op)
        return function

    def pytorch(self) -> Function | None:
        """What a user would write without moesaic: the reference, unless that is needlessly slow."""
        return self.reference()

    def bind(self, function: Function, inputs: Inputs) -> Callable[[], object]:
        """The call to time."""
        return functools.partial(function, **inputs)

    def adapt(self, adapter: Adapter) -> Adapter:
        """Makes a peer's adapter take this workload's inputs, if they are not the operation's arguments."""
        return adapter

    def even_products(self, inputs: Inputs) -> timing.Call | None:
        """The matrix products alone, by cuBLAS and with equal loads on the experts, as a yardstick."""
        return None

    def time_us(self, calls: Sequence[timing.Call], device: torch.device) -> float:
        return timing.typical_us(calls, device)

    def moved_bytes(self, inputs: Inputs, outputs: Outputs) -> int:
        """The fewest bytes that any implementation moves."""
        return bytes_in(inputs, outputs)

    def comparable(self, inputs: Inputs, outputs: Outputs) -> Outputs:
        """The outputs without what another library may do differently."""
        return outputs

    def check(self, inputs: Inputs, outputs: Outputs) -> None:
        """Raises `Mismatch` unless the outputs are those of the reference in float64."""
        inputs, outputs = self._checked_part(inputs, outputs)
        expected = self.bind(self.reference(), in_float64(inputs))()
        require = require_close_rows if self.checks_whole_rows else require_close
        require(outputs, tensors_in(expected), self.tolerance)

    def _checked_part(self, inputs: Inputs, outputs: Outputs) -> tuple[Inputs, Outputs]:
        if self.checked_rows is None:
            return inputs, outputs
        tokens = len(outputs[0])
        rows = torch.linspace(0, tokens - 1, min(tokens, self.checked_rows)).round().long()
        per_token = {name: value for name, value in inputs.items() if name not in self.shared}
        per_token, outputs = map_tensors(lambda x: x.detach()[rows.to(x.device)], [per_token, outputs])
        return inputs | per_token, outputs


@dataclass(frozen=True)
class Backward(Workload):
    """The gradients of `forward`. Its forward pass is timed too only if `with_forward`."""

    forward: Workload
    with_forward: bool = False
    tolerance = 2.0**-5  # the kernels differentiate at rounded intermediates, the reference at exact ones

    def __post_init__(self) -> None:
        forward = self.forward
        object.__setattr__(self, "checked_rows", None if forward.shared else forward.checked_rows)
        object.__setattr__(self, "checks_whole_rows", forward.checks_whole_rows)
        object.__setattr__(self, "has_peers", forward.has_peers)

    @property
    def op(self) -> str:
        return self.forward.op

    @property
    def shape(self) -> str:
        return f"{self.forward.shape} {'fwd+bwd' if self.with_forward else 'bwd'}"

    @property
    def flops(self) -> float:
        return self.forward.flops * (2 + self.with_forward)

    @property
    def reports_kept_memory(self) -> bool:
        return self.with_forward

    def inputs(self) -> Inputs:
        arguments = self.forward.inputs()
        outputs = _floating(self.forward.bind(self.kernel(), arguments)())
        return {"arguments": arguments, "grad_outputs": [torch.randn_like(output) for output in outputs]}

    def pytorch(self) -> Function | None:
        return self.forward.pytorch()

    def bind(self, function: Function, inputs: Inputs) -> Callable[[], object]:
        chosen = {name: inputs["arguments"][name] for name in self.forward.differentiable}
        leaves = map_tensors(lambda x: x.detach().requires_grad_(), chosen)
        forward = self.forward.bind(function, inputs["arguments"] | leaves)

        def gradients(outputs: object) -> Sequence[Tensor]:
            return torch.autograd.grad(
                _floating(outputs), tensors_in(leaves), inputs["grad_outputs"], retain_graph=True
            )

        if self.with_forward:
            return lambda: gradients(forward())
        return functools.partial(gradients, forward())

    def moved_bytes(self, inputs: Inputs, outputs: Outputs) -> int:
        arguments, grad_outputs = bytes_in(inputs["arguments"]), bytes_in(inputs["grad_outputs"])
        backward = arguments * self.forward.backward_reads_inputs + grad_outputs + bytes_in(outputs)
        return backward + (arguments + grad_outputs) * self.with_forward


def _floating(outputs: object) -> list[Tensor]:
    return [output for output in tensors_in(outputs) if output.is_floating_point()]

"""Log-probabilities from hidden states and the weight of a language-model head."""

import itertools
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from moesaic._ops import checks as check
from moesaic._ops import head_passes, vocab
from moesaic._ops.autograd import Gradient
from moesaic._ops.gemm import FLOATS, autocast, linear_op
from moesaic._ops.op import python_op

_numbers = itertools.count()
_transforms: "weakref.WeakValueDictionary[str, _Transform]" = weakref.WeakValueDictionary()


class _Transform:
    """The caller's function, under the caller's autocast state. An op's arguments can only name it."""

    def __init__(self, function: Callable[[Tensor], Tensor], like: Tensor) -> None:
        if not callable(function):
            raise check.wrong_type("transform", "a function", function)
        device = "cuda" if like.is_cuda else "cpu"
        self.function, self.name = function, f"transform {next(_numbers)}"
        self.autocast = device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
        _transforms[self.name] = self
        self.probe = torch.linspace(-40, 60, 11, dtype=torch.float32, device=like.device)[None]
        self.expected = self(self.probe.clone())
        if self.expected.requires_grad:
            raise ValueError(
                "linear_log_probs: transform must use no tensor that requires grad, as it would get none"
            )

    def checked(self, grad: Tensor | None) -> Tensor | None:
        """Backward calls the function again, when a closure may see another value of a loop's variable.

        That raises on the CPU. CUDA cannot without a wait, and makes `grad` NaN.
        """
        if grad is None:
            return None
        unchanged = torch.isclose(self(self.probe.clone()), self.expected, 0, 0, equal_nan=True).all()
        if grad.is_cuda:
            return grad.where(unchanged, torch.nan)
        if not unchanged:
            raise RuntimeError(
                "moesaic.linear_log_probs: transform gives other results in backward than it did in forward; "
                "bind what it reads, as in lambda z, scale=scale: z / scale"
            )
        return grad

    def __call__(self, logits: Tensor) -> Tensor:
        with torch.autocast(*self.autocast):
            result = self.function(logits)
        if not isinstance(result, Tensor) or result.shape != logits.shape or result.dtype not in FLOATS:
            raise ValueError("linear_log_probs: transform must return a floating tensor of its input's shape")
        return result


def _transform_named(name: str | None) -> _Transform | None:
    if name is not None and name not in _transforms:
        raise RuntimeError("moesaic.linear_log_probs: a call with a transform cannot be traced and run later")
    return None if name is None else _transforms[name]


def _check_tensors(arguments: dict[str, Any]) -> None:
    """What `linear` and `log_probs` cannot check, because they see these tensors in parts."""
    for name, value in arguments.items():
        if isinstance(value, Tensor) and value.numel() > 0:
            shown = name.removesuffix("_tensor")
            if check.tensor(shown, value).untyped_storage().nbytes() == 0:
                raise ValueError(f"linear_log_probs: {shown} must have memory, but its storage was freed")
    hidden, weight, targets = arguments["hidden"], arguments["weight"], arguments["targets"]
    if hidden.dtype not in FLOATS:
        raise ValueError(f"linear_log_probs: hidden must be float32, float16 or bfloat16, got {hidden.dtype}")
    if weight.dim() != 2 or hidden.shape != (*targets.shape, weight.shape[1]):
        shapes = ", ".join(str(list(each.shape)) for each in (hidden, weight, targets))
        raise ValueError(
            f"linear_log_probs: hidden, weight and targets must be [..., H], [V, H] and [...], got {shapes}"
        )


def _forward(transform: str | None, **arguments: Any) -> tuple[Tensor | None, ...]:
    if any(isinstance(value, Tensor) and value.is_meta for value in arguments.values()):
        return tuple(_head.fake(_layouts, arguments | {"transform": transform}))
    _check_tensors(arguments)
    return head_passes.forward(arguments, _transform_named(transform))


def _backward(transform: str | None, **arguments: Any) -> tuple[Tensor | None, ...]:
    if arguments["hidden"].is_meta:
        return tuple(_head_backward.fake(_backward_layouts, arguments | {"transform": transform}))
    if (function := _transform_named(transform)) is not None:
        for name in ("grad_out_log_probs", "grad_out_entropy"):
            arguments[name] = function.checked(arguments[name])
    return head_passes.backward(arguments, function)


def _layouts(hidden: Tensor, targets: Tensor, **_: Any) -> dict[str, Tensor]:
    return vocab.result_layouts(hidden, targets)


def _backward_layouts(hidden: Tensor, weight: Tensor, **_: Any) -> dict[str, Tensor]:
    return {
        "grad_hidden": hidden.new_empty(hidden.shape, dtype=torch.float32),
        "grad_weight": weight.new_empty(weight.shape),
        "grad_bias": weight.new_empty(weight.shape[0], dtype=torch.float32),
    }


# Each pass is one op, so that a compiler sees one call whatever the number of chunks.
_ARGUMENTS = (
    "Tensor hidden, Tensor weight, Tensor? bias, int? out_dtype, str? transform, {options}, "
    "str? group, int rank, int ranks, int? vocab_start"
)
_head = python_op(
    "linear_log_probs",
    f"({_ARGUMENTS}) -> {{results}}",
    _forward,
    _layouts,
    vocab.log_probs_op,
    linear_op.choices,
)
_head_backward = python_op(
    "linear_log_probs_backward",
    f"(Tensor? grad_out_log_probs, Tensor? grad_out_entropy, {_ARGUMENTS}, Tensor out_saved, "
    "bool with_grad_hidden, bool with_grad_weight, bool with_grad_bias)"
    " -> (Tensor? grad_hidden, Tensor? grad_weight, Tensor? grad_bias)",
    _backward,
    _backward_layouts,
    vocab.log_probs_op,
)
Gradient(_head, _head_backward, refused=["temperature_tensor"])


def _call_with_transform(function: Callable[[Tensor], Tensor], **arguments: Any) -> Any:
    if torch.compiler.is_exporting():
        raise ValueError("linear_log_probs: a call with a transform cannot be exported")
    transform = _Transform(function, check.tensor("hidden", arguments["hidden"]))
    results = _head.call(transform=transform.name, **arguments)
    if results[0].grad_fn is not None:
        results[0].grad_fn.metadata["transform"] = transform  # It lives for as long as backward may run.
    return results


# Its first call imports Dynamo, which then holds on to the default process group past its destruction.
_call_outside_dynamo = torch._disable_dynamo(_call_with_transform)  # type: ignore[attr-defined]


@_head.serves(fixed=["rank", "ranks"])
def linear_log_probs(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    *,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    transform: Callable[[Tensor], Tensor] | None = None,
    entropy: str | None = None,
    top_k: int | Tensor | None = None,
    top_p: float | Tensor | None = 1.0,
    min_p: float | Tensor | None = 0.0,
    temperature: float | Tensor | None = 1.0,
    ties: str = "highest",
    order: str = "top_k_first",
    kept: Tensor | None = None,
    keep_target: bool = False,
    ignore_index: int = -100,
    vocab_size: int | None = None,
    group: dist.ProcessGroup | None = None,
    vocab_start: int | None = None,
) -> Any:
    """The bits of `log_probs(transform(linear(hidden, weight, bias)), targets)`, without holding the logits.

    `transform` is an element-wise function without parameters. With `entropy`, "filtered" or "full", the
    result is the pair that `log_probs_and_entropy` gives. With `group`, `weight` and `bias` are this rank's
    shard, and the gradient of `hidden` is the whole one.
    """
    arguments = {
        "hidden": autocast(hidden),
        "weight": autocast(weight),
        "bias": autocast(bias),
        "out_dtype": out_dtype,
        "targets": targets,
        "top_k": top_k,
        "top_p": top_p,
        "min_p": min_p,
        "temperature": temperature,
        "ties": ties,
        "order": order,
        "kept": kept,
        "keep_target": keep_target,
        "ignore_index": ignore_index,
        "vocab_size": vocab_size,
        "entropy": "filtered" if entropy is None else entropy,
        "with_out_entropy": entropy is not None,
        "with_out_saved": False,
        **vocab.shard_of(group, vocab_start),
    }
    if transform is None:
        results = _head.call(transform=None, **arguments)
    elif "torch._dynamo" in sys.modules:
        results = _call_outside_dynamo(transform, **arguments)
    else:
        results = _call_with_transform(transform, **arguments)
    return results[0] if entropy is None else results[:2]

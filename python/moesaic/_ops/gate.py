"""What `nn.Router` does around `route`: the gate's product in fp32, and counting the picks."""

from typing import Any

import torch
from torch import Tensor

from moesaic._ops.autograd import Gradient, InPlace
from moesaic._ops.gemm import PLAIN_WEIGHT, linear_op
from moesaic._ops.op import no_results, python_op


def _product(x: Tensor, weight: Tensor) -> Tensor:
    logits: Tensor = linear_op.call(x=x, weight=weight, bias=None, out_dtype=torch.float32, **PLAIN_WEIGHT)
    return logits


def _product_backward(
    grad_out_logits: Tensor, x: Tensor, weight: Tensor, with_grad_x: bool, with_grad_weight: bool
) -> tuple[Tensor | None, Tensor | None]:
    dtype = torch.promote_types(x.dtype, weight.dtype)
    grad = grad_out_logits.reshape(-1, weight.shape[0]).to(dtype)
    with torch.autocast("cuda", enabled=False):
        return (
            (grad @ weight.to(dtype)).to(x.dtype).view(x.shape) if with_grad_x else None,
            (grad.t() @ x.reshape(-1, x.shape[-1]).to(dtype)).to(weight.dtype) if with_grad_weight else None,
        )


def _product_layouts(x: Tensor, weight: Tensor) -> dict[str, Tensor]:
    return {"out_logits": x.new_empty((*x.shape[:-1], weight.shape[0]), dtype=torch.float32)}


# `linear`'s own backward would multiply the fp32 gradient of the logits in fp32. This one rounds it first, so
# that a 16-bit gate stays on the tensor cores.
_gate = python_op(
    "gate",
    "(Tensor x, Tensor weight) -> (Tensor out_logits)",
    lambda x, weight: _product(x.detach(), weight.detach()),
    _product_layouts,
)
Gradient(
    _gate,
    python_op(
        "gate_backward",
        "(Tensor grad_out_logits, Tensor x, Tensor weight, bool with_grad_x, bool with_grad_weight)"
        " -> (Tensor? grad_x, Tensor? grad_weight)",
        _product_backward,
        lambda x, weight, **_: {
            "grad_x": x.new_empty(x.shape),
            "grad_weight": weight.new_empty(weight.shape),
        },
    ),
    public_name="nn.Router",
)


def gate_logits(x: Tensor, weight: Tensor) -> Tensor:
    """`linear` with an fp32 result, also under autocast. Rounded to 16 bits, close logits would tie."""
    logits: Tensor = _gate.call(x=x, weight=weight) if x.is_cuda else _product(x, weight)
    return logits


def _count_once(counts: Tensor, ids: Tensor, **_: Any) -> None:
    # A forward pass that runs inside backward is a checkpoint's recomputation.
    if torch._C._current_graph_task_id() == -1:
        picks = ids.flatten().long()
        counts.scatter_add_(0, picks.clamp(min=0), (picks >= 0).long())


# As an op, it is asked on every run of a compiled graph, and not once while tracing.
count_picks = python_op("count_picks", "(Tensor(a!) counts, Tensor ids) -> ()", _count_once, no_results)
InPlace(count_picks, "nn.Router")

"""The expert layer from moesaic's other operations, around PyTorch's grouped matmul."""

from torch import Tensor
from torch.nn.functional import grouped_mm

import moesaic

from .peer import Peer, unquantized_experts


def _run_experts(x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    plan = moesaic.plan_dispatch(ids, len(down))
    ends = plan.offsets[1:]
    activation = moesaic.swiglu(grouped_mm(moesaic.dispatch(x, plan), gate_up.mT, offs=ends))
    return moesaic.combine(grouped_mm(activation, down.mT, offs=ends), weights, plan)


PEER = Peer("composed", "torch", (unquantized_experts(_run_experts),), {"experts": _run_experts})

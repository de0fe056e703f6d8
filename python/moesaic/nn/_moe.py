"""A whole mixture-of-experts layer."""

from typing import Any

import torch
from torch import Tensor, nn

from moesaic import _ops
from moesaic._ops import checks as check

from ._router import Router


class MoE(nn.Module):
    """A `Router`, whose options it takes, and its SwiGLU experts.

    With `shared_size`, every token also passes through one more expert of that width, with weight 1.
    `limit` is that of `swiglu`, and a call's `mask` and `ids` go to the router.

        y, logits = moe(x)
        loss = ... + 0.01 * moesaic.balance_loss(logits, moe.router.top_k)
    """

    shared_gate_up_proj: nn.Parameter | None
    shared_down_proj: nn.Parameter | None

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        num_experts: int,
        top_k: int,
        *,
        shared_size: int = 0,
        limit: float | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **router_options: Any,
    ) -> None:
        super().__init__()
        hidden = check.at_least("hidden_size", hidden_size)
        width = check.at_least("intermediate_size", intermediate_size)
        experts = check.at_least("num_experts", num_experts)
        shared = check.at_least("shared_size", shared_size, 0)
        # An empty batch is checked like any other, so a wrong limit raises here and not at the first call.
        _ops.swiglu(torch.empty(0, 2, dtype=torch.float32, device="cpu"), limit=limit)
        self.limit = limit
        self.router = Router(hidden, experts, top_k, device=device, dtype=dtype, **router_options)

        def weight(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape, device=device, dtype=dtype))

        self.gate_up_proj, self.down_proj = weight(experts, 2 * width, hidden), weight(experts, hidden, width)
        self.register_parameter("shared_gate_up_proj", weight(2 * shared, hidden) if shared else None)
        self.register_parameter("shared_down_proj", weight(hidden, shared) if shared else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """The experts' weights. As usual in PyTorch, the router resets its own."""
        for weight in self.parameters(recurse=False):
            nn.init.normal_(weight, std=weight.shape[-1] ** -0.5)

    def forward(
        self, x: Tensor, *, mask: Tensor | None = None, ids: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The output for x [..., hidden_size], and the logits that router losses take."""
        weights, ids, logits = self.router(x, mask=mask, ids=ids)
        y = _ops.experts(x, ids, weights, self.gate_up_proj, self.down_proj, limit=self.limit)
        if self.shared_gate_up_proj is not None and self.shared_down_proj is not None:
            activation = _ops.swiglu(_ops.linear(x, self.shared_gate_up_proj), limit=self.limit)
            y = y + _ops.linear(activation, self.shared_down_proj)
        return y, logits

    def extra_repr(self) -> str:
        shared = 0 if self.shared_down_proj is None else self.shared_down_proj.shape[1]
        return f"intermediate_size={self.down_proj.shape[2]}, shared_size={shared}, limit={self.limit}"

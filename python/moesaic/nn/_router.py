"""A gate with its balancing bias."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, distributed, nn

from moesaic import _ops


class Router(nn.Module):
    """A linear gate followed by `moesaic.route`, whose options it takes.

    With `bias`, the module keeps an fp32 selection bias that casts such as `.to(torch.bfloat16)` leave
    alone. In training mode each call adds its picks to `counts`, and `update_bias` spends them:

        weights, ids, logits = router(x)
        ...
        optimizer.step()
        router.update_bias(1e-3)

    Give `DistributedDataParallel` `broadcast_buffers=False`, or it overwrites `counts` with those of rank 0.
    """

    bias: Tensor | None
    counts: Tensor

    def __init__(
        self,
        hidden_size: int,
        num_experts: int,
        top_k: int,
        *,
        score: str = "softmax",
        bias: bool = False,
        renormalize: bool = True,
        scale: float = 1.0,
        num_groups: int = 1,
        top_groups: int | None = None,
        group_score: str = "top2",
        ties: str = "lowest",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.top_k = top_k
        self.options: dict[str, Any] = {
            "score": score,
            "renormalize": renormalize,
            "scale": scale,
            "num_groups": num_groups,
            "top_groups": top_groups,
            "group_score": group_score,
            "ties": ties,
        }
        # An empty batch is checked like any other, so a wrong option raises here and not at the first call.
        _ops.route(torch.empty(0, num_experts, dtype=torch.float32, device="cpu"), top_k, **self.options)
        self.weight = nn.Parameter(torch.empty(num_experts, hidden_size, device=device, dtype=dtype))
        selection_bias = torch.empty(num_experts, device=device, dtype=torch.float32) if bias else None
        self.register_buffer("bias", selection_bias)
        counts = torch.empty(num_experts, device=device, dtype=torch.int64)
        self.register_buffer("counts", counts, persistent=False)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=self.weight.shape[1] ** -0.5)
        self.counts.zero_()
        if self.bias is not None:
            self.bias.zero_()

    def forward(
        self, x: Tensor, *, mask: Tensor | None = None, ids: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Weights and ids [..., top_k] for x [..., hidden_size], and the logits that router losses take."""
        logits = nn.functional.linear(x, self.weight)
        weights, ids = _ops.route(logits, self.top_k, bias=self.bias, mask=mask, ids=ids, **self.options)
        if self.training:
            picks = ids.flatten().long()
            self.counts.scatter_add_(0, picks.clamp(min=0), (picks >= 0).long())
        return weights, ids, logits

    def update_bias(self, rate: float, *, group: distributed.ProcessGroup | None = None) -> None:
        """Moves the bias by `rate` towards an even load over the ranks of `group`, then clears `counts`."""
        if self.bias is None:
            raise ValueError("bias: update_bias needs a Router made with bias=True, got bias=False")
        _ops.update_bias(self.bias, self.counts, rate, group=group)
        self.counts.zero_()

    def extra_repr(self) -> str:
        experts, hidden = self.weight.shape
        options = ", ".join(f"{name}={value!r}" for name, value in self.options.items())
        return f"{hidden}, {experts}, {self.top_k}, bias={self.bias is not None}, {options}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Router":
        # Updates of 1e-3 would vanish in a 16-bit bias, so it follows moves but not casts.
        exact = self.bias
        super()._apply(fn, recurse)
        if exact is not None and self.bias is not None and self.bias.dtype != exact.dtype:
            self.bias = exact.to(self.bias.device)
        return self

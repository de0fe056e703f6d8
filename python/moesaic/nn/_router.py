"""A gate with its balancing bias."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, distributed, nn

from moesaic import _ops
from moesaic._ops.gate import count_picks, gate_logits


def _is_exporting() -> bool:
    """An exported program has no `update_bias` to spend counts, and may not change a plain attribute."""
    # Under torch.compile, some versions of PyTorch claim to be exporting.
    return torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling()


class Router(nn.Module):
    """A linear gate with fp32 logits, followed by `moesaic.route`, whose options it takes.

    With `bias`, the module keeps a selection bias, which stays fp32 through every cast. In training mode each
    call adds its picks to `counts`, and `update_bias` spends them:

        weights, ids, logits = router(x)
        ...
        optimizer.step()
        router.update_bias(1e-3)
    """

    bias: Tensor | None
    # Not a buffer, because DistributedDataParallel overwrites buffers with those of rank 0.
    counts: Tensor
    # Shares the bias's memory. FSDP casts a buffer by replacing its memory, which leaves this one exact.
    _exact_bias: Tensor | None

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
        self.register_buffer(
            "bias", torch.empty(num_experts, device=device, dtype=torch.float32) if bias else None
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws a new weight, and zeroes the bias and `counts`."""
        nn.init.normal_(self.weight, std=self.weight.shape[1] ** -0.5)
        if self.bias is not None:
            self.bias.zero_()
        self._exact_bias = None
        self._widen_bias()
        self.counts = torch.zeros(self.weight.shape[0], device=self.weight.device, dtype=torch.int64)

    def forward(
        self, x: Tensor, *, mask: Tensor | None = None, ids: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Weights and ids [..., top_k] for x [..., hidden_size], and the logits that router losses take.

        `mask` and `ids` are those of `route`.
        """
        if self.bias is not None and self.bias.dtype != torch.float32:
            self._widen_bias()
        logits = gate_logits(x, self.weight)
        weights, ids = _ops.route(logits, self.top_k, bias=self.bias, mask=mask, ids=ids, **self.options)
        if self.training and not _is_exporting():
            self._move_counts(ids.device)
            count_picks.call(counts=self.counts, ids=ids)
        return weights, ids, logits

    def update_bias(self, rate: float, *, group: distributed.ProcessGroup | None = None) -> None:
        """Moves the bias by `rate` towards an even load over the ranks of `group`, then clears `counts`.

        In a job of several ranks, `group` must be given: the ranks that hold replicas of this router.
        """
        if self.bias is None:
            raise ValueError("bias: update_bias needs a Router made with bias=True, got bias=False")
        if group is None and distributed.is_initialized() and distributed.get_world_size() > 1:
            raise ValueError(
                "group: update_bias needs the ranks that hold replicas of this router, or their biases drift "
                "apart. Pass torch.distributed.group.WORLD, or a group of one rank to keep the bias local"
            )
        self._widen_bias()
        self._move_counts(self.bias.device)
        _ops.update_bias(self.bias, self.counts, rate, group=group)
        self.counts.zero_()

    def extra_repr(self) -> str:
        experts, hidden = self.weight.shape
        options = ", ".join(f"{name}={value!r}" for name, value in self.options.items())
        return f"{hidden}, {experts}, {self.top_k}, bias={self.bias is not None}, {options}"

    def _move_counts(self, device: torch.device) -> None:
        """Wrappers such as FSDP move parameters and buffers one by one, and miss `counts`."""
        if self.counts.device != device:
            with torch.inference_mode(False):
                self.counts = (
                    torch.zeros_like(self.counts, device=device)
                    if self.counts.is_meta
                    else self.counts.to(device)
                )

    def _widen_bias(self) -> None:
        """Undoes a cast of the bias, in which updates of 1e-3 would vanish."""
        bias, exact = self.bias, self._exact_bias
        if bias is not None and bias.dtype != torch.float32:
            with torch.inference_mode(False):
                self.bias = bias.float()
                if exact is not None and not exact.is_meta:
                    exact = exact.to(bias.device)
                    self.bias = exact.where(exact.to(bias.dtype) == bias, self.bias)
        self._exact_bias = None if self.bias is None else self.bias.detach()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Router":
        self._widen_bias()
        super()._apply(fn, recurse)
        self._widen_bias()
        self._move_counts(self.weight.device)
        return self

    def _save_to_state_dict(self, *arguments: Any) -> None:
        self._widen_bias()
        super()._save_to_state_dict(*arguments)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any) -> None:
        self._widen_bias()
        super()._load_from_state_dict(state_dict, prefix, *arguments)
        self._exact_bias = None
        self._widen_bias()
        self._move_counts(self.weight.device)
        if f"{prefix}weight" in state_dict:  # the picks so far were made by other weights
            self.counts.zero_()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        # Format version 1 held the counts in a buffer.
        if "counts" in self._buffers:
            self._non_persistent_buffers_set.discard("counts")
            self.counts = self._buffers.pop("counts")  # type: ignore[assignment]
        self.__dict__.setdefault("_exact_bias", None)
        self._widen_bias()

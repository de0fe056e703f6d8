"""The parameters of manifold-constrained hyper-connections."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from moesaic import _ops
from moesaic._ops import checks as check

_MAX_STREAMS = 8
_INITIAL_SCALE = 0.01  # mixing starts almost static, yet uneven enough for equal streams to drift apart
_INITIAL_DIAGONAL = 4.0  # comb starts near the identity, with enough off the diagonal to have a gradient


class Streams(NamedTuple):
    """The residual streams while a sublayer runs: its input, and how its output will be mixed back."""

    residual: Tensor
    layer_input: Tensor
    post: Tensor
    comb: Tensor


class _Projection(nn.Module):
    """What both modules hold. The first `streams` mixes weigh the streams into one."""

    def __init__(
        self,
        hidden_size: int,
        streams: int,
        mixes: int,
        scales: int,
        norm: bool,
        device: torch.device | str | None,
    ) -> None:
        super().__init__()
        if not 1 <= check.integer("streams", streams) <= _MAX_STREAMS:
            raise ValueError(f"streams must be from 1 to {_MAX_STREAMS}, got {streams}")
        check.at_least("hidden_size", hidden_size)
        self.hidden_size, self.streams = hidden_size, streams
        self.fn = nn.Parameter(torch.empty(mixes, streams * hidden_size, device=device))
        self.scale = nn.Parameter(torch.empty(scales, device=device))
        self.base = nn.Parameter(torch.empty(mixes, device=device))
        self.norm_weight = nn.Parameter(torch.empty(hidden_size, device=device)) if norm else None
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        self.fn.normal_(std=self.fn.shape[1] ** -0.5)
        self.scale.fill_(_INITIAL_SCALE)
        self.base.zero_()
        self.base[: self.streams].fill_(1 / self.streams).logit_(eps=0.01)
        if self.norm_weight is not None:
            self.norm_weight.fill_(1)

    def _check_options(self, operation: Callable[..., object], **options: Any) -> None:
        """Runs an empty batch, so that a wrong option raises here and not at the first call."""
        shapes = ((0, self.streams, self.hidden_size), self.fn.shape, self.scale.shape, self.base.shape)
        operation(*(torch.empty(shape, dtype=torch.float32, device="cpu") for shape in shapes), **options)

    def extra_repr(self) -> str:
        return f"{self.hidden_size}, streams={self.streams}, norm={self.norm_weight is not None}"


class HyperConnection(_Projection):
    """Stands before a sublayer, in place of a residual connection and, with `norm`, its RMSNorm.

    Each one mixes the output of the sublayer before it into the streams and forms the next input, in one
    pass over memory:

        streams = first(embedding.unsqueeze(-2).expand(-1, -1, 4, -1))
        streams = second(streams, attention(streams.layer_input))
        hidden = head(streams, mlp(streams.layer_input))

    It starts out as a plain residual connection: the input is the streams' mean, the output is added to each.
    """

    def __init__(
        self,
        hidden_size: int,
        streams: int = 4,
        *,
        norm: bool = False,
        rms_eps: float = 1e-6,
        hc_eps: float = 1e-6,
        norm_eps: float = 1e-6,
        sinkhorn_iters: int = 20,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__(hidden_size, streams, streams * (streams + 2), 3, norm, device)
        self.rms_eps, self.hc_eps, self.norm_eps = rms_eps, hc_eps, norm_eps
        self.sinkhorn_iters = sinkhorn_iters
        self._check_options(
            _ops.mhc_pre, rms_eps=rms_eps, hc_eps=hc_eps, norm_eps=norm_eps, sinkhorn_iters=sinkhorn_iters
        )

    @torch.no_grad()
    def reset_parameters(self) -> None:
        super().reset_parameters()
        self.base[2 * self.streams :: self.streams + 1] = _INITIAL_DIAGONAL

    def forward(self, streams: Tensor | Streams, output: Tensor | None = None) -> Streams:
        """Takes a residual [..., n, H], or the last `Streams` with the `output` of its sublayer."""
        weights = (self.fn, self.scale, self.base, self.rms_eps, self.hc_eps, self.sinkhorn_iters)
        weight, eps = self.norm_weight, self.norm_eps
        if isinstance(streams, Tensor) and output is None:
            return Streams(streams, *_ops.mhc_pre(streams, *weights, norm_weight=weight, norm_eps=eps))
        arguments = (*_pending(streams, output), *weights)
        return Streams(*_ops.mhc_post_pre(*arguments, norm_weight=weight, norm_eps=eps))


class HyperHead(_Projection):
    """Collapses the streams after the last sublayer and, with `norm`, applies the final RMSNorm."""

    def __init__(
        self,
        hidden_size: int,
        streams: int = 4,
        *,
        norm: bool = False,
        rms_eps: float = 1e-6,
        hc_eps: float = 1e-6,
        norm_eps: float = 1e-6,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__(hidden_size, streams, streams, 1, norm, device)
        self.rms_eps, self.hc_eps, self.norm_eps = rms_eps, hc_eps, norm_eps
        self._check_options(_ops.mhc_head, rms_eps=rms_eps, hc_eps=hc_eps, norm_eps=norm_eps)

    def forward(self, streams: Tensor | Streams, output: Tensor | None = None) -> Tensor:
        """Takes what `HyperConnection` takes, and gives the hidden state [..., H]."""
        if not isinstance(streams, Tensor) or output is not None:
            streams = _ops.mhc_post(*_pending(streams, output))
        weights = (self.fn, self.scale, self.base, self.rms_eps, self.hc_eps)
        return _ops.mhc_head(streams, *weights, norm_weight=self.norm_weight, norm_eps=self.norm_eps)


def _pending(streams: Tensor | Streams, output: Tensor | None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The arguments of `mhc_post`. Under autocast a sublayer's output is narrower than the residual."""
    if isinstance(streams, Tensor):
        raise TypeError("streams: expected what a HyperConnection returned to go with output, got a tensor")
    if output is None:
        raise TypeError("output: expected the sublayer's result for streams.layer_input, got None")
    return output.to(streams.residual.dtype), streams.residual, streams.post, streams.comb

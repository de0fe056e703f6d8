"""Router losses over one layer or many."""

import math
import zlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from moesaic._ops import checks as check
from moesaic._ops import groups
from moesaic._ops.autograd import Gradient
from moesaic._ops.op import native_op, python_op

_Shape = tuple[int, int]


def _balance_shape(logits: list[Tensor], mask: Tensor | None, scope: int, **_: Any) -> _Shape:
    """The shape of the statistics: a row for each set of tokens that is balanced on its own."""
    scopes, first = _balance.alone.choices["scope"], logits[0]
    segments = 1 if scope == scopes["pooled"] else len(logits)
    if scope == scopes["sequence"]:
        by_mask = mask is not None and (mask.dim() >= 2 or first.dim() < 3)
        segments *= math.prod(mask.shape[:-1] if mask is not None and by_mask else first.shape[:-2])
    return segments, 2 * first.shape[-1] + 1


def _finish_layouts(like: Tensor, shape: Sequence[int]) -> dict[str, Tensor]:
    return {
        "out_loss": like.new_empty((), dtype=torch.float32),
        "out_saved": like.new_empty((shape[0], shape[1] // 2), dtype=torch.float32),
    }


def _backward_layouts(logits: list[Tensor], **_: Any) -> dict[str, Tensor]:
    rows = sum(math.prod(layer.shape[:-1]) for layer in logits)
    return {"grad_logits": logits[0].new_empty((rows, logits[0].shape[-1]))}


_finish_loss = native_op("finish_loss", lambda total, **_: _finish_layouts(total, total.shape))


class _Loss:
    """The ops of one loss: `alone` on one rank, and `grouped` with an all-reduce of its statistics."""

    def __init__(self, name: str, shape: Callable[..., _Shape], fixed: dict[str, Any]) -> None:
        self.name, self._shape = name, shape
        self.alone = native_op(name, self._layouts)
        self._statistics = native_op(f"{name}_statistics", self._statistics_layouts)
        self._backward = native_op(f"{name}_backward", _backward_layouts)
        signature = "({arguments}, str group, bool share) -> {results}"
        self.grouped = python_op(f"grouped_{name}", signature, self._over_ranks, self._layouts, self.alone)
        grouped_backward = python_op(
            f"grouped_{name}_backward",
            signature,
            self._backward_over_ranks,
            _backward_layouts,
            self._backward,
        )
        gradient = partial(Gradient, fixed=fixed, refused=["mask"], public_name=name)
        gradient(self.alone, self._backward)
        gradient(self.grouped, grouped_backward)

    def entry(self, logits: Any, group: Any, share: bool) -> Callable[..., tuple[Tensor, None]]:
        """The function to call, with the loss's own arguments."""
        if logits is None:
            raise check.wrong_type("logits", "a tensor or a sequence of them", logits)
        if isinstance(logits, (list, tuple)) and not logits:
            raise ValueError("logits must hold at least one layer, got none")
        if group is None:
            check.flag("share", share)
            return self.alone.call
        return partial(self.grouped.call, group=groups.name_of(group), share=share)

    def _layouts(self, **arguments: Any) -> dict[str, Tensor]:
        return _finish_layouts(arguments["logits"][0], self._shape(**arguments))

    def _statistics_layouts(self, **arguments: Any) -> dict[str, Tensor]:
        return {
            "out_statistics": arguments["logits"][0].new_empty(self._shape(**arguments), dtype=torch.float64)
        }

    def _over_ranks(self, group: str, share: bool, **arguments: Any) -> Any:
        settings = {name: value for name, value in arguments.items() if type(value) is int}
        settings |= {"share": share} | ({"ids": bool(arguments["ids"])} if "ids" in arguments else {})
        reduce = partial(
            groups.agreed_sum,
            fingerprint=arguments["logits"][0].new_full(
                (), zlib.crc32(repr(settings).encode()), dtype=torch.float64
            ),
            group=groups.resolve(group),
            complaint=f"{self.name}: all ranks of group must agree on {', '.join(settings)}",
            poison=math.nan,
        )
        try:
            own = self._statistics.run_with(arguments)
        except ValueError:
            # The other ranks may have seen nothing wrong, and are waiting.
            if arguments["logits"][0].dim() > 0:
                reduce(self._statistics_layouts(**arguments)["out_statistics"].fill_(math.nan))
            raise
        return _finish_loss.run_with(arguments | {"total": reduce(own), "own": own if share else None})

    def _backward_over_ranks(self, group: str, share: bool, grad_out_loss: Tensor, **arguments: Any) -> Any:
        # Every rank's copy of the whole loss depends on our logits, while only our own share does.
        if not share:
            grad_out_loss = grad_out_loss.clone()
            dist.all_reduce(grad_out_loss, group=groups.resolve(group))
        return self._backward.run_with(arguments | {"grad_out_loss": grad_out_loss})


_balance = _Loss("balance_loss", _balance_shape, fixed={"ids": []})
_z = _Loss("z_loss", lambda **_: (1, 2), fixed={})


@_balance.grouped.serves()
def balance_loss(
    logits: Tensor | Sequence[Tensor],
    top_k: int,
    *,
    mask: Tensor | None = None,
    score: str = "softmax",
    scope: str = "pooled",
    ids: Tensor | Sequence[Tensor] | None = None,
    group: dist.ProcessGroup | None = None,
    share: bool = False,
) -> Tensor:
    """The balance loss, an fp32 scalar: E * sum over experts of (share of picks) * (mean probability).

    `logits` is one tensor [..., E] or one per layer. Perfect balance gives `top_k`. The picks are the top-k
    logits, or `ids` [..., top_k], also one per layer, where a bias or groups chose others. `scope` says over
    which rows the shares are taken: all layers' ("pooled"), each "layer", or each "sequence" of each layer.
    `mask` weighs the tokens. The ranks of `group` hold different tokens; each gets the whole loss, or with
    `share` its part. Backward gives the gradient of the sum of the ranks' results.
    """
    if isinstance(ids, (list, tuple)) and not ids:
        raise ValueError("ids must hold a tensor for each layer, got none")
    call = _balance.entry(logits, group, share)
    return call(
        logits=logits, top_k=top_k, mask=mask, score=score, scope=scope, ids=ids, with_out_saved=False
    )[0]


@_z.grouped.serves()
def z_loss(
    logits: Tensor | Sequence[Tensor],
    *,
    mask: Tensor | None = None,
    group: dist.ProcessGroup | None = None,
    share: bool = False,
) -> Tensor:
    """The mean of logsumexp squared over all live rows. The arguments are those of `balance_loss`."""
    return _z.entry(logits, group, share)(logits=logits, mask=mask, with_out_saved=False)[0]

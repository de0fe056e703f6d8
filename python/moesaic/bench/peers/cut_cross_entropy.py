"""cut-cross-entropy: the head without its logits."""

from importlib import import_module

from torch import Tensor

from . import _head
from .peer import Peer


def _losses(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    """Below its public call, which waits for the device to find ignored targets.

    It is told to skip no small gradients, so that it computes what we do.
    """
    cce = import_module("cut_cross_entropy.cce")
    options = cce.CCEParams(targets, None, None, "none", None, False, targets.shape)
    losses: Tensor = cce.linear_cross_entropy_apply(hidden, weight, options)
    return losses


PEER = Peer(
    "cut-cross-entropy", "cut-cross-entropy", (_head.form(_losses),), {_head.OP: _head.as_log_probs(_losses)}
)

"""transformers: the balance loss."""

import functools
from importlib import import_module

import torch
from torch import Tensor

from ..timing import Call
from ..workload import Function
from .peer import Form, Peer


@functools.cache
def _loss(compiled: bool) -> Function:
    loss: Function = import_module("transformers.models.mixtral.modeling_mixtral").load_balancing_loss_func
    return torch.compile(loss, dynamic=False) if compiled else loss


def _balance_loss(compiled: bool, logits: list[Tensor], top_k: int, mask: Tensor) -> Call:
    return functools.partial(_loss(compiled), tuple(logits), logits[0].shape[-1], top_k, mask[None])


PEER = Peer(
    "transformers",
    "transformers",
    (
        Form("balance_loss", functools.partial(_balance_loss, False), "eager"),
        Form("balance_loss", functools.partial(_balance_loss, True), "compiled"),
    ),
)

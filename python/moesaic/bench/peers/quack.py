"""QuACK: its cross-entropy, as unfiltered log-probabilities."""

import functools
from importlib import import_module
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from ..timing import Call
from ..workload import Function
from .peer import Form, Peer

_IGNORE_INDEX = -100
_THREADS_PER_BLOCK = 256
_VECTOR_BYTES = 16


def _log_probs(logits: Tensor, targets: Tensor, top_k: int | None, top_p: float) -> Call | None:
    if top_k or top_p < 1:
        return None
    kernel = _compile(logits.dtype, logits.shape[-1])
    ignore_index = import_module("cutlass").Int32(_IGNORE_INDEX)

    def call() -> Tensor:
        losses = logits.new_empty(len(logits), dtype=torch.float32)
        kernel(logits, targets, None, losses, None, None, None, ignore_index)
        return losses

    return call


@functools.cache
def _compile(dtype: torch.dtype, vocabulary: int) -> Function:
    """A block without any of the row's logits makes the result NaN, so such a cluster is halved."""
    quack = import_module("quack.cross_entropy")
    choose_cluster = quack.CrossEntropy._set_cluster_n

    def choose_full_cluster(kernel: Any) -> None:
        choose_cluster(kernel)
        while _leaves_a_block_empty(vocabulary * dtype.itemsize, kernel.cluster_n):
            kernel.cluster_n //= 2

    compile_uncached = quack.CrossEntropy.compile.__wrapped__  # the cache's key does not hold the cluster
    types = quack.torch2cute_dtype_map
    with mock.patch.object(quack.CrossEntropy, "_set_cluster_n", choose_full_cluster):
        kernel: Function = compile_uncached(
            types[dtype], types[torch.int64], None, vocabulary, False, False, None, None
        )
    return kernel


def _leaves_a_block_empty(row_bytes: int, blocks: int) -> bool:
    step = _THREADS_PER_BLOCK * _VECTOR_BYTES
    share = -(-row_bytes // (blocks * step)) * step
    return share * (blocks - 1) >= row_bytes


PEER = Peer("QuACK", "quack-kernels", (Form("log_probs", _log_probs, negated=True),))

"""Other libraries' kernels, timed beside ours when they are installed."""

from . import (
    composed,
    cut_cross_entropy,
    deep_gemm,
    flashinfer,
    liger,
    quack,
    sglang,
    sonic_moe,
    tile_kernels,
    torch_topk,
    transformers,
    vllm,
)

PEERS = (
    composed.PEER,
    cut_cross_entropy.PEER,
    deep_gemm.PEER,
    flashinfer.PEER,
    liger.PEER,
    quack.PEER,
    sglang.PEER,
    sonic_moe.PEER,
    tile_kernels.PEER,
    torch_topk.PEER,
    transformers.PEER,
    transformers.CPU_PEER,
    vllm.PEER,
)

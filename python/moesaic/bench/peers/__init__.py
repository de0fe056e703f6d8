"""Other libraries' kernels, timed beside ours when they are installed."""

from . import flashinfer, liger, quack, sglang, tile_kernels, torch_topk, transformers, vllm

PEERS = (
    flashinfer.PEER,
    liger.PEER,
    quack.PEER,
    sglang.PEER,
    tile_kernels.PEER,
    torch_topk.PEER,
    transformers.PEER,
    transformers.CPU_PEER,
    vllm.PEER,
)

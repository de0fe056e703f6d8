"""Apart from holder.py, because only PyTorch's CUDA builds bring Triton."""

import triton
import triton.language as tl


@triton.jit
def hold(released: tl.tensor, started: tl.tensor, polls: tl.tensor, max_polls: tl.tensor) -> None:
    tl.atomic_add(started, 1)
    count = 0
    while (tl.load(released, volatile=True) == 0) & (count < max_polls):
        count += 1
    tl.store(polls + tl.program_id(0), count)

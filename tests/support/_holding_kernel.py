import triton
import triton.language as tl


@triton.jit
def hold(released, started, polls, most_polls):
    tl.atomic_add(started, 1)
    count = 0
    while (tl.load(released, volatile=True) == 0) & (count < most_polls):
        count += 1
    tl.store(polls + tl.program_id(0), count)

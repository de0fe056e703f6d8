// What keeps the single pass from hanging. The blocks of a split-K group wait for one another, so they may
// work together only once all are known to be running. Another kernel may hold the multiprocessors that the
// last of them need, perhaps until this one has ended. A cooperative launch would wait for ever then; this
// check gives up.
#pragma once

#include "cuda/ptx/memory.cuh"

namespace moesaic::gpu {

// One thread of each block calls it, once. `arrivals` is the group's counter, zero at first. All blocks get
// the same answer. If it is true, each sees what the others wrote before their last barrier.
__device__ __forceinline__ bool group_is_resident(uint32_t* arrivals, uint32_t blocks, int tiles) {
  constexpr uint32_t kGaveUp = 1U << 31;
  // 0.1 ms, and then about twice the time of the group's `tiles`. By then the other groups have ended, or a
  // call of this size on another stream has, and left room for the missing blocks. That beats the fallback.
  const int max_polls = 256 + 10 * min(tiles, 1024);
  __threadfence();
  atomicAdd(arrivals, 1U);
  for (int poll = 0;; ++poll) {
    const uint32_t seen = DeviceAtomic<uint32_t>(*arrivals).load(cuda::memory_order_acquire);
    if (seen >= blocks) return seen < kGaveUp;
    if (poll >= max_polls) atomicCAS(arrivals, seen, seen | kGaveUp);
  }
}

}  // namespace moesaic::gpu

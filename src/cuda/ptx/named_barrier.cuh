// Named barriers, for blocks whose warps have different roles. Barrier 0 is that of __syncthreads.
#pragma once

#include "core/portable.h"

namespace moesaic::gpu {

__device__ __forceinline__ void named_barrier_sync(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// Counts towards `threads` without waiting.
__device__ __forceinline__ void named_barrier_arrive(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

}  // namespace moesaic::gpu

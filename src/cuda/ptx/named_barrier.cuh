// Named barriers, for blocks whose warps have different roles. Barrier 0 is that of __syncthreads.
#pragma once

#include "core/portable.h"

namespace moesaic::gpu {

__device__ __forceinline__ void named_barrier_sync(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// Also returns whether any thread passed true.
__device__ __forceinline__ bool named_barrier_or(int barrier, int threads, bool value) {
  uint32_t any;
  __syncwarp();
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; bar.red.or.pred p, %1, %2, p; selp.u32 %0, 1, 0, p; }"
               : "=r"(any)
               : "r"(barrier), "r"(threads), "r"(uint32_t{value})
               : "memory");
  return __any_sync(~0U, any);  // the vote tells the compiler that a warp agrees on the result
}

}  // namespace moesaic::gpu

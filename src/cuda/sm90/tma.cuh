// Loads by the tensor memory accelerator (TMA). They do not queue in L1, where other loads would wait behind
// them.
#pragma once

#include "cuda/ptx/memory.cuh"
#include "cuda/sm90/mbarrier.cuh"

namespace moesaic::gpu {

// Copies a multiple of 16 bytes, which count towards `barrier`. cuda::ptx::cp_async_bulk takes no cache hint.
__device__ __forceinline__ void tma_load(void* shared, const void* global, int bytes, Mbarrier& barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, "
      "[%3], %4;" ::"r"(shared_address(shared)),
      "l"(global), "r"(bytes), "r"(shared_address(&barrier)), "l"(cache_policy<Eviction::First>())
      : "memory");
}

// Orders the accesses to shared memory that this thread made or synchronised with before its next TMA loads.
__device__ __forceinline__ void fence_proxy_async() { cuda::ptx::fence_proxy_async(cuda::ptx::space_shared); }

}  // namespace moesaic::gpu

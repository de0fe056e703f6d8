// Loads by the tensor memory accelerator (TMA). They do not queue in L1, where other loads would wait behind
// them.
#pragma once

#include <cuda.h>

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

// True in one lane of the warp, always the same. Unlike after a test of the lane's number, the compiler knows
// that only one issues what follows.
__device__ __forceinline__ bool elect_one() {
  uint32_t elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(elected));
  return elected != 0;
}

// Copies a box of a tensor map, which is a __grid_constant__ parameter, to an address in shared memory. A
// multicast goes to that address and that barrier in both blocks of a cluster of two.
template <bool kMulticast>
__device__ __forceinline__ void tma_load_box(uint32_t shared, const CUtensorMap& map, int4 box,
                                             Mbarrier& barrier, uint64_t policy) {
  if constexpr (kMulticast) {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::"
        "cache_hint [%0], [%1, {%2, %3, %4, %5}], [%6], %7, %8;" ::"r"(shared),
        "l"(&map), "r"(box.x), "r"(box.y), "r"(box.z), "r"(box.w), "r"(shared_address(&barrier)),
        "h"(uint16_t{0b11}), "l"(policy)
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], "
        "[%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(shared),
        "l"(&map), "r"(box.x), "r"(box.y), "r"(box.z), "r"(box.w), "r"(shared_address(&barrier)), "l"(policy)
        : "memory");
  }
}

__device__ __forceinline__ void prefetch_tensor_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

// Orders the accesses to shared memory that this thread made or synchronised with before its next TMA loads
// or wgmma.
__device__ __forceinline__ void fence_proxy_async() { cuda::ptx::fence_proxy_async(cuda::ptx::space_shared); }

}  // namespace moesaic::gpu

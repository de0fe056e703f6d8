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

// Copies a box of a tensor map, which is a __grid_constant__ parameter, to an address in shared memory.
__device__ __forceinline__ void tma_load_box(uint32_t shared, const CUtensorMap& map, int3 box,
                                             Mbarrier& barrier, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1, "
      "{%2, %3, %4}], [%5], %6;" ::"r"(shared),
      "l"(&map), "r"(box.x), "r"(box.y), "r"(box.z), "r"(shared_address(&barrier)), "l"(policy)
      : "memory");
}

// The same, to that address and that barrier in both blocks of a cluster of two.
__device__ __forceinline__ void tma_multicast_box(uint32_t shared, const CUtensorMap& map, int3 box,
                                                  Mbarrier& barrier, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::"
      "cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6, %7;" ::"r"(shared),
      "l"(&map), "r"(box.x), "r"(box.y), "r"(box.z), "r"(shared_address(&barrier)), "h"(uint16_t{0b11}),
      "l"(policy)
      : "memory");
}

__device__ __forceinline__ void tma_prefetch_box(const CUtensorMap& map, int3 box) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(&map), "r"(box.x),
               "r"(box.y), "r"(box.z));
}

__device__ __forceinline__ void prefetch_tensor_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

// Orders the accesses to shared memory that this thread made or synchronised with before its next TMA loads
// or wgmma.
__device__ __forceinline__ void fence_proxy_async() { cuda::ptx::fence_proxy_async(cuda::ptx::space_shared); }

}  // namespace moesaic::gpu

// cp.async: copies from global to shared memory that pass no register. NVIDIA's wrappers take no cache hint.
#pragma once

#include "cuda/ptx/memory.cuh"

namespace moesaic::gpu {

// Copies 16 bytes past L1, or writes 16 zeros if `present` is false. Not for a kernel launched in
// clusters, where the mask below would drop the rank that is part of an address.
template <Eviction kEviction = Eviction::First>
__device__ __forceinline__ void cp_async(void* shared, const void* global, bool present = true) {
  // The mask changes no address. It keeps ptxas 13.0 from moving a term of it to a uniform register, which
  // together with a cache hint it encodes wrongly (as desc[UR1], an odd register for a pair).
  const uint32_t address = shared_address(shared) & 0xfffff0U;
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(address), "l"(global),
               "r"(present ? 16 : 0), "l"(cache_policy<kEviction>())
               : "memory");
}

// The same without a hint, to an address in shared memory, for data that is read again.
__device__ __forceinline__ void cp_async_or_zero(uint32_t shared, const void* global, bool present) {
  asm volatile(
      "{ .reg .pred absent; setp.eq.u32 absent, %2, 0; cp.async.cg.shared.global.L2::128B [%0], [%1], 16, "
      "absent; }" ::"r"(shared),
      "l"(global), "r"(uint32_t{present})
      : "memory");
}

__device__ __forceinline__ void cp_async_word(uint32_t shared, const void* global) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared), "l"(global) : "memory");
}

__device__ __forceinline__ void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most kPending of this thread's committed groups are still under way.
template <int kPending>
__device__ __forceinline__ void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

}  // namespace moesaic::gpu

// Cache hints, predicated stores, and ordered accesses to global memory.
#pragma once

#include <cuda/atomic>

#include "core/portable.h"

namespace moesaic::gpu {

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// How soon L2 gives a line up.
enum class Eviction { Normal, First };

template <Eviction kEviction>
__device__ __forceinline__ uint64_t cache_policy() {
  uint64_t policy;
  if constexpr (kEviction == Eviction::First) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  } else {
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  }
  return policy;
}

// Safe before `pdl_wait`: L2 is where writes land, so it cannot hold a stale copy.
__device__ __forceinline__ void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Brings a sector into L1, which a prefetch does not. ptxas would drop a load whose value nothing uses, so a
// value that no index has is made to stall the thread for a moment.
__device__ __forceinline__ void load_and_discard(const int32_t* index) {
  if (*index == INT32_MIN) __nanosleep(0);
}

// These two are predicated, because a branch would keep the compiler from scheduling across the store.
__device__ __forceinline__ void store_if(bool wanted, void* global, const uint32_t (&words)[4]) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.global.v4.u32 [%1], {%2,%3,%4,%5}; }" ::"r"(
                   uint32_t{wanted}),
               "l"(global), "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]));
}
__device__ __forceinline__ void store_relaxed_if(bool wanted, uint64_t* to, uint64_t word) {
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p st.relaxed.gpu.global.u64 [%1], %2; }" ::"r"(
                   uint32_t{wanted}),
               "l"(to), "l"(word));
}

template <class T>
using DeviceAtomic = cuda::atomic_ref<T, cuda::thread_scope_device>;

// Not DeviceAtomic::load, whose memory clobber would pin the shared-memory accesses around a polling load.
__device__ __forceinline__ uint64_t load_relaxed(const uint64_t* from) {
  uint64_t word;
  asm volatile("ld.relaxed.gpu.global.u64 %0, [%1];" : "=l"(word) : "l"(from));
  return word;
}

}  // namespace moesaic::gpu

// Hopper's copy engine, and the barriers in shared memory that go with it. Its copies do not queue in L1,
// where other loads would wait behind them.
#pragma once

#include "cuda/async.cuh"

namespace moesaic::cuda {

// A phase ends when all its arrivals have come, and all the bytes that they announced.
struct PhaseBarrier {
  uint64_t state;

#if __CUDA_ARCH__ >= 900
  __device__ __forceinline__ void initialize(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals)
                 : "memory");
  }
  __device__ __forceinline__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }
  __device__ __forceinline__ void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
                 "r"(bytes)
                 : "memory");
  }
  // No more than one later phase may have begun.
  __device__ __forceinline__ void await(int phase) {
    asm volatile(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra "
        "again; }" ::"r"(shared_address(this)),
        "r"(phase & 1)
        : "memory");
  }
#endif
};

#if __CUDA_ARCH__ >= 900
// Multiples of 16 bytes, which count towards `barrier`.
__device__ __forceinline__ void copy_bulk(void* shared, const void* global, int bytes,
                                          PhaseBarrier& barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, "
      "[%3], %4;" ::"r"(shared_address(shared)),
      "l"(global), "r"(bytes), "r"(shared_address(&barrier)), "l"(cache_policy<Reuse::Never>())
      : "memory");
}

// Orders the writes to shared memory that this thread made or synchronised with before its next bulk copies.
__device__ __forceinline__ void fence_bulk_copies() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}
#endif

}  // namespace moesaic::cuda

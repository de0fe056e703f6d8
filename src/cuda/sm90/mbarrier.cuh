#pragma once

#include <cuda/ptx>

#include "cuda/ptx/memory.cuh"

namespace moesaic::gpu {

// A barrier in shared memory. A phase ends when all its arrivals have come, and all the bytes that they
// announced.
struct Mbarrier {
  uint64_t state;

  __device__ __forceinline__ void initialize(uint32_t arrivals) {
    cuda::ptx::mbarrier_init(&state, arrivals);
  }
  __device__ __forceinline__ void arrive() { cuda::ptx::mbarrier_arrive(&state); }
  __device__ __forceinline__ void arrive_expect_tx(uint32_t bytes) {
    cuda::ptx::mbarrier_arrive_expect_tx(cuda::ptx::sem_release, cuda::ptx::scope_cta,
                                         cuda::ptx::space_shared, &state, bytes);
  }
  // On the same barrier of a block of the cluster. It publishes no writes to that block, and so needs no
  // fence.
  __device__ __forceinline__ void arrive_in_block(int block) {
    asm volatile(
        "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1; mbarrier.arrive.shared::cluster.b64 _, "
        "[remote]; }" ::"r"(shared_address(this)),
        "r"(block)
        : "memory");
  }
  // Stores to the shared variable `word` of a block of the cluster, and counts its bytes on that block's
  // barrier.
  __device__ __forceinline__ void store_in_block(int block, uint32_t* word, uint32_t value) {
    asm volatile(
        "{ .reg .b32 word, barrier; mapa.shared::cluster.u32 word, %0, %2; mapa.shared::cluster.u32 barrier, "
        "%1, %2;"
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [word], %3, [barrier]; }" ::"r"(
            shared_address(word)),
        "r"(shared_address(this)), "r"(block), "r"(value)
        : "memory");
  }
  // Arrives once this thread's earlier cp.async copies have landed.
  __device__ __forceinline__ void arrive_after_cp_async() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(this))
                 : "memory");
  }
  // Only the phase's parity is compared, so no more than one later phase may have begun.
  __device__ __forceinline__ void wait(uint32_t phase) {
    // With the loop in C++, ptxas 13.0 puts the address in a uniform register, and racecheck misses the wait.
    asm volatile(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra "
        "again; }" ::"r"(shared_address(this)),
        "r"(phase & 1)
        : "memory");
  }
};

// Lets the cluster's barrier publish the mbarriers that this thread initialized.
__device__ __forceinline__ void fence_mbarrier_init() {
  cuda::ptx::fence_mbarrier_init(cuda::ptx::sem_release, cuda::ptx::scope_cluster);
}

}  // namespace moesaic::gpu

// Thread block clusters: their barrier, each other's shared memory, and stores that complete on an mbarrier.
// Plans choose no cluster for code before sm_90, where these do nothing.
#pragma once

#include "cuda/ptx/memory.cuh"

#if __CUDA_ARCH__ >= 900
#define MOESAIC_CLUSTER_ASM(...) asm volatile(__VA_ARGS__)
#else
#define MOESAIC_CLUSTER_ASM(...)
#endif

namespace moesaic::gpu {

// In a launch without clusters, each block is one. ptxas finds this by a float product, which is wrong for
// the blocks from 2^24 on.
__device__ __forceinline__ uint32_t cluster_index_in_small_grid() {
  uint32_t index = blockIdx.x;
  MOESAIC_CLUSTER_ASM("mov.u32 %0, %%clusterid.x;" : "=r"(index));
  return index;
}
__device__ __forceinline__ int block_in_cluster() {
  int block = 0;
  MOESAIC_CLUSTER_ASM("mov.u32 %0, %%cluster_ctarank;" : "=r"(block));
  return block;
}
__device__ __forceinline__ int blocks_in_cluster() {
  int blocks = 1;
  MOESAIC_CLUSTER_ASM("mov.u32 %0, %%cluster_nctarank;" : "=r"(blocks));
  return blocks;
}
__device__ __forceinline__ uint32_t cluster_index() {
  return blockIdx.x < 1U << 20 ? cluster_index_in_small_grid() : blockIdx.x / blocks_in_cluster();
}

// All threads of the cluster call both, in turn. Writes before the first are visible after the second.
__device__ __forceinline__ void cluster_arrive() {
  MOESAIC_CLUSTER_ASM("barrier.cluster.arrive;" ::: "memory");
}
__device__ __forceinline__ void cluster_wait() { MOESAIC_CLUSTER_ASM("barrier.cluster.wait;" ::: "memory"); }
__device__ __forceinline__ void cluster_sync() {
  cluster_arrive();
  cluster_wait();
}

// A cheaper arrival, which publishes only the mbarriers that were initialized before a fence.
__device__ __forceinline__ void cluster_arrive_relaxed() {
  MOESAIC_CLUSTER_ASM("barrier.cluster.arrive.relaxed;" ::: "memory");
}

// The same shared variable in another block of the cluster.
template <class T>
__device__ __forceinline__ T* in_cluster_block(T* own, int block) {
  MOESAIC_CLUSTER_ASM("mapa.u64 %0, %0, %1;" : "+l"(own) : "r"(block));
  return own;
}

// An mbarrier for one use, in shared memory. It opens when the words that the block expects have arrived.
class ClusterMbarrier {
 public:
  // One thread calls it, and the cluster's barrier comes between it and any `store`.
  __device__ __forceinline__ void expect(int words) {
    MOESAIC_CLUSTER_ASM(
        "mbarrier.init.shared::cta.b64 [%0], 1;"
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
        "fence.mbarrier_init.release.cluster;" ::"r"(shared_address(this)),
        "r"(8 * words)
        : "memory");
  }

  // Stores to the shared variable `slot` of `block`, and counts the word on that block's barrier.
  __device__ __forceinline__ void store(int block, uint64_t* slot, uint64_t word) {
    MOESAIC_CLUSTER_ASM(
        "{ .reg .b32 slot, barrier;"
        "mapa.shared::cluster.u32 slot, %0, %2;"
        "mapa.shared::cluster.u32 barrier, %1, %2;"
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b64 [slot], %3, [barrier]; }" ::"r"(
            shared_address(slot)),
        "r"(shared_address(this)), "r"(block), "l"(word)
        : "memory");
  }

  __device__ __forceinline__ void wait() {
    MOESAIC_CLUSTER_ASM(
        "{ .reg .pred open; AGAIN:"
        "mbarrier.try_wait.parity.shared::cta.b64 open, [%0], 0;"
        "@!open bra AGAIN; }" ::"r"(shared_address(this))
        : "memory");
  }

 private:
  uint64_t state_;
};

}  // namespace moesaic::gpu

#undef MOESAIC_CLUSTER_ASM

// Thread block clusters: their barrier, and each other's shared memory.
// Plans choose no cluster for code before sm_90, where these do nothing.
#pragma once

#include "core/portable.h"

#if __CUDA_ARCH__ >= 900
#define MOESAIC_CLUSTER_ASM(...) asm volatile(__VA_ARGS__)
#else
#define MOESAIC_CLUSTER_ASM(...)
#endif

namespace moesaic::gpu {

// All threads of the cluster call both, in turn. Writes before the first are visible after the second.
__device__ __forceinline__ void cluster_arrive() {
  MOESAIC_CLUSTER_ASM("barrier.cluster.arrive;" ::: "memory");
}
__device__ __forceinline__ void cluster_wait() { MOESAIC_CLUSTER_ASM("barrier.cluster.wait;" ::: "memory"); }

// The same shared variable in another block of the cluster.
template <class T>
__device__ __forceinline__ T* in_cluster_block(T* own, int block) {
  MOESAIC_CLUSTER_ASM("mapa.u64 %0, %0, %1;" : "+l"(own) : "r"(block));
  return own;
}

}  // namespace moesaic::gpu

#undef MOESAIC_CLUSTER_ASM

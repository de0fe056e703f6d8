// Programmatic dependent launch (PDL): a kernel starts while the one before it in the stream still runs, and
// waits for that one only when it needs its results. Before sm_90 these do nothing.
#pragma once

namespace moesaic::gpu {

// Lets the next kernel in the stream start, once every block of this one has called it or ended.
__device__ __forceinline__ void pdl_trigger() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Waits until the kernel before has ended and its writes are visible.
__device__ __forceinline__ void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ __forceinline__ void pdl_trigger_and_wait() {
  pdl_trigger();
  pdl_wait();
}

}  // namespace moesaic::gpu

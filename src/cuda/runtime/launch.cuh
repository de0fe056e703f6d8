// Launching kernels: the caller's device and stream, dependent launch, clusters and large shared memory.
#pragma once

#include <cuda_runtime.h>

#include "core/backend.h"
#include "cuda/ptx/pdl.cuh"
#include "cuda/runtime/device.h"

namespace moesaic::gpu {

inline constexpr int kMaxThreads = 1024;

// A thread per item, in whole warps, as far as one block goes.
inline int threads_for(int64_t items) {
  return static_cast<int>(clamped<int64_t>(round_up(items, 32), 32, kMaxThreads));
}

struct Launch {
  int64_t blocks;
  int threads;
  size_t shared_bytes = 0;
  int cluster = 1;
  // Turn it off for a small grid whose blocks should spread out: started early, they would crowd onto the
  // multiprocessors that the kernel before frees first.
  bool dependent = true;
};

void launch_erased(const Context& context, const void* kernel, const Launch& shape, void** arguments);

// Does nothing for an empty grid. The kernel may start before the one ahead of it in the stream has ended, so
// it must call `pdl_wait`, or `pdl_trigger_and_wait`, before it touches global memory.
template <class... Parameters>
void launch(const Context& context, void (*kernel)(Parameters...), const Launch& shape,
            const std::type_identity_t<Parameters>&... arguments) {
  void* pointers[] = {const_cast<void*>(static_cast<const void*>(&arguments))...};
  launch_erased(context, reinterpret_cast<const void*>(kernel), shape, pointers);
}

__device__ __forceinline__ int64_t global_thread() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }

}  // namespace moesaic::gpu

// Launching kernels: the caller's device and stream, dependent launch, clusters and large shared memory.
#pragma once

#include <cuda_runtime.h>

#include "core/backend.h"
#include "cuda/device.h"

namespace moesaic::cuda {

inline constexpr int kMostThreads = 1024;

// A thread per item, in whole warps, as far as one block goes.
inline int threads_for(int64_t items) {
  return static_cast<int>(clamped<int64_t>(round_up(items, 32), 32, kMostThreads));
}

struct Launch {
  int64_t blocks;
  int threads;
  size_t shared_bytes = 0;
  int cluster = 1;
  // A few blocks that start early crowd onto whichever multiprocessors the kernel before frees first.
  bool starts_early = true;
};

void launch_erased(const Context& context, const void* kernel, const Launch& shape, void** arguments);

// Does nothing for an empty grid. The kernel may start before the one ahead of it in the stream has ended, so
// it must call `await_previous_kernel`, or `await_inputs`, before it touches global memory.
template <class... Parameters>
void launch(const Context& context, void (*kernel)(Parameters...), const Launch& shape,
            const std::type_identity_t<Parameters>&... arguments) {
  void* pointers[] = {const_cast<void*>(static_cast<const void*>(&arguments))...};
  launch_erased(context, reinterpret_cast<const void*>(kernel), shape, pointers);
}

// Lets the next kernel in the stream start, once every block of this one has called it or ended.
__device__ __forceinline__ void release_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

__device__ __forceinline__ void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ __forceinline__ void await_inputs() {
  release_next_kernel();
  await_previous_kernel();
}

// Safe before `await_inputs`: L2 is where writes land, so it cannot hold a stale copy.
__device__ __forceinline__ void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

__device__ __forceinline__ int64_t global_thread() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }

// Division by a number fixed at launch, as a multiplication while the dividend is below 2^31.
struct Divisor {
  int64_t value;
  uint32_t multiplier = 0;
  int shift = 0;

  explicit Divisor(int64_t divisor) : value(larger<int64_t>(divisor, 1)) {
    while (shift < 31 && (int64_t{1} << shift) < value) ++shift;
    multiplier = static_cast<uint32_t>(ceil_div(int64_t{1} << (31 + shift), value));
    if (value >> 31 != 0) multiplier = 0;
  }
  __device__ int64_t quotient(int64_t dividend) const {
    if (dividend >> 31 != 0) return dividend / value;
    return __umulhi(static_cast<uint32_t>(dividend) << 1, multiplier) >> shift;
  }
};

}  // namespace moesaic::cuda

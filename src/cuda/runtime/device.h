// What a GPU can do. Plans read it, so it needs no nvcc.
#pragma once

#include "moesaic/core.h"

namespace moesaic::gpu {

// A capability is that of the code that runs, not of the card: sm_80 code on an H100 has none of them.
// MOESAIC_CUDA_KERNELS=portable turns all three off, and leaves the shared memory of the smallest supported
// card.
struct DeviceInfo {
  int multiprocessors;
  int shared_bytes;  // the most that one block may have
  bool dependent_launch;
  bool clusters;
  bool wgmma;  // and the rest of sm_90a, which later cards lack. Only then may a *_sm90.cu kernel be launched
};

#ifdef MOESAIC_WITH_CUDA
const DeviceInfo& device_info(const Context& context);
#else
inline DeviceInfo device_info(const Context& /*context*/) { return {}; }  // `Call` has refused such a context
#endif

// A memset in the context's stream.
void fill_bytes(const Context& context, void* data, std::size_t bytes, int value);

}  // namespace moesaic::gpu

// What code compiled without nvcc may ask of a GPU.
#pragma once

#include "moesaic/core.h"

namespace moesaic::cuda {

struct DeviceInfo {
  int multiprocessors;
  int shared_bytes;  // the most that one block may have
  bool hopper_code;  // whether the code that runs has dependent launch and clusters
};

#ifdef MOESAIC_WITH_CUDA
const DeviceInfo& device_info(const Context& context);
#else
inline DeviceInfo device_info(const Context& /*context*/) { return {}; }  // `Call` has refused such a context
#endif

// A memset in the context's stream.
void fill_bytes(const Context& context, void* data, std::size_t bytes, int value);

}  // namespace moesaic::cuda

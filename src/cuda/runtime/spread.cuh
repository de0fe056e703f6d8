// Keeps the blocks of a small grid on separate multiprocessors.
#pragma once

#include "cuda/runtime/device.h"

namespace moesaic::gpu {

// Started early by dependent launch, blocks would double up on the multiprocessors that come free first. With
// this much shared memory, over half of it, they cannot.
inline size_t shared_bytes_to_run_alone(const Context& context) {
  return device_info(context).shared_bytes / 2 + 1024;
}

}  // namespace moesaic::gpu

#pragma once

#include "moesaic/core.h"

namespace moesaic::cuda {

// A memset in the context's stream.
void fill_bytes(const Context& context, void* data, std::size_t bytes, int value);

}  // namespace moesaic::cuda

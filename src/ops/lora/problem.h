// The arguments of the low-rank update.
#pragma once

#include "core/backend.h"
#include "core/formats.h"

namespace moesaic {

// All tensors are dense.
struct LowRankProblem {
  const void* base;
  const void* thin;
  const void* factor;
  const int32_t* offsets;  // or null
  DType dtype;
  int64_t rows;
  int64_t width;
  int64_t rank;
  int64_t experts;
  float scale;
  void* y;

  template <Backend>
  void run(const Context& context) const;
};

}  // namespace moesaic

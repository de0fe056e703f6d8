// The arguments of the kernel that quantizes weights in square blocks.
#pragma once

#include "core/backend.h"
#include "core/rows.h"
#include "shared/group_scale.h"

namespace moesaic {

// `matrices` of [n, k], one after another. The codes and the scales are row-major.
struct QuantizeWeightProblem {
  Rows weight;
  DType dtype;
  int64_t matrices;
  int64_t n;
  int64_t k;
  Encoding encoding;
  uint8_t* codes;
  float* scales;

  template <Backend>
  void run(const Context& context) const;
};

}  // namespace moesaic

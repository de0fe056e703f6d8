// The arguments of the RMSNorm kernels.
#pragma once

#include "core/backend.h"
#include "core/rows.h"

namespace moesaic {

struct NormProblem {
  Rows x;
  DType dtype;
  int64_t tokens;
  int64_t width;
  const void* weight;
  DType weight_dtype;
  float eps;
  float weight_offset;
  bool rounds_first;
  DType y_dtype;  // x's, or float32
  void* y;

  template <Backend>
  void run(const Context& context) const;
};

struct NormBackwardProblem {
  NormProblem forward;
  Rows grad_y;
  void* grad_x;
  // The weight's gradient is summed in chunks of tokens, whose number depends only on the shape and the card.
  int64_t chunks;
  float* chunk_sums;  // [chunks, width], or null

  template <Backend>
  void run(const Context& context) const;
};

}  // namespace moesaic

// The last step of every sum over tokens: adding rows of partial sums in an order fixed by their shape.
#pragma once

#include "core/backend.h"
#include "core/rows.h"

namespace moesaic {

struct ColumnSumProblem {
  const float* terms;  // [segments, rows, stride]
  int64_t segments;
  int64_t rows;
  int64_t stride;
  int64_t width;
  void* sums;   // [segments, width]
  DType dtype;  // float32 or float64
  // Each segment's rows, if their number varies. `rows` is then the largest number.
  const RowRange* ranges;

  MOESAIC_HOST_DEVICE RowRange rows_in(int64_t segment) const {
    return ranges != nullptr ? ranges[segment] : RowRange{segment * rows, rows};
  }

  MOESAIC_HOST_DEVICE void store(int64_t index, double sum) const {
    if (dtype == DType::Float64) {
      static_cast<double*>(sums)[index] = sum;
    } else {
      static_cast<float*>(sums)[index] = static_cast<float>(sum);
    }
  }

  template <Backend>
  void run(const Context& context) const;
};

}  // namespace moesaic

// The arguments of the kernels that sort picks by expert and move rows.
#pragma once

#include "core/backend.h"
#include "core/rows.h"

namespace moesaic {

struct PlanTask {
  const void* ids;
  DType dtype;
  int64_t pick_count;
  int experts;
  int64_t align;
  int64_t rows;
  int64_t chunks;  // runs of picks that are counted side by side
  int64_t chunk_size;
  int32_t* chunk_counts;  // [chunks, experts]
  int32_t* counts;
  int32_t* offsets;
  int32_t* slots;
  int32_t* picks;

  MOESAIC_SHARED int expert_of(int64_t pick) const {
    const int64_t id = load_index(ids, dtype, pick);
    return id >= 0 && id < experts ? static_cast<int>(id) : -1;
  }

  template <Backend>
  void run(const Context& context) const;
};

struct Placement {
  const int32_t* slots;
  const int32_t* picks;
  int64_t tokens;
  int top_k;
  int64_t rows;

  MOESAIC_SHARED int32_t slot(int64_t token, int pick) const {
    const int32_t row = slots[token * top_k + pick];
    return row >= 0 && row < rows ? row : -1;
  }
  // Asks the slots too, so that a damaged plan leaves no row unwritten.
  MOESAIC_SHARED bool is_used(int64_t row) const {
    return picks[row] >= 0 && picks[row] < tokens * top_k && slots[picks[row]] == row;
  }
};

struct DispatchTask {
  Placement placement;
  Rows x;
  int64_t row_bytes;
  char* rows;

  template <Backend>
  void run(const Context& context) const;
};

struct CombineTask {
  Placement placement;
  Rows rows;
  DType dtype;
  int64_t width;
  Values weights;  // a row of top_k per token
  void* y;

  MOESAIC_SHARED float weight(int64_t token, int pick) const {
    return weights ? load_float(weights.rows.at(token), weights.dtype, pick) : 1.F;
  }

  template <Backend>
  void run(const Context& context) const;
};

struct CombineBackwardTask {
  CombineTask forward;
  Rows grad_y;
  void* grad_rows;
  float* grad_weights;

  template <Backend>
  void run(const Context& context) const;
};

}  // namespace moesaic

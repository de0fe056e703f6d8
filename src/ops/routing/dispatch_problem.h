// The arguments of the kernels that sort picks by expert and move rows.
#pragma once

#include "core/backend.h"
#include "core/rows.h"
#include "ops/routing/plan.h"
#include "ops/routing/route_problem.h"

namespace moesaic {

struct SortProblem {
  const void* ids;
  DType dtype;
  int64_t pick_count;
  int experts;
  int64_t align;
  int64_t rows;
  SortPlan plan;          // CUDA only, like the next
  int32_t* chunk_counts;  // [chunks, experts]
  int32_t* counts;
  int32_t* offsets;
  int32_t* slots;
  int32_t* picks;

  // A negative result is also the pick's slot.
  MOESAIC_HOST_DEVICE int expert_of(int64_t pick) const {
    return checked_id(load_index(ids, dtype, pick), experts);
  }

  template <Backend>
  void run(const Context& context) const;
};

// A plan's two maps, from picks to rows and back. A link counts only if both maps have it. The CPU refuses a
// plan with any other; CUDA turns what it touches into NaN.
struct Placement {
  const int32_t* slots;
  const int32_t* picks;
  int64_t tokens;
  int top_k;
  int64_t rows;

  MOESAIC_HOST_DEVICE int64_t pick_count() const { return tokens * top_k; }
  // The pick's row, -1 or kBadIndex, by `slots` alone. It is safe to read, but only `confirms` makes it
  // right.
  MOESAIC_HOST_DEVICE int32_t claimed_row(int64_t pick) const { return checked_id(slots[pick], rows); }
  MOESAIC_HOST_DEVICE bool confirms(int64_t pick, int32_t row) const {
    return row == -1 || (row >= 0 && picks[row] == pick);
  }
  MOESAIC_HOST_DEVICE int32_t row_of(int64_t pick) const {
    const int32_t row = claimed_row(pick);
    return confirms(pick, row) ? row : kBadIndex;
  }
  MOESAIC_HOST_DEVICE int32_t pick_of(int64_t row) const {
    const int32_t pick = checked_id(picks[row], pick_count());
    return pick < 0 || slots[pick] == row ? pick : kBadIndex;
  }
};

// Moves one weight for each pick to its row or, in the backward pass, from it.
struct DispatchWeightsProblem {
  Placement placement;
  bool to_rows;
  DType dtype;
  const void* from;
  void* to;

  MOESAIC_HOST_DEVICE int64_t count() const { return to_rows ? placement.rows : placement.pick_count(); }
  MOESAIC_HOST_DEVICE void write(int64_t index) const {
    const int32_t source = to_rows ? placement.pick_of(index) : placement.row_of(index);
    store_float(to, dtype, index, source >= 0 ? load_float(from, dtype, source) : source == -1 ? 0 : kNaN);
  }

  template <Backend>
  void run(const Context& context) const;
};

struct DispatchProblem {
  Placement placement;
  Rows x;
  int64_t row_bytes;
  char* rows;

  template <Backend>
  void run(const Context& context) const;
};

struct CombineProblem {
  Placement placement;
  Rows rows;
  DType dtype;
  int64_t width;
  Values weights;  // a row of top_k per token
  void* y;

  MOESAIC_HOST_DEVICE float weight(int64_t token, int pick) const {
    return weights ? load_float(weights.rows.at(token), weights.dtype, pick) : 1.F;
  }

  template <Backend>
  void run(const Context& context) const;
};

struct CombineBackwardProblem {
  CombineProblem forward;
  Rows grad_y;
  void* grad_rows;
  float* grad_weights;

  template <Backend>
  void run(const Context& context) const;
};

}  // namespace moesaic

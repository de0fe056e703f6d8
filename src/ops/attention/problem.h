// The arguments of the attention kernel.
#pragma once

#include "core/backend.h"
#include "core/rows.h"
#include "shared/gemm_tile.h"

namespace moesaic {

// How many rows, each one head of one query, share a tile of keys once it has been widened.
inline constexpr int kAttentionRows = 192;

struct AttentionProblem {
  Rows q;
  Rows k;
  Rows v;
  DType dtype;
  int64_t batch;
  int64_t heads;
  int64_t key_heads;
  int64_t queries;
  int64_t keys;
  int64_t width;
  int64_t value_width;
  const int64_t* spans;
  float scale;
  void* y;
  float* log_sums;  // or null
  float* scratch;

  // In floats: a tile of keys and one of values, and each row's query and sums.
  int64_t scratch_per_thread() const {
    return (ceil_div(width, kGemmTile) + ceil_div(value_width, kGemmTile)) * kGemmTile *
           (kGemmTile + kAttentionRows);
  }

  template <Backend>
  void run(const Context& context) const;
};

}  // namespace moesaic

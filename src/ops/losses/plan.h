// How the rows of a loss are cut into chunks. Each chunk gives one row of partial sums, and those are added
// in a fixed order. The cut depends on shapes alone, on either back end, so results repeat.
#pragma once

#include "core/portable.h"

namespace moesaic {

struct LossPlan {
  static constexpr int kMaxThreads = 256;

  int64_t chunk_rows;
  int threads;  // of a block of the CUDA forward pass, unless one row needs a whole block

  // An empty sequence has a chunk too, so that every sum has a term.
  MOESAIC_HOST_DEVICE int64_t chunks_in(int64_t length) const {
    return larger<int64_t>(ceil_div(length, chunk_rows), 1);
  }
};

// For `rows` in all layers together.
LossPlan plan_loss(int64_t rows, int64_t longest_sequence, int experts, int sums_width);

// How a GPU adds up the terms of the loss.
struct FinishPlan {
  static constexpr int kThreads = 256;
  static constexpr int kMaxBlocks = 1024;

  int blocks;  // 0 if one kernel does it all

  // Each block's sum, and then the number of live segments.
  int64_t scratch_words() const { return blocks > 0 ? blocks + 1 : 0; }
};

FinishPlan plan_finish(int64_t segments, int64_t columns);

}  // namespace moesaic

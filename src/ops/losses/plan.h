// How the rows of a loss are cut into chunks. Each chunk gives one row of partial sums, and those are added
// in a fixed order. The cut depends on shapes alone, on either back end, so results repeat.
#pragma once

#include "core/portable.h"

namespace moesaic {

struct LossPlan {
  int64_t chunk_rows;

  // An empty sequence has a chunk too, so that every sum has a term.
  MOESAIC_HOST_DEVICE int64_t chunks_in(int64_t length) const {
    return larger<int64_t>(ceil_div(length, chunk_rows), 1);
  }
};

// For `rows` in all layers together.
LossPlan plan_loss(int64_t rows, int sums_width);

}  // namespace moesaic

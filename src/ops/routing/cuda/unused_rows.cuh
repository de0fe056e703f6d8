// The rows that no token writes, in `dispatch` and in the gradient of `combine`.
#pragma once

#include "ops/routing/dispatch_problem.h"
#include "shared/cuda/fill_rows.cuh"

namespace moesaic::gpu {

// Zeroes the unused rows, and makes NaN of those that a damaged plan leaves in doubt.
template <class Word>
__device__ __forceinline__ void fill_unused_rows(const Placement& placement, Word* rows, int64_t words,
                                                 int64_t warp, int64_t warps) {
  fill_rows(rows, placement.rows, words, warp, warps, [&](int64_t row) {
    const int32_t pick = placement.pick_of(row);
    return pick >= 0 ? kNoFiller : pick == -1 ? 0 : kNaNByte;
  });
}

}  // namespace moesaic::gpu

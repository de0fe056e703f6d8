// The rows that no token writes, in `dispatch` and in the gradient of `combine`.
#pragma once

#include "cuda/reduce.cuh"
#include "ops/routing/dispatch_problem.h"

namespace moesaic::gpu {

// Zeroes the unused rows, and sets every bit of those that a damaged plan leaves in doubt, which is NaN in
// any floating type. This is warp `warp` of `warps`. Each lane looks up one row, and the whole warp fills it.
template <class Word>
__device__ __forceinline__ void fill_unused_rows(const Placement& placement, Word* rows, int64_t words,
                                                 int64_t warp, int64_t warps) {
  for (int64_t first = warp; first < placement.rows; first += warps * kWarp) {
    const int64_t own_row = first + lane_id() * warps;
    const int32_t pick = own_row < placement.rows ? placement.pick_of(own_row) : 0;
    for (uint32_t lanes = __ballot_sync(kAllLanes, pick < 0); lanes != 0; lanes &= lanes - 1) {
      const int lane = __ffs(lanes) - 1;
      const uint32_t bits = __shfl_sync(kAllLanes, pick, lane) == -1 ? 0 : ~0U;
      const uint4 filler{bits, bits, bits, bits};
      Word word;
      __builtin_memcpy(&word, &filler, sizeof(word));
      Word* row = rows + (first + lane * warps) * words;
      for (int64_t i = lane_id(); i < words; i += kWarp) row[i] = word;
    }
  }
}

}  // namespace moesaic::gpu

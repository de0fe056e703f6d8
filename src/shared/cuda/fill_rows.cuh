// Fills the few rows of a result that its kernel does not write.
#pragma once

#include "cuda/reduce.cuh"

namespace moesaic::gpu {

inline constexpr int kNaNByte = 0xff;  // in every floating format
inline constexpr int kNoFiller = -1;

// This is warp `warp` of `warps`. Each lane asks `filler_of(row)` for one row's byte, and the whole warp
// fills those that have one. Neighbouring rows go to different warps, because gaps are runs of rows.
template <class Word, class FillerOf>
__device__ __forceinline__ void fill_rows(Word* data, int64_t rows, int64_t words, int64_t warp,
                                          int64_t warps, const FillerOf& filler_of) {
  for (int64_t first = warp; first < rows; first += warps * kWarp) {
    const int64_t own_row = first + lane_id() * warps;
    const int filler = own_row < rows ? filler_of(own_row) : kNoFiller;
    for (uint32_t lanes = __ballot_sync(kAllLanes, filler != kNoFiller); lanes != 0; lanes &= lanes - 1) {
      const int lane = __ffs(lanes) - 1;
      const uint32_t bits = __shfl_sync(kAllLanes, filler, lane) * 0x01010101U;
      const uint4 pattern{bits, bits, bits, bits};
      Word word;
      __builtin_memcpy(&word, &pattern, sizeof(word));
      Word* row = data + (first + lane * warps) * words;
      for (int64_t i = lane_id(); i < words; i += kWarp) row[i] = word;
    }
  }
}

}  // namespace moesaic::gpu

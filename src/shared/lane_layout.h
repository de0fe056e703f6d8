// How the CUDA kernels spread one token's router logits over a group of lanes. It depends on the number of
// experts alone, which keeps a token's results independent of its batch.
#pragma once

#include "core/rows.h"

namespace moesaic {

struct LaneLayout {
  int lanes;     // under 32, several tokens share a warp; over 32, a token has a block
  int per_lane;  // experts, all in registers

  constexpr int capacity() const { return lanes * per_lane; }
  // A lane holds consecutive experts and loads them as vectors. In wide rows it holds every `lanes`-th
  // instead, so that loads are coalesced at any alignment.
  constexpr bool is_interleaved() const { return capacity() > 768; }
  // A router kernel is so short that testing its options costs as much as its work. So rows that are dense
  // and fill a warp have specializations in which those tests are constants. The arithmetic is the same.
  constexpr bool has_dense_specialization() const { return lanes == 32 && per_lane <= 16; }

  bool is_vectorizable(const Rows& rows, DType dtype, int experts) const {
    return !is_interleaved() && experts % per_lane == 0 &&
           rows.aligned(per_lane * size_of(dtype) % 16 == 0 ? 16 : 8);
  }
  bool operator==(const LaneLayout&) const = default;
};

inline constexpr LaneLayout kLaneLayouts[] = {{2, 4},   {2, 6},   {2, 8},    {4, 6},
                                              {4, 8},   {8, 6},   {8, 8},    {8, 12},
                                              {32, 4},  {32, 5},  {32, 8},   {32, 12},
                                              {32, 16}, {32, 24}, {32, 28},  {32, 32},
                                              {64, 24}, {64, 32}, {128, 24}, {128, kMaxExperts / 128}};

constexpr LaneLayout lane_layout_for(int experts) {
  const LaneLayout* layout = kLaneLayouts;
  while (layout->capacity() < experts) ++layout;
  return *layout;
}

}  // namespace moesaic

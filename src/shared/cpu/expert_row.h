// One token's router logits on the CPU: scores and ranking keys, for routing and for the router losses.
#pragma once

#include "cpu/simd.h"
#include "shared/router_scores.h"

namespace moesaic::cpu {
inline namespace MOESAIC_ISA {

// Widens a row into `logits`, padded with -inf to whole vectors, and returns its largest number.
inline float load_logits(const void* row, DType dtype, int experts, float* logits) {
  Floats top = splat(-kInfinity);
  with_float_type(dtype, [&](auto type) {
    for_each_vector(experts, [&](int64_t first, int count) {
      const Floats values = load_from_row(static_cast<const decltype(type)*>(row), first, count, -kInfinity);
      store(logits + first, values);
      top = larger(top, values);
    });
  });
  return max_lane(top);
}

// Rounds a row of floats into an output, from its element `offset` on.
inline void store_floats(const float* values, int experts, void* output, DType dtype, int64_t offset) {
  with_float_type(dtype, [&](auto type) {
    for_each_vector(experts, [&](int64_t first, int count) {
      store(static_cast<decltype(type)*>(output) + offset + first, load(values + first, count), count);
    });
  });
}

// Fills `scores` with the raw scores of padded logits and returns their sum.
inline float score_logits(Score score, const float* logits, int experts, float top, float* scores) {
  Floats total{};
  for (int first = 0; first < experts; first += kLanes) {
    const Floats values = raw_score(score, load(logits + first), top);
    store(scores + first, values);
    total += values;
  }
  return sum_lanes(total);
}

// Fills `keys` with the ranking keys of `values`, padded with 0 to whole vectors.
inline void rank_values(const float* values, int experts, uint32_t* keys) {
  for_each_vector(experts, [&](int64_t first, int count) {
    store_lanes(keys + first, lane_indices() < count ? ranking_key(load(values + first)) : Bits{});
  });
}

}  // namespace MOESAIC_ISA
}  // namespace moesaic::cpu

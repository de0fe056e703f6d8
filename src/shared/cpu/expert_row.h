// One token's router logits on the CPU: scoring and top-k, for routing and for the router losses.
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
      const Floats values = load(static_cast<const decltype(type)*>(row) + first, count, -kInfinity);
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

// A key that at least `k` keys reach: the k-th best of the maxima of kColumns interleaved columns.
template <int kColumns>
uint32_t top_k_bound(const uint32_t* keys, int experts, int k) {
  constexpr int kVectors = kColumns / kLanes;
  if (k > kColumns || experts <= kColumns) return 1;
  Bits maxima[kVectors] = {};
  for (int first = 0; first < experts; first += kColumns) {
    for (int v = 0; v < kVectors; ++v) {
      if (first + v * kLanes < experts)
        maxima[v] = larger(maxima[v], load_lanes<Bits>(keys + first + v * kLanes));
    }
  }
  uint32_t columns[kColumns];
  std::memcpy(columns, maxima, sizeof(columns));
  Ints reached_by[kVectors] = {};
  for (const uint32_t other : columns) {
    for (int v = 0; v < kVectors; ++v) reached_by[v] -= maxima[v] <= other;
  }
  Bits bound = Bits{} + 1U;
  for (int v = 0; v < kVectors; ++v) bound = reached_by[v] >= k ? larger(bound, maxima[v]) : bound;
  return max_lane(bound);
}

// The indices of the `k` best of the padded keys, best first. At least `k` keys must be above 0.
inline void select_top_k(const uint32_t* keys, int experts, int k, bool highest_wins, int32_t* ids) {
  // The bound is tight only while there are several columns for each pick.
  const uint32_t bound = k > 16 && experts > 256 ? top_k_bound<2 * kMaxTopK>(keys, experts, k)
                                                 : top_k_bound<32>(keys, experts, k);
  uint32_t found_keys[kMaxExperts + kLanes];
  int32_t found_ids[kMaxExperts];
  int found = 0;
  for (int first = 0; first < experts; first += kLanes) {
    for_each_lane(load_lanes<Bits>(keys + first) >= bound, [&](int lane) {
      found_keys[found] = keys[first + lane];
      found_ids[found++] = first + lane;
    });
  }
  store_lanes(found_keys + found, Bits{});
  // Ranking by counting has no branch to mispredict, unlike an insertion sort.
  for (int i = 0; i < found; ++i) {
    int rank = 0;
    for (int first = 0; first < found && rank < k; first += kLanes) {
      const Bits others = load_lanes<Bits>(found_keys + first);
      const Ints preferred = highest_wins ? lane_indices() + first > i : lane_indices() + first < i;
      rank +=
          __builtin_popcount(lane_mask((others > found_keys[i]) | ((others == found_keys[i]) & preferred)));
    }
    if (rank < k) ids[rank] = found_ids[i];
  }
}

}  // namespace MOESAIC_ISA
}  // namespace moesaic::cpu

// One token's router logits, spread over a team of lanes: scoring and top-k, for routing and the router
// losses. The team's shape depends on the number of experts alone, which keeps results independent of the
// batch.
#pragma once

#include <bit>

#include "core/rows.h"
#include "cuda/reduce.cuh"
#include "cuda/vector.cuh"

namespace moesaic::cuda {

// The largest `a + b` or `c`, modulo 2^32. One instruction on Hopper.
__device__ __forceinline__ uint32_t add_max(uint32_t a, uint32_t b, uint32_t c) {
  return __viaddmax_u32(a, b, c);
}

// `ranking_key` in fewer instructions. Here every NaN comes out of `ordered_key` as the largest integer.
__device__ __forceinline__ uint32_t expert_key(float value) { return add_max(ordered_key(value), 1, 2) - 1; }

// Each of Lanes lanes holds PerLane consecutive experts. All lanes of a warp must call the methods together.
template <int Lanes, int PerLane>
struct ExpertTeam {
  static constexpr int kLanes = Lanes;
  static constexpr int kPerLane = PerLane;
  static constexpr int kCapacity = kLanes * kPerLane;
  static constexpr uint32_t kIndexMask = std::bit_ceil(uint32_t{kCapacity}) - 1;
  // The widest rows live in local memory, where unrolling buys only compile time.
  static constexpr int kUnroll = kPerLane <= 32 ? kPerLane : 2;
  using Floats = float[kPerLane];
  using Keys = uint32_t[kPerLane];

  static __device__ __forceinline__ int lane() { return threadIdx.x % kLanes; }
  static __device__ __forceinline__ int first() { return lane() * kPerLane; }

  template <class Body>
  static __device__ __forceinline__ void each(const Body& body) {
#pragma unroll kUnroll
    for (int j = 0; j < kPerLane; ++j) body(j);
  }

  static __device__ __forceinline__ float sum(float value) { return reduce_lanes<kLanes>(value, Sum{}); }
  static __device__ __forceinline__ uint32_t max(uint32_t key) { return reduce_lanes<kLanes>(key, Max{}); }
  static __device__ __forceinline__ float max(float value) {
    return kLanes == kWarp ? key_value(max(ordered_key(value))) : reduce_lanes<kLanes>(value, Max{});
  }

  // Whether each lane's share is complete and aligned, so that it can move as a vector.
  static bool is_whole(const Rows& rows, DType dtype, int experts) {
    return experts % kPerLane == 0 && rows.aligned(kPerLane * size_of(dtype) % 16 == 0 ? 16 : 8);
  }

  template <class T>
  static __device__ __forceinline__ void load(const T* row, int experts, bool whole, float padding,
                                              Floats& values) {
    using Share = Vector<T, kPerLane>;
    if constexpr (kUnroll == kPerLane && Share::kAccessBytes != 0) {
      if (whole && first() < experts) {
        const Share share = Share::load(row + first());
        return each([&](int j) { values[j] = share[j]; });
      }
    }
    each([&](int j) { values[j] = first() + j < experts ? to_float(row[first() + j]) : padding; });
  }
  static __device__ __forceinline__ void load_logits(const void* row, DType dtype, int experts, bool whole,
                                                     Floats& logits) {
    with_float_type(dtype, [&](auto type) {
      load(static_cast<const decltype(type)*>(row), experts, whole, -kInfinity, logits);
    });
  }

  template <class T>
  static __device__ __forceinline__ void store(T* row, int experts, bool whole, const Floats& values) {
    using Share = Vector<T, kPerLane>;
    if constexpr (kUnroll == kPerLane && Share::kAccessBytes != 0) {
      if (whole && first() < experts)
        return Share::generate([&](int j) { return values[j]; }).store(row + first());
    }
    each([&](int j) {
      if (first() + j < experts) row[first() + j] = from_float<T>(values[j]);
    });
  }

  // Passes over NaN.
  static __device__ __forceinline__ float top(const Floats& values) {
    float best = -kInfinity;
    each([&](int j) { best = fmaxf(best, values[j]); });
    return max(best);
  }

  static __device__ __forceinline__ void score(Score kind, const Floats& logits, float top, Floats& scores) {
    if (kind == Score::Softmax)
      return each([&](int j) { scores[j] = raw_score(Score::Softmax, logits[j], top); });
    if (kind == Score::Sigmoid)
      return each([&](int j) { scores[j] = raw_score(Score::Sigmoid, logits[j], top); });
    each([&](int j) { scores[j] = raw_score(Score::SqrtSoftplus, logits[j], top); });
  }

  static __device__ __forceinline__ float sum(const Floats& values) {
    float total = values[0];
    each([&](int j) { total += j > 0 ? values[j] : -0.F; });
    return sum(total);
  }

  // The fast top-k runs on "tagged" keys, whose low bits give way to the expert's index, flipped by `flip` so
  // that the preferred index is larger. They are distinct, so each round of `next_below` finds one winner.
  // The order is exact unless two neighbours in it agree above the tag.
  static __device__ __forceinline__ uint32_t tagged(uint32_t key, int j, uint32_t flip) {
    return (key & ~kIndexMask) | ((first() + j) ^ flip);
  }
  static __device__ __forceinline__ bool may_tie(uint32_t a, uint32_t b) { return (a ^ b) <= kIndexMask; }

  // The team's largest key under `bound`, or its largest of all for 0. Subtracting the bound wraps exactly
  // the keys under it to the top of the range.
  static __device__ __forceinline__ uint32_t next_below(const Keys& keys, uint32_t bound) {
    constexpr int kChains = kPerLane >= 8 && kUnroll == kPerLane ? 2 : 1;
    uint32_t best[kChains] = {};
    each([&](int j) { best[j % kChains] = add_max(keys[j], 0U - bound, best[j % kChains]); });
    return max(::max(best[0], best[kChains - 1])) + bound;
  }

  // The exact way: returns the index of the best of untagged keys, and sets that key to 0.
  static __device__ __forceinline__ int pop_best(Keys& keys, uint32_t flip) {
    const uint32_t best = next_below(keys, 0);
    uint32_t tag = 0;
    each([&](int j) { tag = keys[j] == best ? ::max(tag, (first() + j) ^ flip) : tag; });
    const int winner = static_cast<int>(max(tag) ^ flip);
    each([&](int j) { keys[j] = first() + j == winner ? 0 : keys[j]; });
    return winner;
  }
};

// A router kernel is so short that testing its options costs as much as its work. So the usual rows, which
// are whole and fill a whole warp, get builds in which those tests are constants. The arithmetic is the same.
struct AnyRows {
  static constexpr bool kKnown = false;
};
template <DType kType>
struct UsualRows {
  static constexpr bool kKnown = true;
  static constexpr DType kDType = kType;
};

template <class Team>
inline constexpr bool kHasUsualBuild = (Team::kLanes == kWarp) && Team::kPerLane <= 16;

// Calls `body` with the team for that many experts. Short rows share a warp.
template <class Body>
void with_expert_team(int experts, const Body& body) {
  if (experts <= 8) return body(ExpertTeam<2, 4>{});
  if (experts <= 16) return body(ExpertTeam<2, 8>{});
  if (experts <= 64) return body(ExpertTeam<8, 8>{});
  if (experts <= 128) return body(ExpertTeam<32, 4>{});
  if (experts <= 160) return body(ExpertTeam<32, 5>{});
  if (experts <= 256) return body(ExpertTeam<32, 8>{});
  if (experts <= 384) return body(ExpertTeam<32, 12>{});
  if (experts <= 512) return body(ExpertTeam<32, 16>{});
  if (experts <= 768) return body(ExpertTeam<32, 24>{});
  body(ExpertTeam<32, kMaxExperts / 32>{});
}

}  // namespace moesaic::cuda

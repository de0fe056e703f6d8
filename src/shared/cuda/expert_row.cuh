// Scoring and top-k of one token's router logits, held in the registers of a lane group.
//
// Top-k is k rounds of a maximum over the group. The keys are tagged: the expert's index replaces their low
// bits, so they are distinct, and one maximum gives both the winner and the bound for the next round. That
// order is exact unless two neighbours in it agree above the tag. The caller checks for that, and then
// selects again on the whole keys, for instance with `pop_best`.
#pragma once

#include <bit>
#include <utility>

#include "cuda/reduce.cuh"
#include "cuda/vector.cuh"
#include "shared/lane_layout.h"
#include "shared/router_scores.h"

namespace moesaic::gpu {

// All lanes of a warp must call the methods together, and all threads of the block if the group is wider.
template <int Lanes, int PerLane>
struct ExpertLanes {
  static constexpr LaneLayout kLayout{Lanes, PerLane};
  static constexpr int kLanes = Lanes;
  static constexpr int kPerLane = PerLane;
  static constexpr int kCapacity = kLayout.capacity();
  static constexpr bool kInterleaved = kLayout.is_interleaved();
  static constexpr bool kFillsBlock = kLanes > kWarp;
  static constexpr int kWarpLanes = smaller(kLanes, kWarp);
  static constexpr uint32_t kIndexMask = std::bit_ceil(uint32_t{kCapacity}) - 1;
  using Floats = float[kPerLane];
  using Keys = uint32_t[kPerLane];

  static __device__ __forceinline__ int lane() { return threadIdx.x % kLanes; }
  // The expert in this lane's register j.
  static __device__ __forceinline__ int expert(int j) {
    return kInterleaved ? j * kLanes + lane() : lane() * kPerLane + j;
  }
  template <class Body>
  static __device__ __forceinline__ void each(const Body& body) {
#pragma unroll
    for (int j = 0; j < kPerLane; ++j) body(j);
  }
  static __device__ __forceinline__ void sync() { kFillsBlock ? __syncthreads() : __syncwarp(); }

  static __device__ __forceinline__ float sum(float value) { return reduce(value, Sum{}); }
  static __device__ __forceinline__ uint32_t max(uint32_t key) { return reduce(key, Max{}); }
  static __device__ __forceinline__ float max(float value) {
    return kLanes >= kWarp ? key_value(max(ordered_key(value))) : reduce(value, Max{});
  }

  template <class T>
  static __device__ __forceinline__ void load(const T* row, int experts, bool vectorized, float padding,
                                              Floats& values) {
    if constexpr (kHasVectors<T>) {
      if (vectorized && expert(0) < experts) {
        const auto own = Vector<T, kPerLane>::load(row + expert(0));
        return each([&](int j) { values[j] = own[j]; });
      }
    }
    each([&](int j) { values[j] = expert(j) < experts ? to_float(row[expert(j)]) : padding; });
  }
  static __device__ __forceinline__ void load_logits(const void* row, DType dtype, int experts,
                                                     bool vectorized, Floats& logits) {
    with_float_type(dtype, [&](auto type) {
      load(static_cast<const decltype(type)*>(row), experts, vectorized, -kInfinity, logits);
    });
  }

  template <class T>
  static __device__ __forceinline__ void store(T* row, int experts, bool vectorized, const Floats& values) {
    if constexpr (kHasVectors<T>) {
      if (vectorized && expert(0) < experts)
        return Vector<T, kPerLane>::generate([&](int j) { return values[j]; }).store(row + expert(0));
    }
    each([&](int j) {
      if (expert(j) < experts) row[expert(j)] = from_float<T>(values[j]);
    });
  }

  // Ignores NaN.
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
    // x + -0 is x, so the compiler drops the first addition.
    each([&](int j) { total += j > 0 ? values[j] : -0.F; });
    return sum(total);
  }

  // `flip` is kIndexMask if the lowest index wins a tie, and otherwise 0.
  static __device__ __forceinline__ uint32_t tagged(uint32_t key, int j, uint32_t flip) {
    return (key & ~kIndexMask) | (expert(j) ^ flip);
  }
  static __device__ __forceinline__ bool may_tie(uint32_t a, uint32_t b) { return (a ^ b) <= kIndexMask; }

  // The group's largest key under `bound`, or its largest of all for 0. Subtracting the bound wraps exactly
  // the keys under it to the top of the range, and the subtraction and the maximum are one DPX instruction.
  static __device__ __forceinline__ uint32_t next_below(const Keys& keys, uint32_t bound) {
    constexpr int kChains = kPerLane >= 8 ? 2 : 1;
    uint32_t best[kChains] = {};
    each([&](int j) { best[j % kChains] = __viaddmax_u32(keys[j], 0U - bound, best[j % kChains]); });
    return max(::max(best[0], best[kChains - 1])) + bound;
  }

  // Returns the index of the best of untagged keys, and sets that key to 0.
  static __device__ __forceinline__ int pop_best(Keys& keys, uint32_t flip) {
    const uint32_t best = next_below(keys, 0);
    uint32_t tag = 0;
    each([&](int j) { tag = keys[j] == best ? ::max(tag, expert(j) ^ flip) : tag; });
    const int winner = static_cast<int>(max(tag) ^ flip);
    each([&](int j) { keys[j] = expert(j) == winner ? 0 : keys[j]; });
    return winner;
  }

 private:
  template <class T>
  static constexpr bool kHasVectors = !kInterleaved && Vector<T, kPerLane>::kAccessBytes != 0;

  template <class T, class Op>
  static __device__ __forceinline__ T reduce(T value, Op op) {
    value = reduce_lanes<kWarpLanes>(value, op);
    if constexpr (kFillsBlock) {
      __shared__ alignas(16) T of_warp[kLanes / kWarp];
      __syncthreads();
      if (lane_id() == 0) of_warp[threadIdx.x / kWarp] = value;
      __syncthreads();
      value = of_warp[0];
#pragma unroll
      for (int warp = 1; warp < kLanes / kWarp; ++warp) value = op(value, of_warp[warp]);
    }
    return value;
  }
};

// A kernel's specialization: see LaneLayout::has_dense_specialization.
struct GenericRows {
  static constexpr bool kSpecialized = false;
};
template <DType kType>
struct DenseRows {
  static constexpr bool kSpecialized = true;
  static constexpr DType kDType = kType;
};

// Calls `body` with the ExpertLanes of one of kLaneLayouts.
template <size_t kIndex = 0, class Body>
void with_expert_lanes(LaneLayout layout, const Body& body) {
  constexpr LaneLayout kCandidate = kLaneLayouts[kIndex];
  if (layout == kCandidate) return body(ExpertLanes<kCandidate.lanes, kCandidate.per_lane>{});
  if constexpr (kIndex + 1 < std::size(kLaneLayouts)) with_expert_lanes<kIndex + 1>(layout, body);
}

}  // namespace moesaic::gpu

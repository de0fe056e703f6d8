// The thresholds of a short list of keys, by bisection in one warp. Radix passes would spend far longer on
// their bins.
#pragma once

#include "cuda/reduce.cuh"
#include "ops/vocab/drivers.h"

namespace moesaic::gpu {

using DeviceSelection = Selection<Math<float>>;

// In shared memory.
struct BisectionList {
  static constexpr int kCapacity = 512;
  KeyCount entries[kCapacity];
  uint64_t amounts[kCapacity];

  // What the TopK and TopP passes would find in the first `size` entries. A whole warp calls it. Returns how
  // many entries the passes after these still need, which it has moved to the front.
  __device__ __forceinline__ int find_thresholds(DeviceSelection& selection, int size, const PassPlan& plan) {
    const KeyFormat format = selection.format;
    if (plan.top_k && selection.top_k > 0) {
      const Threshold threshold = bisect(
          size, [](KeyCount entry) { return entry.count; },
          [&](uint64_t total) { return smaller<uint64_t>(selection.top_k, total); });
      if (lane_id() == 0)
        selection.set_top_k_threshold(format.value(threshold.key), threshold.count,
                                      static_cast<uint32_t>(threshold.wanted));
      if (plan.top_p || plan.total) size = drop_below(threshold.key, size);
      __syncwarp();
    }
    if (plan.top_p && selection.has_top_p()) {
      const auto mass_of = [&](KeyCount entry) {
        const float logit = format.value(entry.key);
        return logit >= selection.threshold ? entry.count * selection.mass_of(logit) : 0;
      };
      const Threshold threshold = bisect(size, mass_of, [&](uint64_t total) {
        return selection.top_p_goal(total + selection.outside) - selection.above;
      });
      if (lane_id() == 0)
        selection.set_top_p_threshold(format.value(threshold.key), threshold.count,
                                      selection.above + threshold.passed, threshold.wanted);
    }
    return size;
  }

 private:
  struct Threshold {
    uint32_t key;
    uint32_t count;
    uint64_t passed;  // the amount above the key
    uint64_t wanted;  // what the goal still lacks then
  };

  __device__ __forceinline__ int drop_below(uint32_t key, int size) {
    int kept = 0;
#pragma unroll 1
    for (int first = 0; first < size; first += kWarp) {
      const int i = first + lane_id();
      const KeyCount entry = i < size ? entries[i] : KeyCount{};
      const bool stays = entry.count != 0 && entry.key >= key;
      const uint32_t staying = __ballot_sync(kAllLanes, stays);
      __syncwarp();
      if (stays) entries[kept + __popc(staying & ((1U << lane_id()) - 1))] = entry;
      kept += __popc(staying);
    }
    return kept;
  }

  template <class Term>
  __device__ __forceinline__ auto sum(int size, const Term& term) {
    decltype(term(0)) own = 0;
#pragma unroll 4
    for (int i = lane_id(); i < size; i += kWarp) own += term(i);
    return reduce_lanes(own, Sum{});
  }

  // The largest key at which the amounts, from the top down, reach `goal_of(their total)`.
  template <class AmountOf, class GoalOf>
  __device__ __forceinline__ Threshold bisect(int size, const AmountOf& amount_of, const GoalOf& goal_of) {
    using Amount = decltype(amount_of(KeyCount{}));
    uint32_t low = ~0U;
    uint32_t high = 0;
    const uint64_t goal = goal_of(sum(size, [&](int i) {
      const Amount amount = amounts[i] = amount_of(entries[i]);
      low = amount > 0 ? min(low, entries[i].key) : low;
      high = amount > 0 ? max(high, entries[i].key) : high;
      return amount;
    }));
    low = ~reduce_lanes(~low, Max{});
    high = reduce_lanes(high, Max{});
    uint64_t passed = 0;
    while (low < high) {
      const uint32_t middle = high - (high - low) / 2;
      const uint64_t through = sum(size, [&](int i) {
        const auto amount = static_cast<Amount>(amounts[i]);
        return entries[i].key >= middle ? amount : 0;
      });
      if (through >= goal) {
        low = middle;
      } else {
        high = middle - 1;
        passed = through;
      }
    }
    const uint32_t count = sum(size, [&](int i) { return entries[i].key == low ? entries[i].count : 0; });
    __syncwarp();
    return {low, count, passed, goal - passed};
  }
};

}  // namespace moesaic::gpu

// A block's search for the thresholds of a list of keys. Each round spreads the keys in play over bins of
// equal width, and goes on with those in the bin where the goal is reached. The bins span only the keys that
// occur, which lie close together, so one or two rounds find even a 32-bit key.
#pragma once

#include "cuda/reduce.cuh"
#include "ops/vocab/drivers.h"

namespace moesaic::gpu {

using DeviceSelection = Selection<Math<float>>;

// Shared memory has no 64-bit add, so the thread that overflows the low half carries.
__device__ __forceinline__ void add_to_halves(uint32_t& low, uint32_t& high, uint64_t amount) {
  const uint32_t before = atomicAdd(&low, static_cast<uint32_t>(amount));
  atomicAdd(&high, static_cast<uint32_t>((amount + before) >> 32));
}

// Visits this thread's share of the entries that are not empty.
template <class List, class Visit>
__device__ __forceinline__ void for_each_entry(const List& list, const Visit& visit) {
#pragma unroll 1
  for (int i = threadIdx.x; i < list.size(); i += blockDim.x) {
    const KeyCount entry = list[i];
    if (entry.count != 0) visit(entry);
  }
}

// In shared memory. All threads of the block, a power of two of them, make each call.
class ListSearch {
 public:
  // These two do what the TopK and the TopP passes over the list would.
  template <class List>
  __device__ __forceinline__ void find_top_k(DeviceSelection& selection, const List& list) {
    const Threshold found = find(
        list, [](KeyCount entry) { return entry.count; },
        [&](uint64_t total) { return smaller<uint64_t>(selection.top_k, total); });
    if (threadIdx.x == 0)
      selection.set_top_k_threshold(selection.format.value(found.key), found.count,
                                    static_cast<uint32_t>(found.wanted));
    __syncthreads();
  }

  template <class List>
  __device__ __forceinline__ void find_top_p(DeviceSelection& selection, const List& list) {
    const auto mass_of = [&](KeyCount entry) {
      return entry.count * selection.mass_of(selection.format.value(entry.key));
    };
    const Threshold found = find(
        list, mass_of,
        [&](uint64_t total) { return selection.top_p_goal(total + selection.outside) - selection.above; },
        selection.format.key(selection.threshold));
    if (threadIdx.x == 0)
      selection.set_top_p_threshold(selection.format.value(found.key), found.count,
                                    selection.above + found.passed, found.wanted);
    __syncthreads();
  }

 private:
  static constexpr uint32_t kMaxBins = 512;

  struct Threshold {
    uint32_t key;
    uint32_t count;
    uint64_t passed;  // the amount above the key
    uint64_t wanted;  // what the goal still lacks then
  };

  // The keys in play.
  struct alignas(16) Span {
    uint32_t low;
    uint32_t high;
    uint32_t count;

    static __device__ __forceinline__ Span empty() { return {~0U, 0, 0}; }
    __device__ __forceinline__ bool holds(uint32_t key) const { return key >= low && key <= high; }
    __device__ __forceinline__ Span over_lanes() const {
      return {reduce_lanes(low, Min{}), reduce_lanes(high, Max{}), reduce_lanes(count, Sum{})};
    }
  };

  static __device__ __forceinline__ uint32_t bins() { return min(blockDim.x, kMaxBins); }

  // The span of the keys that stay. It clears the bins too, since it has a barrier anyway.
  template <class List, class Stays>
  __device__ __forceinline__ Span survey(const List& list, const Stays& stays) {
    Span own = Span::empty();
    for_each_entry(list, [&](KeyCount entry) {
      if (stays(entry.key))
        own = {min(own.low, entry.key), max(own.high, entry.key), own.count + entry.count};
    });
    own = own.over_lanes();
    if (lane_id() == 0) of_warp_[threadIdx.x / kWarp] = own;
    if (threadIdx.x < bins()) low_halves_[threadIdx.x] = high_halves_[threadIdx.x] = 0;
    __syncthreads();
    return (lane_id() < blockDim.x / kWarp ? of_warp_[lane_id()] : Span::empty()).over_lanes();
  }

  // The largest key at which the amounts, from the top down to `lowest`, reach `goal_of(their total)`.
  template <class List, class AmountOf, class GoalOf>
  __device__ __forceinline__ Threshold find(const List& list, const AmountOf& amount_of,
                                            const GoalOf& goal_of, uint32_t lowest = 0) {
    Span span = survey(list, [&](uint32_t key) { return key >= lowest; });
    uint64_t passed = 0;
    uint64_t wanted = 0;
    for (bool first = true; first || span.low < span.high; first = false) {
      const int shift = max(__clz(bins() - 1) - __clz(span.high - span.low), 0);
      const auto bin_of = [&](uint32_t key) { return (span.high - key) >> shift; };
      for_each_entry(list, [&](KeyCount entry) {
        if (span.holds(entry.key)) add(bin_of(entry.key), amount_of(entry));
      });
      __syncthreads();
      const uint64_t own =
          threadIdx.x < bins() ? uint64_t{high_halves_[threadIdx.x]} << 32 | low_halves_[threadIdx.x] : 0;
      const auto [before, total] = block_exclusive_sum(own);
      if (first) wanted = goal_of(total);
      if (before < wanted && wanted <= before + own) chosen_ = {before, threadIdx.x};
      __syncthreads();
      passed += chosen_.before;
      wanted -= chosen_.before;
      span = survey(list,
                    [&, bin = chosen_.bin](uint32_t key) { return span.holds(key) && bin_of(key) == bin; });
    }
    return {span.low, span.count, passed, wanted};
  }

  __device__ __forceinline__ void add(uint32_t bin, uint32_t count) { atomicAdd(&low_halves_[bin], count); }
  __device__ __forceinline__ void add(uint32_t bin, uint64_t mass) {
    add_to_halves(low_halves_[bin], high_halves_[bin], mass);
  }

  uint32_t low_halves_[kMaxBins];
  uint32_t high_halves_[kMaxBins];
  Span of_warp_[kWarp];
  struct {
    uint64_t before;
    uint32_t bin;
  } chosen_;
};

}  // namespace moesaic::gpu

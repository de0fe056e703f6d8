// bfloat16 in one read: count each value in shared memory, then find the kept set in the counts.
//
// Zero and each value with a magnitude from 2^-40 to 2^24 has a bin. The tiny and huge values of each sign
// share one, and a row where that could matter is handed back for the general search.
//
// The search walks the bins in groups of 128, one exponent each, which a warp reads with one load a lane. The
// groups are dealt to the warps in turn, and the empty ones, which are most, are passed over. A threshold is
// found in two steps by the first warp: among the groups' sums, then among the bins of one group.
#pragma once

#include "cuda/ptx/cluster.cuh"
#include "ops/vocab/cuda/passes.cuh"

namespace moesaic::gpu {

struct HistogramMemory {
  static constexpr int kBins = LogProbsPlan::kHistogramBins;
  static constexpr int kGroupBins = 4 * kWarp;
  static constexpr int kGroups = kBins / kGroupBins;

  alignas(16) uint32_t counts[kBins];  // by rising magnitude; the negative values are in the second half
  uint64_t group_sums[kGroups];
  uint32_t top_key;
};

template <int kThreads>
class ValueHistogram {
 public:
  using Memory = HistogramMemory;

  __device__ ValueHistogram(const LogProbsProblem& problem, DeviceSelection& selection, Memory& memory)
      : problem_(problem), selection_(selection), memory_(memory) {}

  __device__ __forceinline__ void clear() {
#pragma unroll
    for (int i = 0; i < kBins / 4 / kThreads; ++i) quads()[i * kThreads + threadIdx.x] = {};
    if (threadIdx.x < kGroups) memory_.group_sums[threadIdx.x] = 0;
    if (threadIdx.x == 0) memory_.top_key = 0;
  }

  // Counts one of `parts` equal parts of the row, and returns this thread's largest logit.
  __device__ __forceinline__ float count(const RowStream<BFloat16>& row, int part, int parts) {
    uint32_t tops = 0xff80ff80U;
    const int share = (row.vectors + parts - 1) / parts;
    row.template for_each_vector<5>(part * share, min(row.vectors, (part + 1) * share),
                                    [&](const Vector<BFloat16>& loaded, int) {
#pragma unroll
                                      for (const uint32_t pair : loaded.words) {
                                        const uint32_t offsets = byte_offsets(pair);
                                        increment(offsets & 0xffffU);
                                        increment(offsets >> 16);
                                        tops = max_packed<BFloat16>(tops, pair);
                                      }
                                    });
    if (part == 0) {
      row.for_each_leftover([&](int column) {
        const uint32_t twice = row.row[column].bits * 0x10001U;
        increment(byte_offsets(twice) >> 16);
        tops = max_packed<BFloat16>(tops, twice);
      });
    }
    return MaxKeepingNaN{}(unpack_half<BFloat16>(tops, 0), unpack_half<BFloat16>(tops, 1));
  }

  // Completes the counts and `top()` in the cluster's first block, to which the others add their bins that
  // are not empty. In a cluster, every thread must have called `cluster_arrive` since `clear`.
  __device__ __forceinline__ void merge(float own_top, int part, int parts) {
    const uint32_t key = reduce_lanes(key_keeping_nan(own_top), Max{});
    if (parts == 1) {
      if (lane_id() == 0) atomicMax(&memory_.top_key, key);
      return __syncthreads();
    }
    cluster_wait();
    Memory& first = *in_cluster_block(&memory_, 0);
    if (lane_id() == 0) atomicMax(&first.top_key, key);
    if (part != 0) {
      __syncthreads();
#pragma unroll 8
      for (int bin = threadIdx.x; bin < kBins; bin += kThreads) {
        if (const uint32_t count = memory_.counts[bin]; count != 0) atomicAdd(&first.counts[bin], count);
      }
    }
    cluster_arrive();
    cluster_wait();
  }

  __device__ __forceinline__ float top() const { return key_value(memory_.top_key); }

  __device__ __forceinline__ void find_occupied_groups() {
#pragma unroll
    for (int i = 0; i < kGroups / kWarps; ++i) {
      const uint4 quad = quad_of(own_group(i));
      occupied_ |= __any_sync(kAllLanes, quad.x | quad.y | quad.z | quad.w) ? 1U << i : 0;
    }
  }

  // Does all the passes after the Max pass. It returns false if values that share a bin could change the
  // result; the selection must then be begun again.
  __device__ __forceinline__ bool select(uint64_t* words) {
    // A threshold among logits whose probability underflows matters only to a target down there.
    const float target = selection_.target_logit;
    if (!find_thresholds(words, target > -kInfinity && target <= -kHuge)) return false;
    if (selection_.needs_total(problem_)) sum_totals(words);
    return true;
  }

  // The same without the kept set's sums. See TokenState for `needs_underflows`.
  __device__ __forceinline__ bool find_thresholds(uint64_t* words, bool needs_underflows) {
    const Tempering tempering = selection_.tempering;
    const bool has_tiny = memory_.counts[1] + memory_.counts[kBins / 2 + 1] > 0;
    const bool tiny_are_alike = kTiny - tempering.top == -kTiny - tempering.top;
    if (!(fabsf(tempering.top) < kHuge) || (has_tiny && !tiny_are_alike) ||
        (memory_.counts[kBins - 1] > 0 && tempering.exponent(-kHuge) > kUnderflowExponent)) {
      return false;
    }
    if (selection_.joint) sum_row_mass(words);
    if (selection_.top_k > 0) find_top_k_threshold();
    // Top-p may raise the threshold out of a shared bin, but it measures on the mass that top-k kept there.
    if (has_tiny && fabsf(selection_.threshold) <= kTiny) return false;
    if (selection_.has_top_p()) find_top_p_threshold();
    if (selection_.min_p > 0) BlockSteps::on_leader([&] { selection_.apply_min_p(); });
    const float threshold = selection_.threshold;
    return !(has_tiny && fabsf(threshold) <= kTiny) &&
           !(needs_underflows && threshold > -kInfinity && threshold <= -kHuge);
  }

 private:
  static constexpr int kBins = Memory::kBins;
  static constexpr int kGroupBins = Memory::kGroupBins;
  static constexpr int kGroups = Memory::kGroups;
  static constexpr int kWarps = kThreads / kWarp;
  static_assert(kGroups == kGroupBins, "one search serves both levels");
  static_assert(kBins / 2 * sizeof(uint32_t) == 0x8000, "the sign bit is the offset of the negative half");
  // Bin b of a half is for the magnitude with the bits kBaseBits + b. But bin 0 is for zero, bin 1 for all up
  // to kTiny, and the last for all from kHuge on.
  static constexpr uint32_t kBaseBits = (127 - 40) << 7;
  static constexpr float kTiny = 0x1.02p-40F;
  static constexpr float kHuge = 0x1.fep23F;

  // Where a running sum reaches its goal.
  struct Crossing {
    int index;
    uint64_t before;
    uint64_t goal;
  };

  __device__ __forceinline__ uint4* quads() const { return reinterpret_cast<uint4*>(memory_.counts); }
  __device__ __forceinline__ void increment(uint32_t byte_offset) {
    atomicAdd(reinterpret_cast<uint32_t*>(reinterpret_cast<char*>(memory_.counts) + byte_offset), 1U);
  }

  // The byte offsets of the bins of two logits, in the halves of a word.
  static __device__ __forceinline__ uint32_t byte_offsets(uint32_t pair) {
    constexpr uint32_t kBoth = 0x10001U;
    pair = without_negative_zeros<BFloat16>(pair);
    const uint32_t magnitude = pair & 0x7fff * kBoth;
    const uint32_t raised = __viaddmax_u16x2(__vminu2(magnitude, kBoth), kBaseBits * kBoth, magnitude);
    const uint32_t bits = __vminu2(raised, (kBaseBits + kBins / 2 - 1) * kBoth);
    return (bits * 4 - kBaseBits * kBoth * 4) | (pair & 0x8000 * kBoth);
  }

  // Groups, and ranks within them, count the values in falling order.
  static __device__ __forceinline__ int bin_of(int group, int rank) {
    return (group * kGroupBins + rank) ^ (group < kGroups / 2 ? kBins / 2 - 1 : 0);
  }
  static __device__ __forceinline__ float logit_of(int bin) {
    const uint32_t sign = bin < kBins / 2 ? 0 : 0x8000;
    return bin == 0 ? 0 : __uint_as_float((sign + kBaseBits + bin % (kBins / 2)) << 16);
  }
  static __device__ __forceinline__ int own_group(int i) { return i * kWarps + threadIdx.x / kWarp; }
  __device__ __forceinline__ uint4 quad_of(int group) const {
    return quads()[bin_of(group, 4 * lane_id()) / 4];
  }

  // Calls `visit(i, logit, count)` for this lane's four bins of the group, from the top down.
  template <class Visit>
  __device__ __forceinline__ void for_each_bin(int group, const Visit& visit) const {
    const uint4 quad = quad_of(group);
    const uint32_t counts[4] = {quad.x, quad.y, quad.z, quad.w};
#pragma unroll
    for (int i = 0; i < 4; ++i)
      visit(i, logit_of(bin_of(group, 4 * lane_id() + i)), group < kGroups / 2 ? counts[3 - i] : counts[i]);
  }
  template <class Visit>
  __device__ __forceinline__ void for_each_occupied_group(const Visit& visit) const {
    for (uint32_t bits = occupied_; bits != 0; bits &= bits - 1) visit(own_group(__ffs(bits) - 1));
  }

  // Among a warp's amounts, four to a lane, finds the one at which their running sum reaches
  // `goal_of(total)`.
  template <class GoalOf>
  static __device__ __forceinline__ Crossing find_crossing(const uint64_t (&amounts)[4],
                                                           const GoalOf& goal_of) {
    const uint64_t own = amounts[0] + amounts[1] + amounts[2] + amounts[3];
    const uint64_t through = warp_inclusive_sum(own);
    const uint64_t goal = goal_of(__shfl_sync(kAllLanes, through, kWarp - 1));
    uint64_t before = through - own;
    int index = 4 * lane_id();
    uint64_t sum = before;
#pragma unroll
    for (int i = 0; i < 3; ++i) {
      sum += amounts[i];
      if (sum < goal) before = sum, ++index;
    }
    const int lane = __ffs(__ballot_sync(kAllLanes, through >= goal)) - 1;
    return {__shfl_sync(kAllLanes, index, lane), __shfl_sync(kAllLanes, before, lane), goal};
  }

  // Finds the bin in which the running sum of `amount(logit, count)` reaches `goal_of(total)`, and has one
  // thread call `found(logit, count, sum before it, goal)`.
  template <class Amount, class GoalOf, class Found>
  __device__ __forceinline__ void find_threshold(const Amount& amount, const GoalOf& goal_of,
                                                 const Found& found) {
    for_each_occupied_group([&](int group) {
      decltype(amount(0.F, 0U)) own = 0;
      for_each_bin(group, [&](int, float logit, uint32_t count) { own += amount(logit, count); });
      own = warp_sum(own);
      if (lane_id() == 0) memory_.group_sums[group] = own;
    });
    __syncthreads();
    if (threadIdx.x < kWarp) {
      uint64_t amounts[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) amounts[i] = memory_.group_sums[4 * lane_id() + i];
      const Crossing group = find_crossing(amounts, goal_of);
      for_each_bin(group.index,
                   [&](int i, float logit, uint32_t count) { amounts[i] = amount(logit, count); });
      const Crossing rank = find_crossing(amounts, [&](uint64_t) { return group.goal - group.before; });
      const int bin = bin_of(group.index, rank.index);
      __syncwarp();
      if (lane_id() == 0) found(logit_of(bin), memory_.counts[bin], group.before + rank.before, group.goal);
    }
    __syncthreads();
  }

  __device__ __forceinline__ void find_top_k_threshold() {
    const uint64_t k = selection_.top_k;
    find_threshold([](float, uint32_t count) { return count; },
                   [&](uint64_t total) { return smaller(k, total); },
                   [&](float logit, uint32_t count, uint64_t before, uint64_t goal) {
                     selection_.set_top_k_threshold(logit, count, static_cast<uint32_t>(goal - before));
                   });
  }

  __device__ __forceinline__ void find_top_p_threshold() {
    const Tempering tempering = selection_.tempering;
    const float lowest = selection_.threshold;
    find_threshold(
        [&](float logit, uint32_t count) {
          return count * to_mass(logit >= lowest ? tempering.relative(logit) : 0);
        },
        [&](uint64_t total) { return selection_.top_p_goal(total + selection_.outside); },
        [&](float logit, uint32_t count, uint64_t before, uint64_t goal) {
          selection_.set_top_p_threshold(logit, count, before, goal - before);
        });
  }

  // The bins as a source for `sum_masses`. Empty bins above the top would have an infinite mass, but times a
  // count of 0 that is still 0 in integers.
  __device__ __forceinline__ auto bin_source() const {
    return [this](const auto& visit) {
      for_each_occupied_group([&](int group) {
        for_each_bin(group, [&](int, float logit, uint32_t count) { visit(logit, count); });
      });
    };
  }

  __device__ __forceinline__ void sum_row_mass(uint64_t* words) {
    sum_masses<false>(bin_source(), selection_.tempering, -kInfinity, words);
    BlockSteps::on_leader([&] { selection_.absorb(problem_, {Pass::RowMass}, words); });
  }

  __device__ __forceinline__ void sum_totals(uint64_t* words) {
    const PassFilter filter(selection_, {Pass::Total});
    const auto bins = bin_source();
    if (problem_.with_entropy) {
      sum_masses<true>(bins, filter.tempering, filter.lowest, words);
    } else {
      sum_masses<false>(bins, filter.tempering, filter.lowest, words);
    }
    if (problem_.vocabulary.full_entropy) sum_masses<true>(bins, filter.tempering, -kInfinity, words + 2);
    if (threadIdx.x == 0) selection_.absorb(problem_, {Pass::Total}, words);
  }

  const LogProbsProblem& problem_;
  DeviceSelection& selection_;
  Memory& memory_;
  uint32_t occupied_ = 0;  // bit i is for `own_group(i)`
};

}  // namespace moesaic::gpu

// The tokens of a row that a selection's thresholds keep, in the order of their ids.
//
// The row is cut into segments, and the warps of a block or cluster each tally a segment at a time: its mass
// above the threshold, and its logits on it. The kept ties are a run of all ties, so the tally of any prefix
// of the row gives the prefix's kept mass and kept count. One warp then finds a point of the mass by scans
// over its lanes: among the segments, among the vectors of one, and among the columns of those.
#pragma once

#include "cuda/ptx/cluster.cuh"
#include "ops/vocab/cuda/mass_accumulator.cuh"
#include "ops/vocab/cuda/segmented_row.cuh"
#include "ops/vocab/cuda/worker_memory.cuh"

namespace moesaic::gpu {

struct alignas(16) Tally {
  uint64_t mass;    // above the threshold
  uint64_t counts;  // of the logits above it, and in the high half of those on it

  __device__ __forceinline__ uint32_t above() const { return static_cast<uint32_t>(counts); }
  __device__ __forceinline__ uint32_t ties() const { return static_cast<uint32_t>(counts >> 32); }
  static __device__ __forceinline__ Tally of(uint64_t mass, uint32_t above, uint32_t ties) {
    return {mass, uint64_t{ties} << 32 | above};
  }
  __device__ __forceinline__ Tally operator+(Tally other) const {
    return {mass + other.mass, counts + other.counts};
  }
};

__device__ __forceinline__ Tally warp_sum(Tally tally) {
  return Tally::of(warp_sum(tally.mass), warp_sum(tally.above()), warp_sum(tally.ties()));
}

// What it takes to tally.
struct alignas(16) KeptRule {
  Tempering tempering;
  float threshold;
};

template <class T>
struct KeptSetMemory {
  Tally segments[kMaxSegments];
  SegmentedRow<T> row;
  KeptRule rule;
  int taken;         // segments that warps have started on, which may count past the last
  uint32_t reached;  // a lower bound on the finished ones' mass, without its low bits
  ClusterMbarrier has_rule;
  ClusterMbarrier has_tallies;
};

template <class T>
__device__ __forceinline__ KeptSetMemory<T>& kept_set_memory() {
  __shared__ KeptSetMemory<T> memory;
  return memory;
}

// A lane's share of a segment's tally. It is not inlined, so that the search finds it in the instruction
// cache. Counting in floats takes fewer instructions.
template <class T>
__device__ __noinline__ Tally tally_vectors(int segment, LaneOrder order) {
  const SegmentedRow<T> row = kept_set_memory<T>().row;
  const KeptRule rule = kept_set_memory<T>().rule;
  MassAccumulator mass;
  float above = 0;
  float ties = 0;
  row.for_each_vector(segment, order, [&](const auto& loaded, int) {
    if (RowStream<T>::largest_in(loaded) < rule.threshold) return;
#pragma unroll
    for (int i = 0; i < row.kWidth; ++i) {
      const float is_above = loaded[i] > rule.threshold;
      mass.add(is_above * Math<float>::exp2((loaded[i] - rule.tempering.top) * rule.tempering.rate));
      above += is_above;
      ties += static_cast<float>(loaded[i] == rule.threshold);
    }
  });
  return Tally::of(mass.total(), static_cast<uint32_t>(above), static_cast<uint32_t>(ties));
}

// Tallies a row's segments into the shared memory of the first of the `parts` blocks that share it.
template <class T>
class SegmentTallier {
 public:
  __device__ __forceinline__ explicit SegmentTallier(int parts) : parts_(parts) {}

  // One thread of each block calls it, and a barrier of the block or cluster comes between it and `run`.
  __device__ __forceinline__ void prepare(const RowStream<T>& row) const {
    memory_.row = SegmentedRow<T>(row);
    memory_.taken = memory_.row.segments();
    if (parts_ == 1) return;
    if (part_ == 0) {
      memory_.has_tallies.expect(2 * memory_.row.segments());
    } else {
      memory_.has_rule.expect(2);
    }
  }

  // All threads call it. `selection` is read only in the first block.
  __device__ __forceinline__ void run(const DeviceSelection& selection) const {
    share_rule(selection);
    const int segments = memory_.row.segments();
    const int share = (segments + parts_ - 1) / parts_;
    const int first = part_ * share;
    // Backwards, to start with what the read before left in L2.
    for (int i = min(first + share, segments) - 1 - warp_id(); i >= first; i -= blockDim.x / kWarp) {
      const Tally tally = warp_sum(tally_vectors<T>(i, LaneOrder::Interleaved));
      if (lane_id() == 0) send(tally, memory_.segments[i]);
    }
    if (part_ == 0 && parts_ > 1) memory_.has_tallies.wait();
    if (part_ == 0) __syncthreads();
  }

  // For a block alone, and a selection that knows the set's mass. It stops soon after `point`, which saves
  // half of the read on average. The warps take the segments in order, so that they tally a prefix of the
  // row.
  __device__ __forceinline__ void run_past(const DeviceSelection& selection, uint64_t point) const {
    constexpr int kLowBits = 31;
    if (threadIdx.x == 0) {
      memory_.taken = blockDim.x / kWarp;
      memory_.reached = 0;
    }
    share_rule(selection);
    const auto goal = static_cast<uint32_t>(point >> kLowBits);
    for (int i = warp_id(); i < memory_.row.segments(); i = __shfl_sync(kAllLanes, i, 0)) {
      const Tally tally = warp_sum(tally_vectors<T>(i, LaneOrder::Interleaved));
      if (lane_id() != 0) continue;
      memory_.segments[i] = tally;
      const auto own = static_cast<uint32_t>(tally.mass >> kLowBits);
      i = atomicAdd(&memory_.reached, own) + own > goal ? kMaxSegments : atomicAdd(&memory_.taken, 1);
    }
    __syncthreads();
  }

 private:
  __device__ __forceinline__ void share_rule(const DeviceSelection& selection) const {
    if (part_ != 0) return memory_.has_rule.wait();
    __syncthreads();
    if (threadIdx.x < parts_) {
      // A masked token is never kept.
      const KeptRule rule{selection.tempering, fmaxf(selection.threshold, -FLT_MAX)};
      auto* words = reinterpret_cast<uint64_t*>(&memory_.rule);
      if (threadIdx.x == 0) {
        memory_.rule = rule;
      } else {
        memory_.has_rule.store(threadIdx.x, words, bit_cast<uint64_t>(rule.tempering));
        memory_.has_rule.store(threadIdx.x, words + 1, __float_as_uint(rule.threshold));
      }
    }
    __syncthreads();
  }

  __device__ __forceinline__ void send(Tally tally, Tally& slot) const {
    if (parts_ == 1) {
      slot = tally;
    } else {
      memory_.has_tallies.store(0, &slot.mass, tally.mass);
      memory_.has_tallies.store(0, &slot.counts, tally.counts);
    }
  }

  KeptSetMemory<T>& memory_ = kept_set_memory<T>();
  const int part_ = block_in_cluster();
  const int parts_;
};

// A warp's view of the set, once the segments are tallied. All its lanes make each call.
template <class T>
class KeptSet {
 public:
  __device__ __forceinline__ KeptSet(const DeviceSelection& selection, bool prefers_high_ids)
      : tie_mass_(selection.mass_of(rule_.threshold)) {
    const Tally total = tally_before(tallied());
    const bool whole = tallied() == row_.segments();
    const uint32_t ties = whole ? total.ties() : selection.own_ties;
    const bool split = selection.split && selection.threshold > -kInfinity;
    ties_kept_ = split ? min(selection.ties_kept, ties) : ties;
    first_kept_tie_ = prefers_high_ids ? ties - ties_kept_ : 0;
    mass_ = whole ? mass_of(total) : selection.kept.mass;
    size_ = size_of(total);
  }

  __device__ __forceinline__ uint64_t mass() const { return mass_; }
  // This and `list` need all the segments.
  __device__ __forceinline__ int size() const { return size_; }

  struct Drawn {
    int column;
    float logit;
  };

  // The first token at which the sum of the masses exceeds `point`, which must be below their total.
  __device__ __forceinline__ Drawn draw(uint64_t point) const {
    Tally before{};
    // The lane whose tally holds the point, or kWarp. The tallies of the lanes before it go into `before`.
    const auto choose = [&](Tally own) {
      const Tally through = before + Tally{warp_inclusive_sum(own.mass), warp_inclusive_sum(own.counts)};
      const int lane = first_lane_past(mass_of(through), point);
      if (lane > 0)
        before = {__shfl_sync(kAllLanes, through.mass, lane - 1),
                  __shfl_sync(kAllLanes, through.counts, lane - 1)};
      return lane;
    };
    const int segments = tallied();
    const int run = (segments + kWarp - 1) / kWarp;
    const int first = run * choose(tally_segments(run * lane_id(), min(run * (lane_id() + 1), segments), 1));
    const int segment = first + choose(first + lane_id() < segments ? tallies_[first + lane_id()] : Tally{});
    const ColumnRange columns =
        row_.columns_of(segment, choose(tally_vectors<T>(segment, LaneOrder::Consecutive)));
#pragma unroll 1
    for (int column = columns.begin;; column += kWarp) {
      const float logit = row_[column + lane_id()];
      const int lane = choose(tally_of(logit));
      if (lane < kWarp || column + kWarp >= columns.end)
        return {column + lane, __shfl_sync(kAllLanes, logit, lane)};
    }
  }

  // The block's warps together write the ids of the set.
  __device__ __forceinline__ void list(int32_t* ids) const {
    for (int segment = warp_id(); segment < row_.segments(); segment += blockDim.x / kWarp) {
      if (tallies_[segment].counts == 0) continue;
      Tally before = tally_before(segment);
      if (size_of(before + tallies_[segment]) == size_of(before)) continue;
      row_.for_each_vector(segment, LaneOrder::Interleaved, [&](const auto& loaded, int column) {
        list_vectors(loaded, column, before, ids);
      });
    }
  }

 private:
  __device__ __forceinline__ int tallied() const { return min(kept_set_memory<T>().taken, row_.segments()); }
  __device__ __forceinline__ uint32_t kept_ties(Tally prefix) const {
    return min(max(prefix.ties(), first_kept_tie_) - first_kept_tie_, ties_kept_);
  }
  __device__ __forceinline__ uint64_t mass_of(Tally prefix) const {
    return prefix.mass + kept_ties(prefix) * tie_mass_;
  }
  __device__ __forceinline__ int size_of(Tally prefix) const { return prefix.above() + kept_ties(prefix); }

  __device__ __forceinline__ Tally tally_of(float logit) const {
    const float relative = logit > rule_.threshold ? rule_.tempering.relative(logit) : 0;
    return Tally::of(to_mass(relative), logit > rule_.threshold, logit == rule_.threshold);
  }
  __device__ __forceinline__ Tally tally_segments(int first, int end, int stride) const {
    Tally sum{};
#pragma unroll 1
    for (int i = first; i < end; i += stride) sum = sum + tallies_[i];
    return sum;
  }
  __device__ __forceinline__ Tally tally_before(int segment) const {
    return warp_sum(tally_segments(lane_id(), segment, kWarp));
  }

  // Lists the lanes' consecutive vectors, and adds their counts to `before`.
  __device__ __forceinline__ void list_vectors(const typename SegmentedRow<T>::Vector128& loaded, int column,
                                               Tally& before, int32_t* ids) const {
    uint32_t above = 0;
    uint32_t ties = 0;
#pragma unroll
    for (int i = 0; i < row_.kWidth; ++i) {
      above |= loaded[i] > rule_.threshold ? 1U << i : 0;
      ties |= loaded[i] == rule_.threshold ? 1U << i : 0;
    }
    if (!__any_sync(kAllLanes, above | ties)) return;
    const uint64_t own = Tally::of(0, __popc(above), __popc(ties)).counts;
    const uint64_t through = before.counts + warp_inclusive_sum(own);
    Tally prefix{0, through - own};
    for (uint32_t bits = above | ties; bits != 0; bits &= bits - 1) {
      const int i = __ffs(bits) - 1;
      const int slot = size_of(prefix);
      prefix = prefix + Tally::of(0, above >> i & 1, ties >> i & 1);
      if (size_of(prefix) > slot && slot < size_) ids[slot] = column + i;
    }
    before.counts = __shfl_sync(kAllLanes, through, kWarp - 1);
  }

  const Tally* const tallies_ = kept_set_memory<T>().segments;
  const SegmentedRow<T>& row_ = kept_set_memory<T>().row;
  const KeptRule& rule_ = kept_set_memory<T>().rule;
  const uint64_t tie_mass_;
  uint32_t ties_kept_;
  uint32_t first_kept_tie_;
  uint64_t mass_;
  int size_;
};

}  // namespace moesaic::gpu

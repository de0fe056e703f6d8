// bfloat16 in one read: count each value in shared memory, then find the kept set in the counts.
//
// Magnitudes from 2^-24 to 255 have a bin each, in falling order of value. The rest share four bins, and a
// row where that could matter is handed back for the general search.
#pragma once

#include "ops/vocab/cuda/passes.cuh"

namespace moesaic::gpu {

struct HistogramMemory {
  static constexpr int kBins = 8192;

  alignas(16) uint32_t counts[kBins];
  float top;
};

template <int kThreads>
class ValueHistogram {
 public:
  using Memory = HistogramMemory;

  __device__ ValueHistogram(const LogProbsProblem& problem, DeviceSelection& selection, Memory& memory)
      : problem_(problem), selection_(selection), memory_(memory) {}

  __device__ __forceinline__ void clear() {
#pragma unroll
    for (int i = 0; i < kPerThread / 4; ++i) quads()[i * kThreads + threadIdx.x] = {};
  }

  // Counts one of `parts` equal parts of the row, and returns this thread's largest logit.
  __device__ __forceinline__ float count(const RowStream<BFloat16>& row, int part, int parts) {
    uint32_t tops = 0xff80ff80U;
    const auto note_top = [&](uint32_t pair) { asm("max.NaN.bf16x2 %0, %0, %1;" : "+r"(tops) : "r"(pair)); };
    const int share = (row.vectors + parts - 1) / parts;
    row.template for_each_vector<5>(part * share, min(row.vectors, (part + 1) * share),
                                    [&](const Vector<BFloat16>& loaded, int) {
#pragma unroll
                                      for (int w = 0; w < 4; ++w) {
                                        const uint32_t offsets = byte_offsets(loaded.words[w]);
                                        increment(offsets & 0xffffU);
                                        increment(offsets >> 16);
                                        note_top(loaded.words[w]);
                                      }
                                    });
    if (part == 0) {
      row.for_each_leftover([&](int column) {
        const uint32_t twice = row.row[column].bits * 0x10001U;
        increment(byte_offsets(twice) >> 16);
        note_top(twice);
      });
    }
    return MaxKeepingNaN{}(unpack_half<BFloat16>(tops, 0), unpack_half<BFloat16>(tops, 1));
  }

  // Adds the counts of a cluster's blocks into those of its first, and returns their largest logit.
  __device__ __forceinline__ float merge_cluster(float top, int part, int parts) {
#if __CUDA_ARCH__ >= 900
    const auto of_block = [&](int block) {
      return static_cast<Memory*>(__cluster_map_shared_rank(&memory_, block));
    };
    const auto synchronize = [] {
      __cluster_barrier_arrive();
      __cluster_barrier_wait();
    };
    if (threadIdx.x == 0) memory_.top = top;
    synchronize();
    top = of_block(lane_id() % parts)->top;
    for (int i = part * (kBins / 4 / parts) + threadIdx.x; i < (part + 1) * (kBins / 4 / parts);
         i += kThreads) {
      uint4 sum{};
#pragma unroll
      for (int block = 0; block < kMaxParts; ++block) {
        const uint4 own =
            block < parts ? reinterpret_cast<const uint4*>(of_block(block)->counts)[i] : uint4{};
        sum = {sum.x + own.x, sum.y + own.y, sum.z + own.z, sum.w + own.w};
      }
      reinterpret_cast<uint4*>(of_block(0)->counts)[i] = sum;
    }
    synchronize();
#endif
    return reduce_lanes<kMaxParts>(top, MaxKeepingNaN{});
  }

  // Does all the passes after the Max pass. It returns false if values that share a bin could change the
  // result; the selection must then be begun again.
  __device__ __forceinline__ bool select(uint64_t* words) {
    const Tempering tempering = selection_.tempering;
    const bool tiny_are_alike = kTiny - tempering.top == -kTiny - tempering.top;
    if (!(fabsf(tempering.top) < kHuge) ||
        (!tiny_are_alike && memory_.counts[kBins / 2 - 1] + memory_.counts[kBins / 2] > 0) ||
        (memory_.counts[kBins - 1] > 0 && tempering.exponent(-kHuge) > kWeightless)) {
      return false;
    }
#pragma unroll
    for (int i = 0; i < kPerThread / 4; ++i)
      reinterpret_cast<uint4*>(counts_)[i] = quads()[threadIdx.x * (kPerThread / 4) + i];
    if (selection_.joint) sum_row_mass(words);
    if (selection_.top_k > 0) find_top_k_threshold();
    if (selection_.has_top_p()) find_top_p_threshold();
    if (selection_.min_p > 0) BlockSteps::on_leader([&] { selection_.apply_min_p(); });
    const float threshold = selection_.threshold;
    // A threshold among the weightless logits at the bottom matters only to a target down there.
    const float target = selection_.target_logit;
    if (fabsf(threshold) <= kTiny ||
        (threshold > -kInfinity && threshold <= -kHuge && target > -kInfinity && target <= -kHuge))
      return false;
    if (selection_.needs_total(problem_)) sum_totals(words);
    return true;
  }

 private:
  static constexpr int kBins = Memory::kBins;
  static constexpr int kMaxParts = LogProbsPlan::kMaxCluster;
  static constexpr int kPerThread = kBins / kThreads;
  static constexpr uint32_t kTinyBits = 103U << 7;
  static constexpr uint32_t kHugeBits = kTinyBits + kBins / 2 - 1;
  static constexpr float kTiny = 0x1p-24F;
  static constexpr float kHuge = 255;
  static constexpr float kWeightless = -160;  // an exponent whose probability is 0 in float32

  __device__ __forceinline__ uint4* quads() { return reinterpret_cast<uint4*>(memory_.counts); }
  __device__ __forceinline__ void increment(uint32_t byte_offset) {
    atomicAdd(reinterpret_cast<uint32_t*>(reinterpret_cast<char*>(memory_.counts) + byte_offset), 1U);
  }

  // The byte offsets of the bins of two logits, in the halves of a word. A magnitude lies some steps above
  // kTiny. Its bin is that many before the middle of the histogram, or after it if the logit is negative.
  static __device__ __forceinline__ uint32_t byte_offsets(uint32_t pair) {
    constexpr uint32_t kBoth = 0x10001U;
    const uint32_t size = __vminu2(__vmaxu2(pair & 0x7fff7fffU, kTinyBits * kBoth), kHugeBits * kBoth);
    const uint32_t steps = size * 4 - kTinyBits * kBoth * 4;
    return steps ^ (((pair >> 13) & (4 * kBoth)) + (kBins / 2 - 1) * 4 * kBoth);
  }

  // Calls `visit(logit, count)` for this thread's bins that are not empty, from the top down.
  template <class Visit>
  __device__ __forceinline__ void for_each_bin(const Visit& visit) const {
    const int first = threadIdx.x * kPerThread;
    const bool negative = first >= kBins / 2;
    const uint32_t bits = (negative ? 0x8000U + kTinyBits + first - kBins / 2 : kHugeBits - first) << 16;
    const uint32_t step = negative ? 0x10000U : 0U - 0x10000U;
    uint32_t any = 0;
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) any |= counts_[i];
    if (any == 0) return;
#pragma unroll
    for (int i = 0; i < kPerThread; ++i) visit(__uint_as_float(bits + i * step), counts_[i]);
  }

  // Finds the bin in which the running sum of `amount(logit, count)` reaches `goal_of(total)`, and has its
  // thread call `found(logit, count, sum before it, goal)`.
  template <class Amount, class GoalOf, class Found>
  __device__ __forceinline__ void find_threshold(const Amount& amount, const GoalOf& goal_of,
                                                 const Found& found) {
    decltype(amount(0.F, 0U)) own = 0;
    for_each_bin([&](float logit, uint32_t count) { own += amount(logit, count); });
    auto [before, total] = block_exclusive_sum(own);
    const auto goal = goal_of(total);
    if (before < goal && goal <= before + own) {
      float threshold = 0;
      uint32_t ties = 0;
      auto through = before;
      for_each_bin([&](float logit, uint32_t count) {
        if (through < goal) threshold = logit, ties = count, before = through;
        through += amount(logit, count);
      });
      found(threshold, ties, before, goal);
    }
    __syncthreads();
  }

  __device__ __forceinline__ void find_top_k_threshold() {
    const uint32_t k = selection_.top_k;
    find_threshold([](float, uint32_t count) { return count; }, [&](uint32_t total) { return min(k, total); },
                   [&](float logit, uint32_t count, uint32_t before, uint32_t goal) {
                     selection_.set_top_k_threshold(logit, count, goal - before);
                   });
  }

  __device__ __forceinline__ void find_top_p_threshold() {
    const Tempering tempering = selection_.tempering;
    const float lowest = selection_.threshold;
    const uint64_t outside = selection_.outside;
    find_threshold(
        [&](float logit, uint32_t count) {
          return count * to_mass(logit >= lowest ? Math<float>::exp2(tempering.exponent(logit)) : 0);
        },
        [&](uint64_t total) { return selection_.top_p_goal(total + outside); },
        [&](float logit, uint32_t count, uint64_t before, uint64_t goal) {
          selection_.set_top_p_threshold(logit, count, before, goal - before);
        });
  }

  // The bins as a source for `sum_masses`. Empty bins above the top would have an infinite mass, but times a
  // count of 0 that is still 0 in integers.
  __device__ __forceinline__ auto bin_source() const {
    return [this](const auto& visit) {
      for_each_bin([&](float logit, uint32_t count) { visit(logit, 0, count); });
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
  alignas(16) uint32_t counts_[kPerThread];
};

}  // namespace moesaic::gpu

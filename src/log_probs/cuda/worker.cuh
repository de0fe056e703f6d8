// A block as the Worker of drivers.h. It serves every dtype and magnitude.
//
// Sweeping the row once per digit would read it many times. So the first read also fills a coarse histogram,
// which tells roughly where the edge lies, the second lists the logits near there in shared memory, and the
// digits are swept over that list. The whole row is swept only if the list overflows or misses the edge.
#pragma once

#include "log_probs/cuda/row_stream.cuh"
#include "log_probs/drivers.h"

namespace moesaic::cuda {

using DeviceSelection = Selection<Math<float>>;

template <int kListCapacity>
struct WorkerMemory {
  static constexpr int kCoarseBins = 2048;
  union {
    uint32_t coarse[kCoarseBins];
    uint32_t bins[2][kBinWords][kWarp];  // low and high halves, with a column per lane against bank conflicts
  };
  uint32_t list[kListCapacity];
  uint32_t listed;
  int first_bin;
  int last_bin;
};

// In a function that is not inlined, atomicAdd would not know that this is shared memory, and be slower.
__device__ __forceinline__ uint32_t add_shared(uint32_t* counter, uint32_t amount) {
  uint32_t before;
  asm volatile("atom.shared.add.u32 %0, [%1], %2;"
               : "=r"(before)
               : "r"(static_cast<uint32_t>(__cvta_generic_to_shared(counter))), "r"(amount));
  return before;
}

struct ListedKeys {
  const uint32_t* keys;
  int count;

  __device__ int size() const { return count; }
  __device__ KeyCount operator[](int i) const { return {keys[i], 1}; }
};

template <class T, int kListCapacity>
class BlockWorker {
 public:
  using Memory = WorkerMemory<kListCapacity>;
  DeviceSelection& selection;
  uint64_t* words;

  __device__ BlockWorker(const LogProbsTask& task, int64_t token, DeviceSelection& state,
                         uint64_t* sweep_words, Memory& memory)
      : selection(state), words(sweep_words), task_(task), token_(token), memory_(memory) {}

  template <class Step>
  static __device__ __forceinline__ void lead(const Step& step) {
    __syncthreads();
    if (threadIdx.x == 0) step();
    __syncthreads();
  }
  template <class Step>
  static __device__ __forceinline__ void for_each(int count, const Step& step) {
    __syncthreads();
    for (int i = threadIdx.x; i < count; i += blockDim.x) step(i);
    __syncthreads();
  }

  __device__ __noinline__ void sweep_row(Sweep sweep) {
    const Vocabulary& vocabulary = task_.vocabulary;
    const auto whole_row = [&](const auto& visit) {
      row().for_each([&](float logit, uint32_t key) { visit(logit, key, 1U); });
    };
    const ReplayedKeys replayed{vocabulary, token_};
    if (sweep.kind == Sweep::Total && vocabulary.replays) {
      sweep_list(replayed, sweep);
    } else {
      run(whole_row, sweep);
    }
    if (sweep.kind == Sweep::Total && vocabulary.full_entropy) {
      sum_masses<true>(whole_row, {selection.full_top, selection.tempering.rate}, -kInfinity, words + 2);
    }
    if (sweep.kind != Sweep::Extent) return;
    if (threadIdx.x == 0) words[kTargetKey] = replayed.key_of(selection.target);
    if (vocabulary.replays) add_replayed_extent(replayed);
  }

  template <class List>
  __device__ __noinline__ void sweep_list(const List list, Sweep sweep) {
    const KeyFormat format = selection.format;
    run(
        [&](const auto& visit) {
          for (int i = threadIdx.x; i < list.size(); i += blockDim.x) {
            const KeyCount entry = list[i];
            if (entry.count != 0) visit(format.value(entry.key), entry.key, entry.count);
          }
        },
        sweep);
  }

  __device__ __noinline__ uint32_t count_ties_before() const {
    const ColumnRange range = columns_before(task_.vocabulary, selection.target);
    const float target = selection.target_logit;
    uint32_t ties = 0;
    RowStream<T>(row().row + range.begin, range.end - range.begin).for_each([&](float logit, uint32_t) {
      ties += logit == target;
    });
    return reduce_block(ties, Sum{});
  }

  // Everything between Selection::begin and Selection::finish, on one rank.
  __device__ __noinline__ void select() {
    SweepPlan plan = whole_plan(task_, selection);
    if (selection.top_k == 0 && !selection.has_top_p()) {
      sweep_extent(*this, task_);
      return sweep_all(plan, false);
    }
    const bool listed = list_near_edge();
    // Under top-k the list holds the whole kept set; under top-p alone, only its edge.
    const bool list_has_total = selection.top_k > 0 && !task_.vocabulary.full_entropy;
    run_sweeps(*this, task_, {Sweep::Extent}, plan, [&](Sweep sweep) {
      listed && (sweep.is_digit() || list_has_total) ? sweep_list(list(), sweep) : sweep_row(sweep);
    });
  }

  __device__ void list_best(void* best) {
    const bool listed = list_near_edge();
    sweep_all({selection.format.bits(), true}, listed);
    if (!selection.is_live()) return;
    const KeyFormat format = selection.format;
    const uint32_t edge = format.key(selection.edge);
    const ListedKeys near_edge = list();
    lead([&] { memory_.listed = 0; });
    const auto append = [&](float, uint32_t key) {
      if (key > edge) store_key(best, format, add_shared(&memory_.listed, 1), key);
    };
    if (!listed) return row().template for_each<1>(append);
    for (int i = threadIdx.x; i < near_edge.size(); i += blockDim.x) append(0, near_edge[i].key);
  }

  template <bool kWithSpread, class Source>
  static __device__ __forceinline__ void sum_masses(const Source& source, Tempering tempering, float lowest,
                                                    uint64_t* to) {
    MassSums sums{};
    source([&](float logit, uint32_t, uint32_t count) {
      const float exponent = tempering.exponent(logit);
      sums.add(exponent, logit >= lowest ? Math<float>::exp2(exponent) : 0, count, kWithSpread);
    });
    sums.mass = reduce_block(sums.mass, Sum{});
    if (kWithSpread) sums.spread = reduce_block(sums.spread, Sum{});
    if (threadIdx.x != 0) return;
    to[0] = sums.mass;
    to[1] = sums.spread;
  }

 private:
  // Linear in the tempered logit, with 32 bins to a factor of 2, centred on a first guess of the row's top.
  struct CoarseScale {
    static constexpr float kBinsPerBit = 32;
    static constexpr int kLast = Memory::kCoarseBins - 1;
    float slope;
    float offset;

    __device__ __forceinline__ float position(float logit) const { return fmaf(logit, slope, offset); }
    __device__ __forceinline__ int bin(float logit) const {
      return __float_as_int(fminf(fmaxf(position(logit), 0), kLast) + 0x1p23F) & kLast;
    }
  };

  __device__ __forceinline__ RowStream<T> row() const {
    return {task_.vocabulary.logits.at<T>(token_), task_.vocabulary.columns};
  }
  __device__ __forceinline__ ListedKeys list() const {
    return {memory_.list, static_cast<int>(memory_.listed)};
  }

  __device__ __forceinline__ void sweep_all(const SweepPlan& plan, bool listed) {
    run_sweeps(*this, task_, {Sweep::Extent}, plan,
               [&](Sweep sweep) { listed ? sweep_list(list(), sweep) : sweep_row(sweep); });
  }

  // `source(visit)` calls `visit(logit, key, count)` for this thread's share.
  template <class Source>
  __device__ __forceinline__ void run(const Source& source, Sweep sweep) {
    const SweepFilter filter(selection, sweep);
    if (sweep.kind == Sweep::Extent) {
      float top = -kInfinity;
      source([&](float logit, uint32_t, uint32_t) { top = MaxKeepingNaN{}(top, logit); });
      top = block_top(top);
      if (threadIdx.x == 0) words[kRowTopKey] = selection.format.key(top);
    } else if (sweep.is_digit()) {
      fill_bins(source, filter);
    } else if (task_.with_entropy) {
      sum_masses<true>(source, filter.tempering, filter.lowest, words);
    } else {
      sum_masses<false>(source, filter.tempering, filter.lowest, words);
    }
  }

  template <class Source>
  __device__ __forceinline__ void fill_bins(const Source& source, const SweepFilter& filter) {
    auto& bins = memory_.bins;
    for_each(sizeof(bins) / sizeof(uint4), [&](int i) { reinterpret_cast<uint4*>(bins)[i] = {}; });
    const int lane = lane_id();
    const bool counts = filter.sweep.adds_counts();
    source([&](float logit, uint32_t key, uint32_t count) {
      if (!filter.has_prefix(key) || logit < filter.lowest) return;
      const int bin = filter.bin(key);
      if (counts) {
        add_shared(&bins[bin % 2][bin / 2][lane], count);
        return;
      }
      // Shared memory has no 64-bit add, so the thread that overflows the low half carries.
      const uint64_t mass = count * to_mass(Math<float>::exp2(filter.tempering.exponent(logit)));
      const uint32_t before = add_shared(&bins[0][bin][lane], static_cast<uint32_t>(mass));
      add_shared(&bins[1][bin][lane], static_cast<uint32_t>((mass + before) >> 32));
    });
    for_each(kBinWords, [&](int word) {
      uint64_t sum = 0;
#pragma unroll 8
      for (int i = 0; i < kWarp; ++i)
        sum += bins[0][word][i ^ word] | uint64_t{bins[1][word][i ^ word]} << 32;
      words[word] = sum;
    });
  }

  __device__ void add_replayed_extent(const ReplayedKeys& replayed) {
    uint32_t top = 0;
    uint32_t verdict = 0;
    for (int i = threadIdx.x; i < replayed.size(); i += blockDim.x) {
      top = max(top, replayed[i].key);
      verdict = max(verdict, uint32_t{replayed.verdict(i, selection.target)});
    }
    top = reduce_block(top, Max{});
    verdict = reduce_block(verdict, Max{});
    if (threadIdx.x != 0) return;
    words[kKeptTopKey] = top;
    words[kKeptVerdict] = verdict;
  }

  // Does the Extent sweep too. Returns whether the list holds the edge.
  __device__ __noinline__ bool list_near_edge() {
    const CoarseScale scale = fill_coarse_histogram();
    if (!selection.is_live()) return false;
    if (selection.top_k > 0) {
      find_top_k_bin();
      return list_bins<false>(scale);
    }
    find_top_p_bins(scale);
    return list_bins<true>(scale);
  }

  __device__ __forceinline__ CoarseScale fill_coarse_histogram() {
    const RowStream<T> logits = row();
    const uint32_t target_key =
        threadIdx.x == 0 ? ReplayedKeys{task_.vocabulary, token_}.key_of(selection.target) : 0;
    float top = threadIdx.x < logits.columns ? to_float(logits.row[threadIdx.x]) : -kInfinity;
    for_each(Memory::kCoarseBins / 4, [&](int i) { reinterpret_cast<uint4*>(memory_.coarse)[i] = {}; });
    const float guess = block_top(top);
    const float slope = -fminf(selection.tempering.rate, 1e6F) * CoarseScale::kBinsPerBit;
    const CoarseScale scale{slope, Memory::kCoarseBins / 2 - (fabsf(guess) < 1e20F ? guess * slope : 0)};
    uint32_t* coarse = memory_.coarse;
    logits.for_each([&](float logit, uint32_t) {
      top = MaxKeepingNaN{}(top, logit);
      add_shared(&coarse[scale.bin(logit)], 1U);
    });
    top = block_top(top);
    lead([&] {
      selection.set_extent(top, selection.format.value(target_key));
      memory_.listed = 0;
      memory_.first_bin = selection.top_k > 0 ? 0 : CoarseScale::kLast;
      memory_.last_bin = selection.top_k > 0 ? CoarseScale::kLast : 0;
    });
    return scale;
  }

  // Calls `visit(bin, sum before it, sum through it, total)` for this thread's run of coarse bins.
  template <class Amount, class Visit>
  __device__ __forceinline__ void scan_coarse(const Amount& amount, const Visit& visit) {
    const int run = Memory::kCoarseBins / blockDim.x;
    decltype(amount(0)) own = 0;
    for (int bin = threadIdx.x * run; bin < (threadIdx.x + 1) * run; ++bin) own += amount(bin);
    auto [before, total] = block_exclusive_sum(own);
    for (int bin = threadIdx.x * run; own > 0 && bin < (threadIdx.x + 1) * run; ++bin) {
      const auto through = before + amount(bin);
      visit(bin, before, through, total);
      before = through;
    }
    __syncthreads();
  }

  __device__ __forceinline__ void find_top_k_bin() {
    const uint32_t k = selection.top_k;
    scan_coarse([&](int bin) { return memory_.coarse[bin]; },
                [&](int bin, uint32_t before, uint32_t through, uint32_t) {
                  if (before < k && through >= k) memory_.last_bin = bin;
                });
  }

  // A bin's mass is known to 1.1%, which moves the share above a bin by at most 2.2% of p (1 - p).
  __device__ __forceinline__ void find_top_p_bins(CoarseScale scale) {
    const float top = scale.position(selection.tempering.top);
    const auto p = static_cast<float>(selection.top_p);
    const float margin = 0.025F * p * (1 - p) + 2e-6F;
    const auto estimate = [&](int bin) {
      const float each = Math<float>::exp2(fminf((top - bin) * (1 / CoarseScale::kBinsPerBit), 1));
      return memory_.coarse[bin] * each + (bin == 0 && top < 0 ? 1 : 0);
    };
    scan_coarse(estimate, [&](int bin, float before, float through, float total) {
      if (through < (p - margin) * total || before > (p + margin) * total) return;
      atomicMin(&memory_.first_bin, bin);
      atomicMax(&memory_.last_bin, bin);
    });
  }

  // With kMasses, also tells the search how much mass lies above and outside the list.
  template <bool kMasses>
  __device__ __forceinline__ bool list_bins(CoarseScale scale) {
    const int first = memory_.first_bin;
    const int last = memory_.last_bin;
    const Tempering tempering = selection.tempering;
    uint64_t above = 0;
    uint64_t total = 0;
    uint64_t near = 0;
    row().for_each([&](float logit, uint32_t key) {
      const int bin = scale.bin(logit);
      const uint64_t mass = kMasses ? to_mass(Math<float>::exp2(tempering.exponent(logit))) : 0;
      total += mass;
      if (bin > last) return;
      if (kMasses && bin < first) {
        above += mass;
        return;
      }
      near += mass;
      const int slot = add_shared(&memory_.listed, 1);
      if (slot < kListCapacity) memory_.list[slot] = key;
    });
    __syncthreads();
    if (!kMasses || memory_.listed > kListCapacity) return memory_.listed <= kListCapacity;
    above = reduce_block(above, Sum{});
    total = reduce_block(total, Sum{});
    near = reduce_block(near, Sum{});
    const uint64_t goal = selection.top_p_goal(total);
    if (goal <= above || goal > above + near) return false;
    lead([&] {
      selection.above = above;
      selection.outside = total - near;
    });
    return true;
  }

  const LogProbsTask& task_;
  int64_t token_;
  Memory& memory_;
};

}  // namespace moesaic::cuda

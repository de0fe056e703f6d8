// Two candidate filters. Each lists in shared memory the keys of a row that lie near the threshold of its
// kept set. Both do the Max pass on the way, and return what the list holds.
#pragma once

#include "ops/vocab/cuda/row_parts.cuh"

namespace moesaic::gpu {

inline constexpr int kIndexStride = 128;  // see ThreadTopFilter::kIndexRange

// The least logit that a list of the top k needs. Those under it have no mass and no gradient, and none of
// them can be a kept target, so it makes no difference whether top-k keeps them. This leaves out the masked
// logits of a row that allows fewer than k. A shard cannot tell where the target lies, and leaves out only
// -inf.
__device__ __forceinline__ float least_relevant_logit() {
  const Vocabulary& vocabulary = token_state().problem.vocabulary;
  const DeviceSelection& selection = token_state().selection;
  if (vocabulary.columns < vocabulary.size || token_state().needs_underflows) return -FLT_MAX;
  const float underflows = selection.tempering.top + kUnderflowExponent / selection.tempering.rate;
  const float target = selection.target_logit > -kInfinity ? selection.target_logit : kInfinity;
  return fmaxf(fminf(underflows, target), -FLT_MAX);
}

// For a top-k of at most half the block's threads, in one read. Each thread keeps the largest logits of its
// best few vectors, its peaks. The k-th best of the threads' peaks is a bound that k logits reach, and only
// the vectors that reach it are read again. The list gets the keys' columns.
template <class T, int kListCapacity>
class ThreadTopFilter : BlockSteps {
 public:
  __device__ __forceinline__ Listed list() {
    const float top = block_top(find_peaks());
    on_leader([&] {
      selection_.set_max(top, selection_.format.value(target_.key()));
      state_.listed = 0;
    });
    if (!selection_.is_live()) return Listed::Nothing;
    find_bound();
    // If even a thread's last peak reaches the bound, vectors that it did not keep may reach it too. Its warp
    // then reads all that thread's vectors again.
    const bool overflowed = peaks_[kPeaks - 1] >= bound_;
    // Rows of many equal logits end here, before they are read again for nothing.
    if (__syncthreads_count(overflowed) > blockDim.x / 4) return list_if_constant(top);
    Vector128 vectors[kPeaks - 1] = {};
#pragma unroll
    for (int j = 0; j < kPeaks - 1; ++j) {
      if (!overflowed && peaks_[j] >= bound_) vectors[j] = row_.vector(index_of(peaks_[j]));
    }
#pragma unroll
    for (int j = 0; j < kPeaks - 1; ++j) {
      if (!overflowed && peaks_[j] >= bound_) append(vectors[j], index_of(peaks_[j]));
    }
    for (uint32_t lanes = __ballot_sync(kAllLanes, overflowed); lanes != 0; lanes &= lanes - 1) {
      const int thread = threadIdx.x - lane_id() + __ffs(lanes) - 1;
      for (int i = thread + lane_id() * blockDim.x; i < row_.vectors; i += kWarp * blockDim.x)
        append(row_.vector(i), i);
    }
    row_.for_each_leftover(
        [&](int column) { append(to_float(row_.row[column]), KeyFormat::of(row_.row[column]), column); });
    on_leader([&] { state_.knows_columns = state_.listed <= kListCapacity; });
    return state_.knows_columns ? Listed::KeptSet : Listed::Nothing;
  }

 private:
  using Vector128 = typename RowStream<T>::Vector128;
  static constexpr int kPerWord = Vector128::kPerWord;
  static constexpr int kPeaks = 4;
  // A peak is a vector's largest logit as a key, whose low bits give way to the vector's index. Blocks are
  // multiples of kIndexStride threads, so the thread knows the rest of it.
  static constexpr uint32_t kIndexRange = kMaxVocabulary / 4 / kIndexStride;

  static __device__ __forceinline__ int index_of(uint32_t peak) {
    return peak % kIndexRange * kIndexStride + threadIdx.x % kIndexStride;
  }

  // Returns this thread's largest logit.
  __device__ __forceinline__ float find_peaks() {
    float top = -kInfinity;
    row_.for_each_vector(0, row_.vectors, [&](const Vector128& loaded, uint32_t index) {
      const float largest = RowStream<T>::largest_in(loaded);
      top = MaxKeepingNaN{}(top, largest);
#pragma unroll
      for (const uint32_t word : loaded.words) least_.words[0] = min_packed<T>(least_.words[0], word);
      uint32_t peak = (ordered_key(largest) & ~(kIndexRange - 1)) | index / kIndexStride;
#pragma unroll
      for (uint32_t& kept : peaks_) {
        const uint32_t lesser = min(kept, peak);
        kept = max(kept, peak);
        peak = lesser;
      }
    });
    row_.for_each_leftover([&](int column) { top = MaxKeepingNaN{}(top, to_float(row_.row[column])); });
    return top;
  }

  // A row of one value, as a hidden state of zeros gives, is a list of one entry.
  __device__ __forceinline__ Listed list_if_constant(float top) {
    bool constant = least_[0] >= top && least_[kPerWord - 1] >= top;
    row_.for_each_leftover([&](int column) { constant &= to_float(row_.row[column]) == top; });
    if (!__syncthreads_and(constant)) return Listed::Nothing;
    on_leader([&] {
      memory_.keys[0] = selection_.format.key(top);
      memory_.counts_or_columns[0] = row_.columns;
      state_.listed = 1;
    });
    return Listed::KeptSet;
  }

  __device__ __forceinline__ void find_bound() {
    const int k = selection_.top_k;
    for (uint32_t bit = 1U << 31; bit >= kIndexRange; bit /= 2)
      bound_ |= __syncthreads_count(peaks_[0] >= (bound_ | bit)) >= k ? bit : 0;
    // This is above 0, so a peak that was never set does not reach the bound.
    bound_ = max(bound_, ordered_key(least_relevant_logit()) & ~(kIndexRange - 1));
  }

  __device__ __forceinline__ void append(const Vector128& loaded, int index) const {
#pragma unroll
    for (int i = 0; i < row_.kWidth; ++i)
      append(loaded[i], row_.key_in(loaded, i), row_.head + index * row_.kWidth + i);
  }
  __device__ __forceinline__ void append(float logit, uint32_t key, int column) const {
    if (ordered_key(logit) < bound_) return;
    const int slot = atomicAdd(&state_.listed, 1U);
    if (slot >= kListCapacity) return;
    memory_.keys[slot] = key;
    memory_.counts_or_columns[slot] = column;
  }

  TokenState& state_ = token_state();
  DeviceSelection& selection_ = state_.selection;
  const RowStream<T> row_ = token_row<T>();
  const TargetLogit<T> target_{row_};
  WorkerMemory<kListCapacity>& memory_ = block_memory<WorkerMemory<kListCapacity>>();
  uint32_t peaks_[kPeaks] = {};
  uint32_t bound_ = 0;
  Vector<T, kPerWord> least_ = Vector<T, kPerWord>::generate([](int) { return kInfinity; });
};

// For any filter, in two reads. The first fills a coarse histogram, which tells roughly where the thresholds
// lie. The second lists the top k if they fit. Otherwise it lists a window of bins round each threshold, and
// sums the masses outside them. With kMayShare, a cluster may read the row in parts.
template <class T, int kListCapacity, bool kMayShare>
class HistogramFilter : BlockSteps {
 public:
  using Memory = WorkerMemory<kListCapacity>;

  // The first read. Returns what the second should list.
  __device__ __forceinline__ Listed survey() {
    const CoarseScale scale = fill_coarse_histogram();
    if (!selection_.is_live()) return Listed::Nothing;
    if (selection_.top_k > 0) {
      find_top_k_bin();
      // A crowded last bin may yet fit, since repeated and masked logits take no room.
      if (windows_.before_cut <= kListCapacity / 2 || count_through_cut() <= kListCapacity)
        return Listed::KeptSet;
    }
    if (selection_.has_top_p()) find_top_p_bins(scale);
    return Listed::Thresholds;
  }

  // The second read is one of these two. It starts with what the first left in L2.
  __device__ __forceinline__ Listed list_top_k() {
    const CoarseScale scale = windows_.scale;
    const int cut = windows_.cut;
    const float least = least_relevant_logit();
    Appender appender;
    part().reversed().for_each([&](float logit, uint32_t key) {
      if (scale.bin(logit) <= cut && logit >= least) appender.add(key);
    });
    appender.finish();
    return all_fit() ? Listed::KeptSet : Listed::Nothing;
  }

  __device__ __forceinline__ Listed list_windows() {
    const CoarseScale scale = windows_.scale;
    const int cut = windows_.cut;
    const int first = selection_.has_top_p() ? min(windows_.first, cut) : cut;
    const int last = selection_.has_top_p() ? min(windows_.last, cut) : cut;
    const bool has_cut = cut < kCoarseBins;
    // Most logits lie past the windows, and their position shows it in fewer steps than their bin.
    const int farthest = has_cut ? cut : last;
    const float reach = farthest == CoarseScale::kLast ? kInfinity : farthest + 0.5F;
    const Tempering tempering = selection_.tempering;
    uint64_t total = 0;
    uint64_t above = 0;
    uint64_t inside = 0;
    uint64_t between = 0;
    Appender appender;
    part().reversed().for_each([&](float logit, uint32_t key) {
      const uint64_t mass = to_mass(tempering.relative(logit));
      total += mass;
      if (scale.position(logit) > reach) return;
      const int bin = scale.bin(logit);
      if (bin < first) {
        above += mass;
      } else if (bin <= last || bin == cut) {
        inside += bin <= last ? mass : 0;
        appender.add(key);
      } else if (bin < cut) {
        between += mass;
      }
    });
    appender.finish();
    uint32_t listed_before_cut = 0;
    for (int bin = first + threadIdx.x; bin <= last && bin < cut; bin += blockDim.x)
      listed_before_cut += memory_.coarse[bin];
    listed_before_cut = reduce_block(listed_before_cut, Sum{});
    between = reduce_block(has_cut ? between : total - above - inside, Sum{});
    above = reduce_block(above, Sum{});
    inside = reduce_block(inside, Sum{});
    on_leader([&] {
      windows_.unlisted = windows_.before_cut - listed_before_cut;
      windows_.mass_above = above;
      windows_.mass_inside = inside;
      windows_.mass_between = between;
    });
    return all_fit() ? Listed::Thresholds : Listed::Nothing;
  }

 private:
  // A thread's way into the list. Equal keys in succession become one entry, so that ties do not overflow it.
  class Appender {
   public:
    __device__ __forceinline__ void add(uint32_t key) {
      if (key != run_.key) flush();
      run_ = {key, run_.count + 1};
    }
    // Called by the whole block.
    __device__ __forceinline__ void finish() {
      flush();
      __syncthreads();
    }

   private:
    __device__ __forceinline__ void flush() {
      if (run_.count == 0) return;
      const int slot = atomicAdd(&token_state().listed, 1U);
      if (slot < kListCapacity) {
        block_memory<Memory>().keys[slot] = run_.key;
        block_memory<Memory>().counts_or_columns[slot] = run_.count;
      }
      run_.count = 0;
    }

    KeyCount run_{};
  };

  __device__ __forceinline__ RowStream<T> part() const { return kMayShare ? own_part(row_) : row_; }

  // Completes the list, and returns whether it holds all candidates.
  __device__ __forceinline__ bool all_fit() const {
    if (kMayShare && state_.parts > 1) pool_lists<kListCapacity>();
    return state_.listed <= kListCapacity;
  }

  __device__ __forceinline__ CoarseScale fill_coarse_histogram() {
    float top = threadIdx.x < row_.columns ? to_float(row_.row[threadIdx.x]) : -kInfinity;
    for_each(kCoarseBins / 4, [&](int i) { reinterpret_cast<uint4*>(memory_.coarse)[i] = {}; });
    const float guess = block_top(top);
    const float slope = -fminf(selection_.tempering.rate, 1e6F) * CoarseScale::kBinsPerBit;
    const CoarseScale scale{slope, kCoarseBins / 2 - (fabsf(guess) < 1e20F ? guess * slope : 0)};
    uint32_t* coarse = memory_.coarse;
    part().for_each([&](float logit, uint32_t) {
      top = MaxKeepingNaN{}(top, logit);
      atomicAdd(&coarse[scale.bin(logit)], 1U);
    });
    top = block_top(top);
    if (kMayShare && state_.parts > 1) top = pool_counts(top);
    on_leader([&] {
      selection_.set_max(top, selection_.format.value(target_.key()));
      state_.listed = 0;
      windows_ = {.scale = scale, .first = CoarseScale::kLast, .last = 0, .cut = kCoarseBins};
    });
    return scale;
  }

  // Calls `visit(bin, sum before it, sum through it, total)` for this thread's run of coarse bins.
  template <class Amount, class Visit>
  __device__ __forceinline__ void scan_coarse(const Amount& amount, const Visit& visit) {
    const int run = kCoarseBins / blockDim.x;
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
    const uint32_t k = min(selection_.top_k, row_.columns);
    scan_coarse([&](int bin) { return memory_.coarse[bin]; },
                [&](int bin, uint32_t before, uint32_t through, uint32_t) {
                  if (before >= k || through < k) return;
                  windows_.cut = bin;
                  windows_.before_cut = before;
                });
  }
  __device__ __forceinline__ uint32_t count_through_cut() const {
    return windows_.before_cut + memory_.coarse[windows_.cut];
  }

  // A bin's mass is known to 1.1%, which moves the share above a bin by at most 2.2% of p (1 - p). Top-k may
  // also drop any part of its last bin.
  __device__ __forceinline__ void find_top_p_bins(CoarseScale scale) {
    const float top = scale.position(selection_.tempering.top);
    const auto p = static_cast<float>(selection_.top_p);
    const float margin = 0.025F * p * (1 - p) + 2e-6F;
    const int cut = selection_.joint ? kCoarseBins : windows_.cut;
    const auto estimate = [&](int bin) {
      const float each = Math<float>::exp2(fminf((top - bin) * (1 / CoarseScale::kBinsPerBit), 1));
      return bin > cut ? 0 : memory_.coarse[bin] * each + (bin == 0 && top < 0 ? 1 : 0);
    };
    const float droppable = cut < kCoarseBins ? estimate(cut) : 0;
    scan_coarse(estimate, [&](int bin, float before, float through, float total) {
      if (through < (p - margin) * (total - droppable) || before > (p + margin) * total) return;
      atomicMin(&windows_.first, bin);
      atomicMax(&windows_.last, bin);
    });
  }

  TokenState& state_ = token_state();
  DeviceSelection& selection_ = state_.selection;
  const RowStream<T> row_ = token_row<T>();
  const TargetLogit<T> target_{row_};
  Memory& memory_ = block_memory<Memory>();
  Windows& windows_ = state_.windows;
};

}  // namespace moesaic::gpu

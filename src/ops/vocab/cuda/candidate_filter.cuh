// Two candidate filters. Each lists in shared memory the keys of a row that lie near the threshold of its
// kept set. Both do the Max pass on the way, and return whether the list holds the threshold.
#pragma once

#include "ops/vocab/cuda/worker_memory.cuh"

namespace moesaic::gpu {

inline constexpr int kThreadRun = 128;  // see ThreadTopFilter::kTags

// For a top-k of at most half the block's threads, in one read. Each thread keeps the largest logits of its
// best few vectors, its peaks. The k-th best of the threads' peaks is a bound that k logits reach, and only
// the vectors that reach it are read again. The second half of the list gets the keys' columns.
template <class T, int kListCapacity>
class ThreadTopFilter : BlockSteps {
 public:
  static constexpr int kCapacity = kListCapacity / 2;

  __device__ __forceinline__ bool list() {
    const float top = block_top(find_peaks());
    on_leader([&] {
      selection_.set_max(top, selection_.format.value(target_.key()));
      state_.listed = 0;
    });
    if (!selection_.is_live()) return false;
    find_bound();
    // If even a thread's last peak reaches the bound, vectors that it did not keep may reach it too. Its warp
    // then reads all that thread's vectors again.
    const bool overflowed = peaks_[kPeaks - 1] >= bound_;
    // Rows of equal or masked logits end here, before they are read again for nothing.
    if (__syncthreads_count(overflowed) > blockDim.x / 4) return false;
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
    on_leader([&] { state_.knows_columns = state_.listed <= kCapacity; });
    return state_.knows_columns;
  }

 private:
  using Vector128 = typename RowStream<T>::Vector128;
  static constexpr int kPeaks = 4;
  // A peak is a vector's largest logit as a key, whose low bits give way to the vector's index. Blocks are
  // multiples of kThreadRun threads, so the thread knows the rest of it.
  static constexpr uint32_t kTags = kMaxVocabulary / 4 / kThreadRun;

  static __device__ __forceinline__ int index_of(uint32_t peak) {
    return peak % kTags * kThreadRun + threadIdx.x % kThreadRun;
  }

  // Returns this thread's largest logit.
  __device__ __forceinline__ float find_peaks() {
    float top = -kInfinity;
    row_.for_each_vector(0, row_.vectors, [&](const Vector128& loaded, uint32_t index) {
      const float largest = RowStream<T>::largest_in(loaded);
      top = MaxKeepingNaN{}(top, largest);
      uint32_t peak = (ordered_key(largest) & ~(kTags - 1)) | index / kThreadRun;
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

  __device__ __forceinline__ void find_bound() {
    const int k = selection_.top_k;
    for (uint32_t bit = 1U << 31; bit >= kTags; bit /= 2)
      bound_ |= __syncthreads_count(peaks_[0] >= (bound_ | bit)) >= k ? bit : 0;
    bound_ = max(bound_, kTags);  // so that a peak that was never set, which is 0, does not reach it
  }

  __device__ __forceinline__ void append(const Vector128& loaded, int index) const {
#pragma unroll
    for (int i = 0; i < row_.kWidth; ++i)
      append(loaded[i], row_.key_in(loaded, i), row_.head + index * row_.kWidth + i);
  }
  __device__ __forceinline__ void append(float logit, uint32_t key, int column) const {
    if (ordered_key(logit) < bound_) return;
    const int slot = atomicAdd(&state_.listed, 1U);
    if (slot >= kCapacity) return;
    memory_.list[slot] = key;
    memory_.list[kCapacity + slot] = column;
  }

  TokenState& state_ = token_state();
  DeviceSelection& selection_ = state_.selection;
  const RowStream<T> row_ = token_row<T>();
  const TargetLogit<T> target_{row_};
  WorkerMemory<kListCapacity>& memory_ = block_memory<WorkerMemory<kListCapacity>>();
  uint32_t peaks_[kPeaks] = {};
  uint32_t bound_ = 0;
};

// For any filter, in two reads. The first fills a coarse histogram, which tells roughly where the threshold
// lies.
template <class T, int kListCapacity>
class HistogramFilter : BlockSteps {
 public:
  using Memory = WorkerMemory<kListCapacity>;

  __device__ __forceinline__ bool list() {
    const CoarseScale scale = fill_coarse_histogram();
    if (!selection_.is_live()) return false;
    if (selection_.top_k > 0) {
      find_top_k_bin();
      return list_bins<false>(scale);
    }
    find_top_p_bins(scale);
    return list_bins<true>(scale);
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

  __device__ __forceinline__ CoarseScale fill_coarse_histogram() {
    float top = threadIdx.x < row_.columns ? to_float(row_.row[threadIdx.x]) : -kInfinity;
    for_each(Memory::kCoarseBins / 4, [&](int i) { reinterpret_cast<uint4*>(memory_.coarse)[i] = {}; });
    const float guess = block_top(top);
    const float slope = -fminf(selection_.tempering.rate, 1e6F) * CoarseScale::kBinsPerBit;
    const CoarseScale scale{slope, Memory::kCoarseBins / 2 - (fabsf(guess) < 1e20F ? guess * slope : 0)};
    uint32_t* coarse = memory_.coarse;
    row_.for_each([&](float logit, uint32_t) {
      top = MaxKeepingNaN{}(top, logit);
      atomicAdd(&coarse[scale.bin(logit)], 1U);
    });
    top = block_top(top);
    on_leader([&] {
      selection_.set_max(top, selection_.format.value(target_.key()));
      state_.listed = 0;
      state_.first_bin = selection_.top_k > 0 ? 0 : CoarseScale::kLast;
      state_.last_bin = selection_.top_k > 0 ? CoarseScale::kLast : 0;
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
    const uint32_t k = selection_.top_k;
    scan_coarse([&](int bin) { return memory_.coarse[bin]; },
                [&](int bin, uint32_t before, uint32_t through, uint32_t) {
                  if (before < k && through >= k) state_.last_bin = bin;
                });
  }

  // A bin's mass is known to 1.1%, which moves the share above a bin by at most 2.2% of p (1 - p).
  __device__ __forceinline__ void find_top_p_bins(CoarseScale scale) {
    const float top = scale.position(selection_.tempering.top);
    const auto p = static_cast<float>(selection_.top_p);
    const float margin = 0.025F * p * (1 - p) + 2e-6F;
    const auto estimate = [&](int bin) {
      const float each = Math<float>::exp2(fminf((top - bin) * (1 / CoarseScale::kBinsPerBit), 1));
      return memory_.coarse[bin] * each + (bin == 0 && top < 0 ? 1 : 0);
    };
    scan_coarse(estimate, [&](int bin, float before, float through, float total) {
      if (through < (p - margin) * total || before > (p + margin) * total) return;
      atomicMin(&state_.first_bin, bin);
      atomicMax(&state_.last_bin, bin);
    });
  }

  // With kMasses, also tells the search how much mass lies above and outside the list.
  template <bool kMasses>
  __device__ __forceinline__ bool list_bins(CoarseScale scale) {
    const int first = state_.first_bin;
    const int last = state_.last_bin;
    const Tempering tempering = selection_.tempering;
    uint64_t above = 0;
    uint64_t total = 0;
    uint64_t near = 0;
    // The second read starts with what the first left in L2.
    row_.reversed().for_each([&](float logit, uint32_t key) {
      const int bin = scale.bin(logit);
      const uint64_t mass = kMasses ? to_mass(Math<float>::exp2(tempering.exponent(logit))) : 0;
      total += mass;
      if (bin > last) return;
      if (kMasses && bin < first) {
        above += mass;
        return;
      }
      near += mass;
      const int slot = atomicAdd(&state_.listed, 1U);
      if (slot < kListCapacity) memory_.list[slot] = key;
    });
    __syncthreads();
    if (!kMasses || state_.listed > kListCapacity) return state_.listed <= kListCapacity;
    above = reduce_block(above, Sum{});
    total = reduce_block(total, Sum{});
    near = reduce_block(near, Sum{});
    const uint64_t goal = selection_.top_p_goal(total);
    if (goal <= above || goal > above + near) return false;
    on_leader([&] {
      selection_.above = above;
      selection_.outside = total - near;
    });
    return true;
  }

  TokenState& state_ = token_state();
  DeviceSelection& selection_ = state_.selection;
  const RowStream<T> row_ = token_row<T>();
  const TargetLogit<T> target_{row_};
  Memory& memory_ = block_memory<Memory>();
};

}  // namespace moesaic::gpu

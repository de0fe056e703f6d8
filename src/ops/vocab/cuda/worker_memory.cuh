// The shared memory of a block that works on one token: a TokenState, and after it a WorkerMemory.
#pragma once

#include "ops/vocab/cuda/list_search.cuh"
#include "ops/vocab/cuda/row_stream.cuh"

namespace moesaic::gpu {

inline constexpr float kUnderflowExponent = -160;  // its probability is 0 in float32

// What a candidate filter has listed.
enum class Listed : uint8_t {
  Nothing,     // of use: the list overflowed, or the row is faulty
  KeptSet,     // all that top-k keeps
  Thresholds,  // the logits near the threshold of top-k and near that of top-p
};

inline constexpr int kCoarseBins = 2048;

// Linear in the tempered logit, with 32 bins to a factor of 2, centred on a first guess of the row's top.
struct CoarseScale {
  static constexpr float kBinsPerBit = 32;
  static constexpr int kLast = kCoarseBins - 1;
  float slope;
  float offset;

  __device__ __forceinline__ float position(float logit) const { return fmaf(logit, slope, offset); }
  __device__ __forceinline__ int bin(float logit) const {
    return __float_as_int(fminf(fmaxf(position(logit), 0), kLast) + 0x1p23F) & kLast;
  }
};

// The coarse bins that HistogramFilter lists, best logits first, and what it sums on the way.
struct Windows {
  CoarseScale scale;
  int first;  // the top-p threshold is expected in bins [first, last]
  int last;
  int cut;                // the bin of the top-k threshold, from `last` on; without top-k, past all bins
  uint32_t before_cut;    // logits in the bins before it
  uint32_t unlisted;      // those of them that are in no window
  uint64_t mass_above;    // before `first`
  uint64_t mass_inside;   // in [first, last]
  uint64_t mass_between;  // after `last` and before `cut`
};

// The long steps are not inlined. They find all they need at fixed places in shared memory, because a pointer
// handed to them would make every access a slow generic one.
struct alignas(16) TokenState {
  LogProbsProblem problem;
  int64_t token;
  DeviceSelection selection;
  uint64_t words[kMaxPassWords];
  uint32_t listed;        // candidates, counting those that did not fit
  uint32_t written;       // entries so far of a list that is being written
  bool knows_columns;     // whether the list holds the candidates' columns, in place of their counts
  bool needs_underflows;  // whether the threshold must be exact even among logits without mass
  int parts;              // blocks that share the reads of HistogramFilter
  float part_top;         // the largest logit in this block's part
  Windows windows;
};

inline constexpr int kMaxCopiedEntries = 512;

template <int kListCapacity>
struct WorkerMemory {
  union {
    uint32_t coarse[kCoarseBins];
    uint32_t bins[2 * kBinWords][kWarp];  // halves of words, with a column per lane against bank conflicts
    struct {
      ListSearch search;
      KeyCount copied[kMaxCopiedEntries];
    } list;
  };
  uint32_t keys[kListCapacity];
  uint32_t counts_or_columns[kListCapacity];
};

using ListlessMemory = WorkerMemory<1>;  // the part that all have in common

// A kernel is launched with these bytes: the state, then its `Memory`.
template <class Memory>
inline constexpr size_t kSharedBytesWith = sizeof(TokenState) + sizeof(Memory);

__device__ __forceinline__ TokenState& token_state() {
  extern __shared__ uint4 shared[];
  return *reinterpret_cast<TokenState*>(shared);
}
template <class Memory>
__device__ __forceinline__ Memory& block_memory() {
  return *reinterpret_cast<Memory*>(&token_state() + 1);
}

// Takes effect at the next barrier.
__device__ __forceinline__ void start_token(const LogProbsProblem& problem, int64_t token) {
  if (threadIdx.x != 0) return;
  token_state().problem = problem;
  token_state().token = token;
  token_state().parts = 1;
  token_state().knows_columns = false;
  token_state().needs_underflows = false;
}

template <class T>
__device__ __forceinline__ RowStream<T> token_row() {
  const TokenState& state = token_state();
  return {state.problem.vocabulary.logits.at<T>(state.token), state.problem.vocabulary.columns};
}

// Fetched by the first thread, ahead of a pass that hides the wait.
template <class T>
class TargetLogit {
 public:
  __device__ __forceinline__ explicit TargetLogit(const RowStream<T>& row) {
    const Vocabulary& vocabulary = token_state().problem.vocabulary;
    const int64_t target = token_state().selection.target;
    held_ = threadIdx.x == 0 && vocabulary.holds(target);
    if (held_) logit_ = row.row[target - vocabulary.start];
  }
  __device__ __forceinline__ uint32_t key() const {
    return held_ ? token_state().selection.format.key(to_float(logit_)) : 0;
  }

 private:
  bool held_;
  T logit_{};
};

// `on_leader`, `for_each` and `largest` of drivers.h.
struct BlockSteps {
  template <class Step>
  static __device__ __forceinline__ void on_leader(const Step& step) {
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
  template <class Term>
  static __device__ __forceinline__ uint32_t largest(int count, const Term& term) {
    uint32_t own = 0;
#pragma unroll 1
    for (int i = threadIdx.x; i < count; i += blockDim.x) own = larger<uint32_t>(own, term(i));
    return reduce_block(own, Max{});
  }
};

}  // namespace moesaic::gpu

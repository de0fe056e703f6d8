// What a block that works on one token shares, and how it takes turns with it.
#pragma once

#include "log_probs/cuda/row_stream.cuh"
#include "log_probs/cuda/short_list.cuh"

namespace moesaic::cuda {

// The long steps are not inlined. They find all they need at fixed places in shared memory, because a pointer
// handed to them would make every access a slow generic one.
struct alignas(16) TokenState {
  LogProbsTask task;
  int64_t token;
  DeviceSelection selection;
  uint64_t words[kMostSweepWords];
  uint32_t listed;
  uint32_t written;    // of a shard's best keys
  bool knows_columns;  // of the listed keys
  int first_bin;
  int last_bin;
};

template <int kListCapacity>
struct WorkerMemory {
  static constexpr int kCoarseBins = 2048;
  union {
    uint32_t coarse[kCoarseBins];
    uint32_t bins[2 * kBinWords][kWarp];  // halves of words, with a column per lane against bank conflicts
    ShortList short_list;
  };
  uint32_t list[kListCapacity];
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
__device__ __forceinline__ void start_token(const LogProbsTask& task, int64_t token) {
  if (threadIdx.x != 0) return;
  token_state().task = task;
  token_state().token = token;
  token_state().knows_columns = false;
}

template <class T>
__device__ __forceinline__ RowStream<T> token_row() {
  const TokenState& state = token_state();
  return {state.task.vocabulary.logits.at<T>(state.token), state.task.vocabulary.columns};
}

// Fetched by the first thread, ahead of a sweep that hides the wait.
template <class T>
class TargetLogit {
 public:
  __device__ __forceinline__ explicit TargetLogit(const RowStream<T>& row) {
    const Vocabulary& vocabulary = token_state().task.vocabulary;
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

// `lead` and `for_each` of drivers.h.
struct BlockSteps {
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
};

}  // namespace moesaic::cuda

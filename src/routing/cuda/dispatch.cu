// All three kernels go token by token, so a token's row is read or written once whatever top_k is.
#include "cuda/launch.cuh"
#include "cuda/reduce.cuh"
#include "cuda/vector.cuh"
#include "routing/dispatch_tasks.h"

namespace moesaic {
namespace {

using namespace cuda;

constexpr int kThreads = 256;
constexpr int kPicksInFlight = 4;

// Each block takes a share of the rows.
template <class Word>
__device__ void zero_unused_rows(const Placement& placement, Word* rows, int64_t words) {
  const int64_t warps = int64_t{gridDim.x} * (blockDim.x / kWarp);
  for (int64_t row = global_thread() / kWarp; row < placement.rows; row += warps) {
    if (placement.is_used(row)) continue;
    for (int64_t i = lane_id(); i < words; i += kWarp) rows[row * words + i] = Word{};
  }
}

// One block per token, and enough to zero the rows when there is much padding and few tokens.
int64_t blocks_for(const Placement& placement) {
  return larger(placement.tokens, ceil_div(placement.rows, kMaxTopK));
}

template <class Word>
__global__ void __launch_bounds__(kThreads) dispatch_kernel(const __grid_constant__ DispatchTask task) {
  __shared__ int32_t slots[kMaxTopK];
  await_inputs();
  const Placement& placement = task.placement;
  const int64_t words = task.row_bytes / sizeof(Word);
  Word* rows = reinterpret_cast<Word*>(task.rows);
  if (blockIdx.x < placement.tokens) {
    for (int j = threadIdx.x; j < placement.top_k; j += blockDim.x) slots[j] = placement.slot(blockIdx.x, j);
    __syncthreads();
    const Word* x = task.x.at<Word>(blockIdx.x);
    for (int64_t i = threadIdx.x; i < words; i += blockDim.x) {
      const Word word = x[i];
      for (int j = 0; j < placement.top_k; ++j) {
        if (slots[j] >= 0) rows[slots[j] * words + i] = word;
      }
    }
  }
  zero_unused_rows(placement, rows, words);
}

// A token's picks, padded with dropped ones to a multiple of kPicksInFlight.
template <class T>
struct TokenPicks {
  const T* rows[kMaxTopK];  // null when dropped
  int32_t slots[kMaxTopK];
  float weights[kMaxTopK];

  __device__ void fetch(const CombineTask& task, int64_t token) {
    for (int j = threadIdx.x; j < round_up(task.placement.top_k, kPicksInFlight); j += blockDim.x) {
      slots[j] = j < task.placement.top_k ? task.placement.slot(token, j) : -1;
      rows[j] = slots[j] < 0 ? nullptr : task.rows.at<T>(slots[j]);
      weights[j] = slots[j] < 0 ? 0 : task.weight(token, j);
    }
    __syncthreads();
  }

  template <bool kAligned>
  __device__ __forceinline__ void load(int first, int64_t column, int64_t count,
                                       Vector<T> (&values)[kPicksInFlight]) const {
#pragma unroll
    for (int j = 0; j < kPicksInFlight; ++j) {
      values[j] =
          rows[first + j] == nullptr ? Vector<T>{} : load_vector<kAligned>(rows[first + j] + column, count);
    }
  }
};

template <class T, bool kAligned>
__global__ void __launch_bounds__(kThreads) combine_kernel(const __grid_constant__ CombineTask task) {
  __shared__ TokenPicks<T> picks;
  await_inputs();
  picks.fetch(task, blockIdx.x);
  T* y = static_cast<T*>(task.y) + blockIdx.x * task.width;
  for (int64_t column = threadIdx.x * 8; column < task.width; column += blockDim.x * 8) {
    float sums[8] = {};
    for (int first = 0; first < task.placement.top_k; first += kPicksInFlight) {
      Vector<T> values[kPicksInFlight];
      picks.template load<kAligned>(first, column, task.width - column, values);
#pragma unroll
      for (int i = 0; i < kPicksInFlight * 8; ++i)
        sums[i % 8] = fmaf(picks.weights[first + i / 8], values[i / 8][i % 8], sums[i % 8]);
    }
    store_vector<kAligned>(y + column, Vector<T>::generate([&](int i) { return sums[i]; }),
                           task.width - column);
  }
}

template <class T, bool kAligned>
__global__ void __launch_bounds__(kThreads)
    combine_backward_kernel(const __grid_constant__ CombineBackwardTask task) {
  __shared__ TokenPicks<T> picks;
  await_inputs();
  const CombineTask& forward = task.forward;
  const Placement& placement = forward.placement;
  T* grad_rows = static_cast<T*>(task.grad_rows);
  if constexpr (kAligned) {
    zero_unused_rows(placement, reinterpret_cast<uint4*>(grad_rows),
                     forward.width * sizeof(T) / sizeof(uint4));
  } else {
    zero_unused_rows(placement, grad_rows, forward.width);
  }
  const int64_t token = blockIdx.x;
  if (token >= placement.tokens) return;
  picks.fetch(forward, token);
  const T* grad_y = task.grad_y.at<T>(token);
  for (int first = 0; first < placement.top_k; first += kPicksInFlight) {
    float dots[kPicksInFlight] = {};
    for (int64_t column = threadIdx.x * 8; column < forward.width; column += blockDim.x * 8) {
      const int64_t count = forward.width - column;
      const auto grad = load_vector<kAligned>(grad_y + column, count);
      Vector<T> values[kPicksInFlight] = {};
      if (task.grad_weights != nullptr) picks.template load<kAligned>(first, column, count, values);
#pragma unroll
      for (int j = 0; j < kPicksInFlight; ++j) {
        if (picks.slots[first + j] < 0) continue;
        const auto scaled = Vector<T>::generate([&](int i) { return grad[i] * picks.weights[first + j]; });
        store_vector<kAligned>(grad_rows + picks.slots[first + j] * forward.width + column, scaled, count);
#pragma unroll
        for (int i = 0; i < 8; ++i) dots[j] = fmaf(grad[i], values[j][i], dots[j]);
      }
    }
#pragma unroll
    for (int j = 0; j < kPicksInFlight; ++j) {
      if (task.grad_weights == nullptr || first + j >= placement.top_k) break;
      const float dot = reduce_block(dots[j], Sum{});
      if (threadIdx.x == 0) task.grad_weights[token * placement.top_k + first + j] = dot;
    }
  }
}

template <class Word>
bool try_dispatch(const Context& context, const DispatchTask& task) {
  constexpr int64_t kBytes = sizeof(Word);
  if (task.row_bytes % kBytes != 0 || !task.x.aligned(kBytes) || !is_aligned(task.rows, kBytes)) return false;
  launch(context, dispatch_kernel<Word>,
         {blocks_for(task.placement), threads_for_row(task.row_bytes / kBytes * 8, kThreads)}, task);
  return true;
}

bool has_whole_vectors(const CombineTask& task) { return task.rows.aligned() && task.width % 8 == 0; }

}  // namespace

template <>
void DispatchTask::run<Backend::Cuda>(const Context& context) const {
  if (!try_dispatch<uint4>(context, *this) && !try_dispatch<uint32_t>(context, *this))
    try_dispatch<uint8_t>(context, *this);
}

template <>
void CombineTask::run<Backend::Cuda>(const Context& context) const {
  with_float_type_and_flag(dtype, has_whole_vectors(*this) && is_aligned(y), [&](auto type, auto aligned) {
    launch(context, combine_kernel<decltype(type), decltype(aligned)::value>,
           {placement.tokens, threads_for_row(width, kThreads)}, *this);
  });
}

template <>
void CombineBackwardTask::run<Backend::Cuda>(const Context& context) const {
  const bool whole = has_whole_vectors(forward) && grad_y.aligned() && is_aligned(grad_rows);
  with_float_type_and_flag(forward.dtype, whole, [&](auto type, auto aligned) {
    launch(context, combine_backward_kernel<decltype(type), decltype(aligned)::value>,
           {blocks_for(forward.placement), threads_for_row(forward.width, kThreads)}, *this);
  });
}

}  // namespace moesaic

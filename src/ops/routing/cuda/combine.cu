// combine and its gradient. Both go token by token, so that y and its gradient move once whatever top_k is.
//
// Forward, a warp takes 256 columns of one token, a 128-bit vector to a lane. It loads several of the token's
// rows at once and adds them in the order of the picks. It needs no shared memory.
//
// Backward, a block takes a whole token, because the gradient of a weight is a sum over its row. The token's
// picks lie in shared memory.
#include "cuda/divisor.cuh"
#include "cuda/runtime/launch.cuh"
#include "cuda/vector.cuh"
#include "ops/routing/cuda/unused_rows.cuh"

namespace moesaic {
namespace {

using namespace gpu;

constexpr int kForwardThreads = 128;
constexpr int kBackwardThreads = 256;

template <class T, bool kAligned>
__global__ void __launch_bounds__(kForwardThreads)
    forward_kernel(const __grid_constant__ CombineProblem problem, const Divisor warps_per_token) {
  constexpr int kInFlight = kAligned ? 16 / sizeof(T) : 4;
  const Placement& placement = problem.placement;
  const int64_t warp = int64_t{blockIdx.x} * (kForwardThreads / kWarp) + warp_id();
  const int64_t token = warps_per_token.quotient(warp);
  const int64_t column = ((warp - token * warps_per_token.value) * kWarp + lane_id()) * 8;
  const int64_t count = problem.width - column;
  const char* columns = problem.rows.data + column * sizeof(T);
  pdl_trigger_and_wait();
  if (token >= placement.tokens) return;
  float sums[8] = {};
  bool confirmed = true;
  for (int first = 0; first < placement.top_k; first += kInFlight) {
    const int own = first + lane_id() % kInFlight;
    const int64_t pick = token * placement.top_k + own;
    const int32_t own_row = own < placement.top_k ? placement.claimed_row(pick) : -1;
    const float own_weight = problem.weight(token, min(own, placement.top_k - 1));
    Vector<T> values[kInFlight];
#pragma unroll
    for (int j = 0; j < kInFlight; ++j) {
      const int32_t row = __shfl_sync(kAllLanes, own_row, j);
      const auto* from = reinterpret_cast<const T*>(columns + row * problem.rows.stride);
      values[j] = row >= 0 && count > 0 ? load_vector<kAligned>(from, count) : Vector<T>{};
    }
    // The plan is checked while the rows are on their way.
    confirmed &= placement.confirms(pick, own_row);
#pragma unroll
    for (int j = 0; j < kInFlight; ++j) {
      const float weight = __shfl_sync(kAllLanes, own_row >= 0 ? own_weight : 0, j);
#pragma unroll
      for (int i = 0; i < 8; ++i) sums[i] = fmaf(weight, values[j][i], sums[i]);
    }
  }
  confirmed = __all_sync(kAllLanes, confirmed);
  if (count <= 0) return;
  store_vector<kAligned>(static_cast<T*>(problem.y) + token * problem.width + column,
                         Vector<T>::generate([&](int i) { return confirmed ? sums[i] : kNaN; }), count);
}

constexpr int kPicksInFlight = 4;

// A token's picks, padded with dropped ones to a multiple of kPicksInFlight.
struct TokenPicks {
  int32_t rows[kMaxTopK];
  float weights[kMaxTopK];

  __device__ void fetch(const CombineProblem& problem, int64_t token) {
    const Placement& placement = problem.placement;
    for (int j = threadIdx.x; j < round_up(placement.top_k, kPicksInFlight); j += blockDim.x) {
      weights[j] = problem.weight(token, min(j, placement.top_k - 1));
      rows[j] = j < placement.top_k ? placement.row_of(token * placement.top_k + j) : -1;
    }
    __syncthreads();
  }
};

// Writes the gradients of kPicksInFlight rows, and adds this thread's part of their weights' to `dots`.
template <class T, bool kAligned>
__device__ __forceinline__ void backward_picks(const CombineBackwardProblem& problem, const T* grad_y,
                                               const int32_t* rows, const float* weights,
                                               float (&dots)[kPicksInFlight]) {
  const CombineProblem& forward = problem.forward;
  for (int64_t column = threadIdx.x * 8; column < forward.width; column += blockDim.x * 8) {
    const int64_t count = forward.width - column;
    const auto grad = load_vector<kAligned>(grad_y + column, count);
    Vector<T> values[kPicksInFlight] = {};
#pragma unroll
    for (int j = 0; j < kPicksInFlight; ++j) {
      const auto* row = reinterpret_cast<const T*>(forward.rows.data + rows[j] * forward.rows.stride);
      if (problem.grad_weights != nullptr && rows[j] >= 0)
        values[j] = load_vector<kAligned>(row + column, count);
    }
#pragma unroll
    for (int j = 0; j < kPicksInFlight; ++j) {
      if (rows[j] < 0) continue;
      const auto scaled = Vector<T>::generate([&](int i) { return grad[i] * weights[j]; });
      store_vector<kAligned>(static_cast<T*>(problem.grad_rows) + rows[j] * forward.width + column, scaled,
                             count);
#pragma unroll
      for (int i = 0; i < 8; ++i) dots[j] = fmaf(grad[i], values[j][i], dots[j]);
    }
  }
}

// The first `fill_blocks` fill the unused rows.
template <class T, bool kAligned>
__global__ void __launch_bounds__(kBackwardThreads)
    backward_kernel(const __grid_constant__ CombineBackwardProblem problem, int64_t fill_blocks) {
  using Word = std::conditional_t<kAligned, uint4, T>;
  __shared__ TokenPicks picks;
  pdl_trigger_and_wait();
  const Placement& placement = problem.forward.placement;
  const int64_t token = blockIdx.x - fill_blocks;
  if (token < 0) {
    return fill_unused_rows(placement, static_cast<Word*>(problem.grad_rows),
                            problem.forward.width * sizeof(T) / sizeof(Word), global_thread() / kWarp,
                            fill_blocks * (blockDim.x / kWarp));
  }
  picks.fetch(problem.forward, token);
  for (int first = 0; first < placement.top_k; first += kPicksInFlight) {
    float dots[kPicksInFlight] = {};
    backward_picks<T, kAligned>(problem, problem.grad_y.at<T>(token), picks.rows + first,
                                picks.weights + first, dots);
#pragma unroll
    for (int j = 0; j < kPicksInFlight; ++j) {
      if (problem.grad_weights == nullptr || first + j >= placement.top_k) break;
      const float dot = reduce_block(dots[j], Sum{});
      if (threadIdx.x == 0)
        problem.grad_weights[token * placement.top_k + first + j] =
            picks.rows[first + j] == kBadIndex ? kNaN : dot;
    }
  }
}

bool has_whole_vectors(const CombineProblem& problem) {
  return problem.rows.aligned() && problem.width % 8 == 0;
}

}  // namespace

template <>
void CombineProblem::run<Backend::Cuda>(const Context& context) const {
  const Divisor warps_per_token(ceil_div(width, kWarp * 8));
  const int64_t blocks = ceil_div(placement.tokens * warps_per_token.value, kForwardThreads / kWarp);
  with_float_type_and_flag(dtype, has_whole_vectors(*this) && is_aligned(y), [&](auto type, auto aligned) {
    launch(context, forward_kernel<decltype(type), decltype(aligned)::value>, {blocks, kForwardThreads},
           *this, warps_per_token);
  });
}

template <>
void CombineBackwardProblem::run<Backend::Cuda>(const Context& context) const {
  const bool whole = has_whole_vectors(forward) && grad_y.aligned() && is_aligned(grad_rows);
  const int threads = threads_for_row(forward.width, kBackwardThreads);
  const int64_t fill_blocks = ceil_div(plan_fill_warps(forward.placement.rows), threads / kWarp);
  with_float_type_and_flag(forward.dtype, whole, [&](auto type, auto aligned) {
    launch(context, backward_kernel<decltype(type), decltype(aligned)::value>,
           {fill_blocks + forward.placement.tokens, threads}, *this, fill_blocks);
  });
}

}  // namespace moesaic

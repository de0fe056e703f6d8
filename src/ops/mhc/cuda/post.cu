// mhc_post on its own. Forward, a thread mixes 8 columns of all of one token's streams. Backward, a block
// takes a token, since the gradients of post and comb are sums over its row; shared memory holds its
// coefficients and each warp's sums.
#include "cuda/divisor.cuh"
#include "ops/mhc/cuda/mixer.cuh"

namespace moesaic {
namespace {

using namespace gpu;

constexpr int kThreads = 128;

template <class Ops>
__global__ void __launch_bounds__(kThreads)
    forward_kernel(const __grid_constant__ MhcPostProblem problem, const Divisor vectors_per_row) {
  const int64_t token = vectors_per_row.quotient(global_thread());
  const int column = static_cast<int>(global_thread() - token * vectors_per_row.value) * 8;
  const TokenMixer<Ops> mixer(problem, token);
  pdl_trigger_and_wait();
  if (token < problem.shape.tokens) mixer.mix(column, [](int, const auto&) {});
}

// Adds the gradient that comes through the collapse of mhc_post_collapse.
template <class Ops>
__device__ __forceinline__ void add_collapsed(const MhcPostBackwardProblem& problem, int64_t token,
                                              int column, typename Ops::Vectors& grads) {
  using T = typename Ops::T;
  const MhcShape& shape = problem.forward.shape;
  const Vector<T> collapsed = Ops::load(shape, problem.grad_collapsed.at<T>(token), column);
  Ops::each_stream(shape, [&](int j) {
    const float weight = problem.pre[token * Ops::streams(shape) + j];
    grads[j] = Vector<T>::generate([&](int e) { return fmaf(weight, collapsed[e], grads[j][e]); });
  });
}

// x counts as one more source stream, and post as its row of comb.
template <class Ops, bool kCollapsed>
__global__ void __launch_bounds__(kThreads)
    backward_kernel(const __grid_constant__ MhcPostBackwardProblem problem) {
  using T = typename Ops::T;
  constexpr int kMax = Ops::kMax;
  // Sources that go in one pass: all, where there are registers for that.
  constexpr int kSources = Ops::kStreams == 0 ? 1 : Ops::kStreams == 8 ? 3 : kMax + 1;
  __shared__ float weights[kMax * (kMax + 1)];
  __shared__ float dots_of_warp[kThreads / kWarp][kMax * (kMax + 1)];
  pdl_trigger_and_wait();
  const MhcPostProblem& forward = problem.forward;
  const MhcShape& shape = forward.shape;
  const int n = Ops::streams(shape);
  const int64_t token = blockIdx.x;
  const bool is_comb = threadIdx.x < n * n;
  const int64_t entry = is_comb ? token * n * n + threadIdx.x : token * n + threadIdx.x - n * n;
  if (threadIdx.x < n * n + n) weights[threadIdx.x] = (is_comb ? forward.comb : forward.post)[entry];
  __syncthreads();

  const T* grad = problem.grad.at<T>(token, 0);
  const T* residual = forward.residual.at<T>(token, 0);
  const T* x = forward.x.at<T>(token);
#pragma unroll 1
  for (int first = 0; first <= n; first += kSources) {
    float dots[kSources][kMax] = {};
    for (int column = threadIdx.x * 8; column < shape.hidden; column += kThreads * 8) {
      typename Ops::Vectors grads;
      Vector<T> sources[kSources];
      Ops::load_streams(shape, grad, problem.grad.stride, column, grads);
#pragma unroll
      for (int s = 0; s < kSources; ++s)
        sources[s] =
            Ops::load(shape, first + s == n ? x : residual + (first + s) * forward.residual.stride, column);
      if (kCollapsed) add_collapsed<Ops>(problem, token, column, grads);
#pragma unroll
      for (int s = 0; s < kSources; ++s) {
        Ops::each_stream(shape, [&](int j) { dots[s][j] = dot(sources[s], grads[j], dots[s][j]); });
        T* output = first + s == n ? static_cast<T*>(problem.grad_x) + token * shape.hidden
                                   : static_cast<T*>(problem.grad_residual) + shape.offset(token, first + s);
        Ops::store(shape, output, column, Ops::collapse(shape, grads, weights + (first + s) * n));
      }
    }
#pragma unroll
    for (int s = 0; s < kSources; ++s) {
      Ops::each_stream(shape, [&](int j) {
        const float sum = reduce_lanes(dots[s][j], Sum{});
        if (lane_id() == 0) dots_of_warp[threadIdx.x / kWarp][(first + s) * n + j] = sum;
      });
    }
  }
  __syncthreads();
  if (threadIdx.x >= n * n + n) return;
  float sum = 0;
  for (int warp = 0; warp < kThreads / kWarp; ++warp) sum += dots_of_warp[warp][threadIdx.x];
  (is_comb ? problem.grad_comb : problem.grad_post)[entry] = sum;
}

}  // namespace

template <>
void MhcPostProblem::run<Backend::Cuda>(const Context& context) const {
  const Divisor vectors_per_row(ceil_div(shape.hidden, 8));
  with_stream_ops(shape, [&](auto ops) {
    launch(context, forward_kernel<decltype(ops)>,
           {ceil_div(shape.tokens * vectors_per_row.value, kThreads), kThreads}, *this, vectors_per_row);
  });
}

template <>
void MhcPostBackwardProblem::run<Backend::Cuda>(const Context& context) const {
  with_stream_ops(forward.shape, [&](auto ops) {
    using Ops = decltype(ops);
    launch(context, pre != nullptr ? backward_kernel<Ops, true> : backward_kernel<Ops, false>,
           {forward.shape.tokens, kThreads}, *this);
  });
}

}  // namespace moesaic

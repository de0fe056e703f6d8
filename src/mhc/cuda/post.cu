// mhc_post on its own, forward and backward.
#include "mhc/cuda/streams.cuh"

namespace moesaic {
namespace {

using namespace cuda;

constexpr int kThreads = 128;

template <class Build>
__global__ void __launch_bounds__(kThreads)
    forward_kernel(const __grid_constant__ MhcPostTask task, const Divisor vectors_per_row) {
  using T = typename Build::T;
  const MhcShape& shape = task.shape;
  const int n = Build::streams(shape);
  const int64_t token = vectors_per_row.quotient(global_thread());
  const int column = static_cast<int>(global_thread() - token * vectors_per_row.value) * 8;
  await_inputs();
  if (token >= shape.tokens) return;
  const Vector<T> x = Build::load(shape, task.x.at<T>(token), column);
  typename Build::Vectors streams;
  Build::load_streams(shape, task.residual.at<T>(token, 0), task.residual.stride, column, streams);
  T* output = static_cast<T*>(task.new_residual) + shape.offset(token, 0);
  const auto write = [&](const float* post, const float* comb, int j) {
    Build::store(shape, output + j * shape.hidden, column, Build::mix(shape, x, streams, post, comb, j));
  };
  if constexpr (Build::kStreams == 4) {
    // Fetched with the streams: a store could alias them, which would hold each later load back.
    const auto post = Vector<float, 4>::load(task.post + token * 4);
    const auto comb = Vector<float, 16>::load(task.comb + token * 16);
    Build::each_stream(shape, [&](int j) {
      write(reinterpret_cast<const float*>(post.words), reinterpret_cast<const float*>(comb.words), j);
    });
  } else {
    for (int j = 0; j < n; ++j) write(task.post + token * n, task.comb + token * n * n, j);
  }
}

// A block per token. The update is one more source, and post its row of comb.
template <class Build>
__global__ void __launch_bounds__(kThreads)
    backward_kernel(const __grid_constant__ MhcPostBackwardTask task) {
  using T = typename Build::T;
  constexpr int kMost = Build::kMost;
  // The tuned build takes all sources in one pass. The general one has no registers for that.
  constexpr int kSources = Build::kStreams > 0 ? kMost + 1 : 1;
  __shared__ float weights[kMost * (kMost + 1)];
  __shared__ float dots_of_warp[kThreads / kWarp][kMost * (kMost + 1)];
  await_inputs();
  const MhcPostTask& forward = task.forward;
  const MhcShape& shape = forward.shape;
  const int n = Build::streams(shape);
  const int64_t token = blockIdx.x;
  const bool is_comb = threadIdx.x < n * n;
  const int64_t entry = is_comb ? token * n * n + threadIdx.x : token * n + threadIdx.x - n * n;
  if (threadIdx.x < n * n + n) weights[threadIdx.x] = (is_comb ? forward.comb : forward.post)[entry];
  __syncthreads();

  const T* grad = task.grad.at<T>(token, 0);
  const T* residual = forward.residual.at<T>(token, 0);
  const T* x = forward.x.at<T>(token);
  for (int first = 0; first <= n; first += kSources) {
    float dots[kSources][kMost] = {};
    for (int column = threadIdx.x * 8; column < shape.hidden; column += kThreads * 8) {
      typename Build::Vectors grads;
      Vector<T> sources[kSources];
      Build::load_streams(shape, grad, task.grad.stride, column, grads);
#pragma unroll
      for (int s = 0; s < kSources; ++s)
        sources[s] =
            Build::load(shape, first + s == n ? x : residual + (first + s) * forward.residual.stride, column);
#pragma unroll
      for (int s = 0; s < kSources; ++s) {
        Build::each_stream(shape, [&](int j) { dots[s][j] = dot(sources[s], grads[j], dots[s][j]); });
        T* output = first + s == n ? static_cast<T*>(task.grad_x) + token * shape.hidden
                                   : static_cast<T*>(task.grad_residual) + shape.offset(token, first + s);
        Build::store(shape, output, column, Build::collapse(shape, grads, weights + (first + s) * n));
      }
    }
#pragma unroll
    for (int s = 0; s < kSources; ++s) {
      Build::each_stream(shape, [&](int j) {
        const float sum = reduce_lanes(dots[s][j], Sum{});
        if (lane_id() == 0) dots_of_warp[threadIdx.x / kWarp][(first + s) * n + j] = sum;
      });
    }
  }
  __syncthreads();
  if (threadIdx.x >= n * n + n) return;
  float sum = 0;
  for (int warp = 0; warp < kThreads / kWarp; ++warp) sum += dots_of_warp[warp][threadIdx.x];
  (is_comb ? task.grad_comb : task.grad_post)[entry] = sum;
}

}  // namespace

template <>
void MhcPostTask::run<Backend::Cuda>(const Context& context) const {
  const Divisor vectors_per_row(ceil_div(shape.hidden, 8));
  with_mhc_build(shape, [&](auto build) {
    launch(context, forward_kernel<decltype(build)>,
           {ceil_div(shape.tokens * vectors_per_row.value, kThreads), kThreads}, *this, vectors_per_row);
  });
}

template <>
void MhcPostBackwardTask::run<Backend::Cuda>(const Context& context) const {
  with_mhc_build(forward.shape, [&](auto build) {
    launch(context, backward_kernel<decltype(build)>, {forward.shape.tokens, kThreads}, *this);
  });
}

}  // namespace moesaic

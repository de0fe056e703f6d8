// The gradients of the residual (dgrad) and of fn (wgrad) for any shape, in one read of the residual. A
// thread keeps its column of fn and of its gradient in registers while it walks a chunk of tokens. Shared
// memory holds the gradients of the projections of 8 tokens at a time.
#include "ops/mhc/cuda/streams.cuh"

namespace moesaic::gpu {
namespace {

constexpr int kThreads = 128;

struct WorkTile {
  int stream;
  int first_column;
  int64_t chunk;
  int64_t begin;
  int64_t end;

  // Streams vary fastest, so that the blocks that share the layer input's gradient run together.
  __device__ __forceinline__ explicit WorkTile(const MhcPreBackwardProblem& problem) {
    const int spans = (problem.shape.hidden + kThreads - 1) / kThreads;
    stream = blockIdx.x % problem.shape.streams;
    first_column = blockIdx.x / problem.shape.streams % spans * kThreads;
    chunk = blockIdx.x / problem.shape.streams / spans;
    begin = chunk * problem.plan.chunk_tokens;
    end = min(begin + problem.plan.chunk_tokens, problem.shape.tokens);
  }
};

// kRows bounds the rows of fn.
template <int kRows>
__global__ void __launch_bounds__(kThreads)
    dgrad_wgrad_kernel(const __grid_constant__ MhcPreBackwardProblem problem) {
  constexpr int kTile = 8;
  __shared__ alignas(16) float projections[kTile][kRows];
  pdl_trigger_and_wait();
  const MhcShape& shape = problem.shape;
  const int rows = problem.gates.rows;
  const WorkTile work(problem);
  const bool present = work.first_column + threadIdx.x < shape.hidden;
  const int column = present ? work.first_column + threadIdx.x : 0;
  float fn[kRows];
  float grad_fn[kRows] = {};
#pragma unroll
  for (int row = 0; row < kRows; ++row)
    fn[row] = row < rows ? problem.gates.fn[shape.offset(row, work.stream) + column] : 0;

  for (int64_t first = work.begin; first < work.end; first += kTile) {
    __syncthreads();
    for (int i = threadIdx.x; i < kTile * kRows; i += kThreads) {
      const bool used = first + i / kRows < work.end && i % kRows < rows;
      projections[i / kRows][i % kRows] =
          used ? problem.terms[(first + i / kRows) * problem.terms_width() + i % kRows] : 0;
    }
    float values[kTile];
    float grads[kTile];
    with_float_type(shape.dtype, [&](auto type) {
      using T = decltype(type);
#pragma unroll
      for (int t = 0; t < kTile; ++t) {
        const int64_t token = min(first + t, work.end - 1);
        const float* terms = problem.terms + token * problem.terms_width() + rows;
        values[t] = to_float(problem.residual.at<T>(token, work.stream)[column]);
        grads[t] =
            problem.grad_through.rows ? to_float(problem.grad_through.at<T>(token, work.stream)[column]) : 0;
        grads[t] =
            fmaf(terms[shape.streams], values[t],
                 fmaf(terms[work.stream], to_float(problem.collapsed_gradient<T>(token)[column]), grads[t]));
      }
    });
    __syncthreads();
#pragma unroll
    for (int t = 0; t < kTile; ++t) {
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        grads[t] = fmaf(projections[t][row], fn[row], grads[t]);
        grad_fn[row] = fmaf(projections[t][row], values[t], grad_fn[row]);
      }
      if (present && first + t < work.end)
        store_float(problem.grad_residual, shape.dtype, shape.offset(first + t, work.stream) + column,
                    grads[t]);
    }
  }
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    if (present && row < rows) problem.fn_partial(work.chunk, row, work.stream)[column] = grad_fn[row];
  }
}

}  // namespace

void launch_simt_dgrad_wgrad(const Context& context, const MhcPreBackwardProblem& problem) {
  launch(context, problem.gates.rows <= 24 ? dgrad_wgrad_kernel<24> : dgrad_wgrad_kernel<kMaxProjections>,
         {problem.plan.chunks * problem.shape.streams * ceil_div(problem.shape.hidden, kThreads), kThreads},
         problem);
}

}  // namespace moesaic::gpu

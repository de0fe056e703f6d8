// The gradients of the residual and of fn for any shape, in one read of the residual. A thread keeps its
// column of fn and of its gradient in registers while it walks a chunk of tokens.
#include "mhc/cuda/streams.cuh"

namespace moesaic::cuda {
namespace {

constexpr int kThreads = 128;

struct ColumnShare {
  int stream;
  int first_column;
  int64_t chunk;
  int64_t begin;
  int64_t end;

  // Streams vary fastest, so that the blocks that share the layer input's gradient run together.
  __device__ __forceinline__ explicit ColumnShare(const MhcPreBackwardTask& task) {
    const int spans = (task.shape.hidden + kThreads - 1) / kThreads;
    stream = blockIdx.x % task.shape.streams;
    first_column = blockIdx.x / task.shape.streams % spans * kThreads;
    chunk = blockIdx.x / task.shape.streams / spans;
    begin = chunk * task.chunk_tokens;
    end = min(begin + task.chunk_tokens, task.shape.tokens);
  }
};

// kRows bounds the rows of fn.
template <int kRows>
__global__ void __launch_bounds__(kThreads) general_kernel(const __grid_constant__ MhcPreBackwardTask task) {
  constexpr int kTile = 8;
  __shared__ alignas(16) float projections[kTile][kRows];
  await_inputs();
  const MhcShape& shape = task.shape;
  const int rows = task.gates.rows;
  const ColumnShare share(task);
  const bool present = share.first_column + threadIdx.x < shape.hidden;
  const int column = present ? share.first_column + threadIdx.x : 0;
  float fn[kRows];
  float grad_fn[kRows] = {};
#pragma unroll
  for (int row = 0; row < kRows; ++row)
    fn[row] = row < rows ? task.gates.fn[shape.offset(row, share.stream) + column] : 0;

  for (int64_t first = share.begin; first < share.end; first += kTile) {
    __syncthreads();
    for (int i = threadIdx.x; i < kTile * kRows; i += kThreads) {
      const bool used = first + i / kRows < share.end && i % kRows < rows;
      projections[i / kRows][i % kRows] =
          used ? task.terms[(first + i / kRows) * task.terms_width() + i % kRows] : 0;
    }
    float values[kTile];
    float grads[kTile];
    with_float_type(shape.dtype, [&](auto type) {
      using T = decltype(type);
#pragma unroll
      for (int t = 0; t < kTile; ++t) {
        const int64_t token = min(first + t, share.end - 1);
        const float* terms = task.terms + token * task.terms_width() + rows;
        values[t] = to_float(task.residual.at<T>(token, share.stream)[column]);
        grads[t] =
            task.grad_through.rows ? to_float(task.grad_through.at<T>(token, share.stream)[column]) : 0;
        grads[t] =
            fmaf(terms[shape.streams], values[t],
                 fmaf(terms[share.stream], to_float(task.collapsed_gradient<T>(token)[column]), grads[t]));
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
      if (present && first + t < share.end)
        store_float(task.grad_residual, shape.dtype, shape.offset(first + t, share.stream) + column,
                    grads[t]);
    }
  }
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    if (present && row < rows) task.fn_partial(share.chunk, row, share.stream)[column] = grad_fn[row];
  }
}

}  // namespace

void launch_general_columns(const Context& context, const MhcPreBackwardTask& task) {
  launch(context, task.gates.rows <= 24 ? general_kernel<24> : general_kernel<kMostProjections>,
         {task.chunks * task.shape.streams * ceil_div(task.shape.hidden, kThreads), kThreads}, task);
}

}  // namespace moesaic::cuda

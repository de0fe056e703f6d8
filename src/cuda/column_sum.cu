#include "core/column_sum.h"
#include "cuda/launch.cuh"

namespace moesaic {
namespace {

// A block adds up `span` columns of one segment, with blockDim / span threads to a column.
__global__ void __launch_bounds__(cuda::kMostThreads)
    column_sum_kernel(const __grid_constant__ ColumnSumTask task, int span, int spans) {
  __shared__ double partial[cuda::kMostThreads];
  cuda::await_inputs();
  const int64_t segment = blockIdx.x / spans;
  const int64_t column = int64_t{blockIdx.x % spans} * span + threadIdx.x % span;
  const float* from = task.terms + segment * task.rows * task.stride + min(column, task.width - 1);
  const int step = blockDim.x / span;
  double sum = 0;
#pragma unroll 8
  for (int64_t row = threadIdx.x / span; row < task.rows; row += step) sum += from[row * task.stride];
  for (int half = blockDim.x / 2; half >= span; half /= 2) {
    if (threadIdx.x >= half && threadIdx.x < 2 * half) partial[threadIdx.x] = sum;
    __syncthreads();
    if (threadIdx.x < half) sum += partial[threadIdx.x + half];
  }
  if (threadIdx.x < span && column < task.width) task.store(segment * task.width + column, sum);
}

}  // namespace

template <>
void ColumnSumTask::run<Backend::Cuda>(const Context& context) const {
  constexpr int kRowsPerThread = 16;
  constexpr int kSector = 8;
  int per_column = 1;
  while (per_column * kRowsPerThread < rows && per_column * kSector < cuda::kMostThreads) per_column *= 2;
  const int span = larger(kSector, 256 / per_column);
  const int spans = static_cast<int>(ceil_div(width, span));
  cuda::launch(context, column_sum_kernel, {segments * spans, span * per_column}, *this, span, spans);
}

}  // namespace moesaic

// Column sums in float64. A block takes `span` columns of one segment. The blockDim / span threads of a
// column stride over its rows, and then add their sums in a tree, through one double each in shared memory.
#include "core/column_sum.h"
#include "cuda/runtime/launch.cuh"

namespace moesaic {
namespace {

__global__ void __launch_bounds__(gpu::kMaxThreads)
    column_sum_kernel(const __grid_constant__ ColumnSumProblem problem, int span, int spans) {
  __shared__ double partial[gpu::kMaxThreads];
  gpu::pdl_trigger_and_wait();
  const int64_t segment = blockIdx.x / spans;
  const int64_t column = int64_t{blockIdx.x % spans} * span + threadIdx.x % span;
  const RowRange range = problem.rows_in(segment);
  const float* from = problem.terms + range.first * problem.stride + min(column, problem.width - 1);
  const int step = blockDim.x / span;
  double sum = 0;
#pragma unroll 8
  for (int64_t row = threadIdx.x / span; row < range.count; row += step) sum += from[row * problem.stride];
  for (int half = blockDim.x / 2; half >= span; half /= 2) {
    if (threadIdx.x >= half && threadIdx.x < 2 * half) partial[threadIdx.x] = sum;
    __syncthreads();
    if (threadIdx.x < half) sum += partial[threadIdx.x + half];
  }
  if (threadIdx.x < span && column < problem.width) problem.store(segment * problem.width + column, sum);
}

}  // namespace

template <>
void ColumnSumProblem::run<Backend::Cuda>(const Context& context) const {
  constexpr int kRowsPerThread = 16;
  constexpr int kSector = 8;
  int per_column = 1;
  while (per_column * kRowsPerThread < rows && per_column * kSector < gpu::kMaxThreads) per_column *= 2;
  const int span = larger(kSector, 256 / per_column);
  const int spans = static_cast<int>(ceil_div(width, span));
  gpu::launch(context, column_sum_kernel, {segments * spans, span * per_column}, *this, span, spans);
}

}  // namespace moesaic

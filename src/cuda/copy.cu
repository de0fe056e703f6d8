// Staging of a strided input. In general a thread takes an element. A transposed matrix would then be read
// an element to a sector, so its blocks take square tiles instead, and turn them in shared memory.
#include "core/copy.h"
#include "cuda/runtime/launch.cuh"

namespace moesaic {
namespace {

constexpr int kThreads = 256;
constexpr int kTile = 64;

__global__ void copy_kernel(const __grid_constant__ CopyProblem problem) {
  gpu::pdl_trigger_and_wait();
  const int64_t element = gpu::global_thread();
  if (element < problem.elements) problem.copy(element, problem.source_offset(element));
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    transpose_kernel(const __grid_constant__ CopyProblem problem, uint32_t column_tiles, uint32_t row_tiles) {
  constexpr int kStep = kThreads / kTile;
  __shared__ T tile[kTile][kTile + 4 / sizeof(T)];  // an odd number of words a line, against bank conflicts
  const int64_t columns = problem.sizes[0];
  const int64_t first_column = int64_t{blockIdx.x % column_tiles} * kTile;
  const int64_t first_row = int64_t{blockIdx.x / column_tiles % row_tiles} * kTile;
  const int64_t matrix = blockIdx.x / column_tiles / row_tiles * columns * problem.sizes[1];
  const int tile_columns = static_cast<int>(min(columns - first_column, int64_t{kTile}));
  const int tile_rows = static_cast<int>(min(problem.sizes[1] - first_row, int64_t{kTile}));
  const T* from = reinterpret_cast<const T*>(problem.source) +
                  (matrix == 0 ? 0 : problem.source_offset(matrix)) + first_column * problem.strides[0] +
                  first_row;
  T* to = reinterpret_cast<T*>(problem.destination) + matrix + first_row * columns + first_column;
  const int along = threadIdx.x % kTile;
  gpu::pdl_trigger_and_wait();
  T values[kTile / kStep];
#pragma unroll
  for (int i = 0; i < kTile / kStep; ++i) {
    const int column = min(static_cast<int>(threadIdx.x) / kTile + i * kStep, tile_columns - 1);
    values[i] = from[column * problem.strides[0] + min(along, tile_rows - 1)];
  }
#pragma unroll
  for (int i = 0; i < kTile / kStep; ++i) tile[threadIdx.x / kTile + i * kStep][along] = values[i];
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kTile / kStep; ++i) {
    const int row = threadIdx.x / kTile + i * kStep;
    if (row < tile_rows && along < tile_columns) to[row * columns + along] = tile[along][row];
  }
}

bool is_transposed(const CopyProblem& problem) {
  constexpr int kMinSide = kTile / 4;
  return problem.rank >= 2 && problem.strides[1] == 1 && problem.sizes[0] >= kMinSide &&
         problem.sizes[1] >= kMinSide && problem.dtype == problem.destination_dtype &&
         size_of(problem.dtype) <= 4;
}

}  // namespace

template <>
void CopyProblem::run<Backend::Cuda>(const Context& context) const {
  if (!is_transposed(*this))
    return gpu::launch(context, copy_kernel, {ceil_div(elements, kThreads), kThreads}, *this);
  const int64_t column_tiles = ceil_div(sizes[0], kTile);
  const int64_t row_tiles = ceil_div(sizes[1], kTile);
  const int bytes = size_of(dtype);
  gpu::launch(context,
              bytes == 1   ? transpose_kernel<uint8_t>
              : bytes == 2 ? transpose_kernel<uint16_t>
                           : transpose_kernel<uint32_t>,
              {column_tiles * row_tiles * (elements / sizes[0] / sizes[1]), kThreads}, *this, column_tiles,
              row_tiles);
}

}  // namespace moesaic

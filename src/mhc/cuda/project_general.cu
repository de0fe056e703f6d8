// The projection for any dtype, stream count and hidden size, in float32. A block takes a slice of a few
// tokens, and each of its warps a few rows of fn at a time.
#include "mhc/cuda/streams.cuh"

namespace moesaic::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kTokens = 4;
constexpr int kRows = 3;

template <class T>
__global__ void __launch_bounds__(kThreads) projection_kernel(const __grid_constant__ MhcPreTask task) {
  using Build = MhcBuild<T, 0>;
  await_inputs();
  const MhcShape& shape = task.shape;
  const Gates& gates = task.gates;
  const int slice = blockIdx.x % task.slices;
  const int64_t first = int64_t{blockIdx.x / task.slices} * kTokens;
  const int end = min(shape.hidden, (slice + 1) * task.slice_width);
  const T* tokens[kTokens];
#pragma unroll
  for (int t = 0; t < kTokens; ++t) tokens[t] = task.residual.at<T>(min(first + t, shape.tokens - 1), 0);

  for (int row = warp_id() * kRows; row < gates.rows; row += kThreads / kWarp * kRows) {
    float sums[kTokens][kRows + 1] = {};  // the last is the sum of squares, which the first rows' warp takes
    for (int stream = 0; stream < shape.streams; ++stream) {
      for (int column = slice * task.slice_width + lane_id() * 8; column < end; column += kWarp * 8) {
        Vector<float> weights[kRows];
#pragma unroll
        for (int r = 0; r < kRows; ++r)
          weights[r] =
              Build::load(shape, gates.fn + shape.offset(min(row + r, gates.rows - 1), stream), column);
#pragma unroll
        for (int t = 0; t < kTokens; ++t) {
          const Vector<T> values = Build::load(shape, tokens[t] + stream * task.residual.stride, column);
#pragma unroll
          for (int r = 0; r < kRows; ++r) sums[t][r] = dot(values, weights[r], sums[t][r]);
          if (row == 0) sums[t][kRows] = dot(values, values, sums[t][kRows]);
        }
      }
    }
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
      float* to = task.partials + ((first + t) * task.slices + slice) * gates.sums_width();
#pragma unroll
      for (int r = 0; r <= kRows; ++r) {
        const float sum = reduce_lanes(sums[t][r], Sum{});
        if (lane_id() != 0 || first + t >= shape.tokens || (r == kRows ? row != 0 : row + r >= gates.rows))
          continue;
        to[r == kRows ? gates.rows : row + r] = sum;
      }
    }
  }
}

}  // namespace

void launch_general_projection(const Context& context, const MhcPreTask& task) {
  with_float_type(task.shape.dtype, [&](auto type) {
    launch(context, projection_kernel<decltype(type)>,
           {ceil_div(task.shape.tokens, kTokens) * task.slices, kThreads}, task);
  });
}

}  // namespace moesaic::cuda

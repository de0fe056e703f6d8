// The projection for any dtype, stream count and hidden size, in float32 FMAs. A block takes one slice of 4
// tokens, and each of its warps 3 rows of fn at a time. There is no shared memory.
#include "ops/mhc/cuda/streams.cuh"

namespace moesaic::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kTokens = 4;
constexpr int kRows = 3;

template <class T>
__global__ void __launch_bounds__(kThreads) projection_kernel(const __grid_constant__ MhcPreProblem problem) {
  using Ops = StreamOps<T, 0>;
  pdl_trigger_and_wait();
  const MhcShape& shape = problem.shape;
  const Gates& gates = problem.gates;
  const int slice = blockIdx.x % problem.plan.slices;
  const int64_t first = int64_t{blockIdx.x / problem.plan.slices} * kTokens;
  const int end = min(shape.hidden, (slice + 1) * problem.plan.slice_width);
  const T* tokens[kTokens];
#pragma unroll
  for (int t = 0; t < kTokens; ++t) tokens[t] = problem.residual.at<T>(min(first + t, shape.tokens - 1), 0);

  for (int row = warp_id() * kRows; row < gates.rows; row += kThreads / kWarp * kRows) {
    float sums[kTokens][kRows + 1] = {};  // the last is the sum of squares, which the first rows' warp takes
    for (int stream = 0; stream < shape.streams; ++stream) {
      for (int column = slice * problem.plan.slice_width + lane_id() * 8; column < end; column += kWarp * 8) {
        Vector<float> weights[kRows];
#pragma unroll
        for (int r = 0; r < kRows; ++r)
          weights[r] =
              Ops::load(shape, gates.fn + shape.offset(min(row + r, gates.rows - 1), stream), column);
#pragma unroll
        for (int t = 0; t < kTokens; ++t) {
          const Vector<T> values = Ops::load(shape, tokens[t] + stream * problem.residual.stride, column);
#pragma unroll
          for (int r = 0; r < kRows; ++r) sums[t][r] = dot(values, weights[r], sums[t][r]);
          if (row == 0) sums[t][kRows] = dot(values, values, sums[t][kRows]);
        }
      }
    }
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
      float* to = problem.partials + ((first + t) * problem.plan.slices + slice) * gates.sums_width();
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

void launch_simt_projection(const Context& context, const MhcPreProblem& problem) {
  with_float_type(problem.shape.dtype, [&](auto type) {
    launch(context, projection_kernel<decltype(type)>,
           {ceil_div(problem.shape.tokens, kTokens) * problem.plan.slices, kThreads}, problem);
  });
}

}  // namespace moesaic::gpu

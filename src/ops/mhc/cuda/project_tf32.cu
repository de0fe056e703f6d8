// The projection for any dtype, stream count and hidden size, in TF32 (tf32.cuh). It leaves each slice's sums
// for the collapse.
//
// A block takes one slice of a tile of tokens, and some rows of fn. All 8 warps have the same role: each
// multiplies 32 columns of every stream, from global memory straight into fragments. Shared memory holds the
// warps' sums for 16 tokens at a time. No sum's order depends on the size of the tile.
#include "cuda/ptx/memory.cuh"
#include "ops/mhc/cuda/streams.cuh"
#include "ops/mhc/cuda/tf32.cuh"

namespace moesaic::gpu {
namespace {

constexpr int kWarps = MhcForwardPlan::kSliceWidth / 32;
constexpr int kThreads = kWarps * kWarp;

// For kTokenTiles times 16 tokens and kRowTiles times 8 rows. Lane 4g + q holds 8 columns of tokens g, g + 8,
// ... and of rows g, g + 8, ...
template <class T, int kTokenTiles, int kRowTiles>
class Projection {
 public:
  static constexpr int kRows = 8 * kRowTiles;
  using WarpSums = float[kWarps][16][kRows + 1];  // the last is the sum of squares

  __device__ __forceinline__ explicit Projection(const MhcPreProblem& problem)
      : problem_(problem),
        shape_(problem.shape),
        first_row_(blockIdx.x % problem.plan.row_parts * kRows),
        slice_(blockIdx.x / problem.plan.row_parts % problem.plan.slices),
        first_token_(int64_t{blockIdx.x / problem.plan.row_parts / problem.plan.slices} * (16 * kTokenTiles)),
        column_(slice_ * MhcForwardPlan::kSliceWidth + threadIdx.x / kWarp * 32 + q() * 8) {
#pragma unroll
    for (int t = 0; t < 2 * kTokenTiles; ++t)
      tokens_[t] = problem.residual.at<T>(min(first_token_ + 8 * t + g(), shape_.tokens - 1), 0);
  }

  __device__ __forceinline__ void prefetch(int stream) const {
    if (q() != 0 || column_ >= shape_.hidden) return;
#pragma unroll
    for (const T* token : tokens_) prefetch_to_l2(token + stream * problem_.residual.stride + column_);
    if (first_token_ != 0) return;
#pragma unroll
    for (int r = 0; r < kRowTiles; ++r) prefetch_to_l2(fn_row(r, stream) + column_);
  }

  __device__ __forceinline__ void add_stream(int stream) {
    Vector<T> values[2 * kTokenTiles] = {};
    Vector<float> weights[kRowTiles] = {};
    if (shape_.has_whole_vectors() && column_ < shape_.hidden) {
      load<true>(stream, values, weights);
    } else if constexpr (kTokenTiles == 1) {
      load<false>(stream, values, weights);
    }
#pragma unroll
    for (int t = 0; t < 2 * kTokenTiles; ++t) squares_[t] = dot(values[t], values[t], squares_[t]);
#pragma unroll
    for (int e = 0; e < 8; e += 2) {
#pragma unroll
      for (int i = 0; i < kTokenTiles * kRowTiles; ++i) {
        const int t = i / kRowTiles, r = i % kRowTiles;
        const Vector<T>&upper = values[2 * t], &lower = values[2 * t + 1];
        mma_split(sums_[t][r], Tf32Fragment<T, 4>::split({upper[e], lower[e], upper[e + 1], lower[e + 1]}),
                  Tf32Fragment<float, 2>::split({weights[r][e], weights[r][e + 1]}));
      }
    }
  }

  __device__ __forceinline__ void write_partials(WarpSums& of_warp) const {
#pragma unroll
    for (int t = 0; t < kTokenTiles; ++t) {
      if (t > 0) __syncthreads();
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        float* own = of_warp[threadIdx.x / kWarp][8 * half + g()];
#pragma unroll
        for (int i = 0; i < 2 * kRowTiles; ++i)
          own[i / 2 * 8 + 2 * q() + i % 2] = sums_[t][i / 2][2 * half + i % 2];
        const float squares = reduce_lanes<4>(squares_[2 * t + half], Sum{});
        if (q() == 0) own[kRows] = squares;
      }
      __syncthreads();
      add_warps(of_warp, first_token_ + 16 * t);
    }
  }

 private:
  static __device__ __forceinline__ int g() { return lane_id() / 4; }
  static __device__ __forceinline__ int q() { return lane_id() % 4; }

  template <bool kWhole>
  __device__ __forceinline__ void load(int stream, Vector<T> (&values)[2 * kTokenTiles],
                                       Vector<float> (&weights)[kRowTiles]) const {
    const int count = shape_.hidden - column_;
#pragma unroll
    for (int t = 0; t < 2 * kTokenTiles; ++t)
      values[t] = load_vector<kWhole>(tokens_[t] + stream * problem_.residual.stride + column_, count);
#pragma unroll
    for (int r = 0; r < kRowTiles; ++r) weights[r] = load_vector<kWhole>(fn_row(r, stream) + column_, count);
  }

  // Rows past the last repeat it.
  __device__ __forceinline__ const float* fn_row(int r, int stream) const {
    const int row = min(first_row_ + 8 * r + g(), problem_.gates.rows - 1);
    return problem_.gates.fn.floats() + (row * shape_.streams + stream) * int64_t{shape_.hidden};
  }

  __device__ __forceinline__ void add_warps(const WarpSums& of_warp, int64_t first_token) const {
    const Gates& gates = problem_.gates;
#pragma unroll 1
    for (int i = threadIdx.x; i < 16 * (kRows + 1); i += kThreads) {
      const int t = i / (kRows + 1), own_row = i % (kRows + 1);
      float sum = 0;
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp) sum += of_warp[warp][t][own_row];
      const int row = own_row == kRows ? gates.rows : first_row_ + own_row;
      const bool wanted = own_row == kRows ? first_row_ == 0 : row < gates.rows;
      if (wanted && first_token + t < shape_.tokens)
        problem_.partials[((first_token + t) * problem_.plan.slices + slice_) * gates.sums_width() + row] =
            sum;
    }
  }

  const MhcPreProblem& problem_;
  const MhcShape& shape_;
  const int first_row_;
  const int slice_;
  const int64_t first_token_;
  const int column_;
  const T* tokens_[2 * kTokenTiles];
  float sums_[kTokenTiles][kRowTiles][4] = {};
  float squares_[2 * kTokenTiles] = {};
};

template <class T, int kTokenTiles, int kRowTiles>
__global__ void __launch_bounds__(kThreads)
    tf32_projection_kernel(const __grid_constant__ MhcPreProblem problem) {
  __shared__ typename Projection<T, kTokenTiles, kRowTiles>::WarpSums sums;
  // Large tiles prefetch one stream ahead. All at once, they would evict each other from L2.
  constexpr bool kSmall = kTokenTiles == 1;
  const int streams = problem.shape.streams;
  Projection<T, kTokenTiles, kRowTiles> projection(problem);
#pragma unroll 1
  for (int stream = 0; kSmall && stream < streams; ++stream) projection.prefetch(stream);
  pdl_wait();
#pragma unroll 1
  for (int stream = 0; stream < streams; ++stream) {
    if (!kSmall && stream + 1 < streams) projection.prefetch(stream + 1);
    projection.add_stream(stream);
  }
  projection.write_partials(sums);
}

template <class T, int kTokenTiles, int kRowTiles>
void launch_tiles(const Context& context, const MhcPreProblem& problem) {
  const int64_t tiles = ceil_div(problem.shape.tokens, 16 * kTokenTiles);
  launch(context, tf32_projection_kernel<T, kTokenTiles, kRowTiles>,
         {tiles * problem.plan.slices * problem.plan.row_parts, kThreads}, problem);
}

}  // namespace

void launch_tf32_projection(const Context& context, const MhcPreProblem& problem) {
  with_float_type(problem.shape.dtype, [&](auto type) {
    using T = decltype(type);
    constexpr int kTokenTiles = 8 / sizeof(T);
    // Only the small tile has the registers to load rows element by element.
    if (problem.plan.few_tokens || !problem.shape.has_whole_vectors())
      return launch_tiles<T, 1, 1>(context, problem);
    if (problem.gates.rows <= 8) return launch_tiles<T, kTokenTiles, 1>(context, problem);
    if (problem.gates.rows <= 24) return launch_tiles<T, kTokenTiles, 3>(context, problem);
    launch_tiles<T, kTokenTiles, MhcForwardPlan::kTf32MaxRowTiles>(context, problem);
  });
}

}  // namespace moesaic::gpu

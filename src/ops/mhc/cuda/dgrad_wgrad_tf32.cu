// The gradients of the residual (dgrad) and of fn (wgrad) for any shape, in TF32 (tf32.cuh) and in one read
// of the residual. A block keeps a span of one stream's columns of fn and of its gradient in registers, while
// it walks a chunk of tokens.
//
// All 4 warps have the same role, for their part of the span. Columns are the rows of both products, so a
// lane holds the same elements of the residual and of its gradient, and they pass between global memory and
// fragments directly. Shared memory is one `Stage`: the terms of 64 tokens, and where their rows lie.
#include "cuda/ptx/cp_async.cuh"
#include "ops/mhc/cuda/streams.cuh"
#include "ops/mhc/cuda/tf32.cuh"

namespace moesaic::gpu {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarp;
constexpr int kStageTokens = 64;

// kRowTiles times 8 bounds the rows of fn.
template <class T, int kRowTiles>
struct Stage {
  static constexpr int kMatrices = kRowTiles > 3 ? 1 : 2;  // of 16 columns, for each warp
  static constexpr int kSpan = kWarps * 16 * kMatrices;
  static constexpr int kWidth = 8 * kRowTiles + 12;  // an odd multiple of 4, against bank conflicts

  alignas(16) float terms[kStageTokens][kWidth];
  // The residual, the gradient from its other uses, and that of the collapsed row. The last two may be null.
  const T* rows[3][kStageTokens];

  // Tokens from `end` on repeat the last one's rows, with terms of zero.
  __device__ __forceinline__ void fill(const MhcPreBackwardProblem& problem, int stream, int first_column,
                                       int64_t first, int64_t end) {
    for (int i = threadIdx.x; i < kStageTokens * kWidth / 4; i += kThreads) {
      const int t = i / (kWidth / 4), term = i % (kWidth / 4) * 4;
      const bool present = first + t < end && term < problem.terms_width();
      cp_async<Eviction::Normal>(&terms[t][term],
                                 problem.terms + (present ? (first + t) * problem.terms_width() + term : 0),
                                 present);
    }
    cp_async_commit();
    if (threadIdx.x < kStageTokens) {
      const int64_t token = min(first + threadIdx.x, end - 1);
      const T* own[3] = {problem.residual.at<T>(token, stream),
                         problem.grad_through.rows ? problem.grad_through.at<T>(token, stream) : nullptr,
                         problem.grad_collapsed ? problem.grad_collapsed.at<T>(token) : nullptr};
#pragma unroll
      for (int i = 0; i < 3; ++i) {
        rows[i][threadIdx.x] = own[i];
#pragma unroll
        for (int column = 0; column < kSpan; column += 128 / sizeof(T))
          if (own[i] != nullptr && first_column + column < problem.shape.hidden)
            prefetch_to_l2(own[i] + first_column + column);
      }
    }
    cp_async_wait<0>();
  }
};

// Lane 4g + q holds kColumns consecutive columns of tokens 2q and 2q + 1. Columns 2m and 2m + 1 of those are
// rows g and g + 8 of matrix m.
template <class T, int kRowTiles>
class Products {
 public:
  using Tokens = Stage<T, kRowTiles>;

  __device__ __forceinline__ Products(const MhcPreBackwardProblem& problem, int stream, int first_column)
      : problem_(problem),
        shape_(problem.shape),
        stream_(stream),
        column_(first_column + threadIdx.x / 4 * kColumns) {}

  __device__ __forceinline__ void load_weights() {
    const auto weight = [&](int row, int column) {
      return has(row, column) ? problem_.gates.fn.floats()[shape_.offset(row, stream_) + column_ + column]
                              : 0;
    };
#pragma unroll
    for (int i = 0; i < kRowTiles * kMatrices; ++i) {
      const int r = i / kMatrices, m = i % kMatrices, row = 8 * r + q();
      fn_[r][m] = Tf32Fragment<float, 4>::split(
          {weight(row, 2 * m), weight(row, 2 * m + 1), weight(row + 4, 2 * m), weight(row + 4, 2 * m + 1)});
    }
  }

  // Takes the 16 tokens from the stage's t-th, which is token `first`.
  __device__ __forceinline__ void step(const Tokens& stage, int t, int64_t first, int64_t end) {
    Columns loaded[2][2][3];  // by half of the step, token of the lane's pair, and kind of row
    const auto load = [&](auto whole) {
#pragma unroll
      for (int i = 0; i < 12; ++i) {
        const int half = i / 6, odd = i / 3 % 2, kind = i % 3;
        const T* row = stage.rows[kind][t + 8 * half + 2 * q() + odd];
        loaded[half][odd][kind] = kind == 0 || row != nullptr ? load_vector<decltype(whole)::value, kColumns>(
                                                                    row + column_, shape_.hidden - column_)
                                                              : Columns{};
      }
    };
    shape_.has_whole_vectors() && column_ < shape_.hidden ? load(std::true_type{}) : load(std::false_type{});
    float sums[2][kMatrices][4] = {};
#pragma unroll
    for (int r = 0; r < kRowTiles; ++r) {
      // The tensor cores truncate as they add, which over a whole chunk would shrink the sums.
      float step_sums[kMatrices][4] = {};
#pragma unroll
      for (int half = 0; half < 2; ++half)
        multiply(stage.terms + t + 8 * half, r, loaded[half][0][0], loaded[half][1][0], sums[half],
                 step_sums);
#pragma unroll
      for (int i = 0; i < 4 * kMatrices; ++i) grad_fn_[r][i / 4][i % 4] += step_sums[i / 4][i % 4];
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int half = i / 2, odd = i % 2, own = 8 * half + 2 * q() + odd;
      if (first + own < end)
        store_gradient(first + own, stage.terms[t + own], loaded[half][odd], sums[half], odd);
    }
  }

  __device__ __forceinline__ void store_fn_gradient(int64_t chunk) const {
#pragma unroll
    for (int i = 0; i < kRowTiles * kMatrices * 4; ++i) {
      const int r = i / 4 / kMatrices, m = i / 4 % kMatrices, row = 8 * r + 2 * q() + i % 2,
                column = 2 * m + i % 4 / 2;
      if (has(row, column))
        problem_.fn_partial(chunk, row, stream_)[column_ + column] = grad_fn_[r][m][i % 4];
    }
  }

 private:
  static constexpr int kMatrices = Tokens::kMatrices;
  static constexpr int kColumns = 2 * kMatrices;
  using Columns = Vector<T, kColumns>;

  static __device__ __forceinline__ int g() { return lane_id() / 4; }
  static __device__ __forceinline__ int q() { return lane_id() % 4; }
  __device__ __forceinline__ bool has(int row, int column) const {
    return row < problem_.gates.rows && column_ + column < shape_.hidden;
  }

  // Both products for 8 tokens and the r-th 8 rows of fn.
  __device__ __forceinline__ void multiply(const float (*terms)[Tokens::kWidth], int r, const Columns& even,
                                           const Columns& odd, float (&dgrad)[kMatrices][4],
                                           float (&wgrad)[kMatrices][4]) const {
    const auto by_token =
        Tf32Fragment<float, 2>::split({terms[g()][8 * r + q()], terms[g()][8 * r + q() + 4]});
    const auto by_row =
        Tf32Fragment<float, 2>::split({terms[2 * q()][8 * r + g()], terms[2 * q() + 1][8 * r + g()]});
#pragma unroll
    for (int m = 0; m < kMatrices; ++m) {
      mma_split(dgrad[m], fn_[r][m], by_token);
      mma_split(wgrad[m],
                Tf32Fragment<T, 4>::split({even[2 * m], even[2 * m + 1], odd[2 * m], odd[2 * m + 1]}),
                by_row);
    }
  }

  __device__ __forceinline__ void store_gradient(int64_t token, const float* terms, const Columns (&rows)[3],
                                                 const float (&sums)[kMatrices][4], int odd) const {
    const float weight = terms[problem_.gates.rows + stream_];
    const float gain = terms[problem_.gates.rows + shape_.streams];
    const auto gradient = Columns::generate([&](int e) {
      return sums[e / 2][e % 2 * 2 + odd] + fmaf(gain, rows[0][e], fmaf(weight, rows[2][e], rows[1][e]));
    });
    gradient.store(static_cast<T*>(problem_.grad_residual) + shape_.offset(token, stream_) + column_,
                   shape_.hidden - column_, shape_.has_whole_vectors());
  }

  const MhcPreBackwardProblem& problem_;
  const MhcShape& shape_;
  const int stream_;
  const int column_;
  Tf32Fragment<float, 4> fn_[kRowTiles][kMatrices];
  float grad_fn_[kRowTiles][kMatrices][4] = {};
};

template <class T, int kRowTiles>
__global__ void __launch_bounds__(kThreads)
    tf32_dgrad_wgrad_kernel(const __grid_constant__ MhcPreBackwardProblem problem, int spans) {
  __shared__ Stage<T, kRowTiles> stage;
  const MhcShape& shape = problem.shape;
  // Streams vary fastest, so that the blocks that share the collapsed row's gradient run together.
  const int stream = blockIdx.x % shape.streams;
  const int first_column = blockIdx.x / shape.streams % spans * Stage<T, kRowTiles>::kSpan;
  const int64_t chunk = blockIdx.x / shape.streams / spans;
  const int64_t end = min((chunk + 1) * problem.plan.chunk_tokens, shape.tokens);
  Products<T, kRowTiles> products(problem, stream, first_column);
  pdl_trigger_and_wait();
  products.load_weights();
  for (int64_t first = chunk * problem.plan.chunk_tokens; first < end; first += kStageTokens) {
    stage.fill(problem, stream, first_column, first, end);
    __syncthreads();
#pragma unroll 1
    for (int t = 0; t < kStageTokens && first + t < end; t += 16) products.step(stage, t, first + t, end);
    __syncthreads();
  }
  products.store_fn_gradient(chunk);
}

template <class T, int kRowTiles>
void launch_spans(const Context& context, const MhcPreBackwardProblem& problem) {
  const auto spans = static_cast<int>(ceil_div(problem.shape.hidden, Stage<T, kRowTiles>::kSpan));
  launch(context, tf32_dgrad_wgrad_kernel<T, kRowTiles>,
         {problem.plan.chunks * spans * problem.shape.streams, kThreads}, problem, spans);
}

}  // namespace

void launch_tf32_dgrad_wgrad(const Context& context, const MhcPreBackwardProblem& problem) {
  with_float_type(problem.shape.dtype, [&](auto type) {
    using T = decltype(type);
    if (problem.gates.rows <= 8) return launch_spans<T, 1>(context, problem);
    if (problem.gates.rows <= 24) return launch_spans<T, 3>(context, problem);
    launch_spans<T, kMaxProjections / 8>(context, problem);
  });
}

}  // namespace moesaic::gpu

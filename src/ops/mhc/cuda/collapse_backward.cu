// The backward pass of the collapse (MhcCollapseBackwardProblem). All warps of a block have the same role,
// and add to the same dot products of a token.
//
// Without a norm, a block takes one token. With one, it takes a run of tokens. The gradient in front of the
// norm is a blend of the incoming gradient and the collapsed row, so one pass over a token's streams takes
// their dot products with both, and a short second pass writes the blend. Static shared memory holds the
// warps' sums and the run's collapse weights. Dynamic shared memory, if there is enough, holds the run's sum
// for norm_weight and the collapsed row; otherwise they wait in their outputs.
#include "cuda/ptx/memory.cuh"
#include "ops/mhc/cuda/streams.cuh"

namespace moesaic {
namespace {

using namespace gpu;

constexpr int kThreads = 128;

// Without a least number of blocks, ptxas aims for so many that eight streams spill.
template <class Ops>
__global__ void __launch_bounds__(kThreads, Ops::kStreams == 8 ? 4 : 0)
    collapse_backward_kernel(const __grid_constant__ MhcCollapseBackwardProblem problem) {
  using T = typename Ops::T;
  pdl_trigger_and_wait();
  const MhcShape& shape = problem.shape;
  const int64_t token = blockIdx.x;
  const T* residual = problem.residual.at<T>(token, 0);
  const T* grad = problem.grad_layer_input.at<T>(token);
  float dots[Ops::kMax] = {};
  for (int column = threadIdx.x * 8; column < shape.hidden; column += kThreads * 8) {
    typename Ops::Vectors streams;
    Ops::load_streams(shape, residual, problem.residual.stride, column, streams);
    const Vector<T> grads = Ops::load(shape, grad, column);
    Ops::each_stream(shape, [&](int i) { dots[i] = dot(grads, streams[i], dots[i]); });
  }
  Ops::each_stream(shape, [&](int i) {
    const float sum = reduce_block(dots[i], Sum{});
    if (threadIdx.x == 0) problem.grad_weights[token * shape.streams + i] = sum;
  });
}

constexpr int kNormWarps = 8;
constexpr int kNormThreads = kNormWarps * kWarp;

template <class Ops>
class NormBackward {
 public:
  using T = typename Ops::T;
  // With y the collapsed row, R the streams, and g the incoming gradient times norm_weight: y.y, g.y, each
  // g.R, and each y.R.
  static constexpr int kSquares = 0, kProduct = 1, kGradDots = 2, kRowDots = 2 + Ops::kMax,
                       kSums = 2 + 2 * Ops::kMax;
  using WarpSums = float[kSums][kNormWarps];

  __device__ __forceinline__ NormBackward(const MhcCollapseBackwardProblem& problem, int64_t token)
      : problem_(problem),
        shape_(problem.shape),
        token_(token),
        residual_(problem.residual.at<T>(token, 0)),
        grad_(problem.grad_layer_input.at<T>(token)) {}

  template <class Body>
  __device__ __forceinline__ void each_column(const Body& body) const {
#pragma unroll 1
    for (int column = threadIdx.x * 8; column < shape_.hidden; column += kNormThreads * 8) body(column);
  }

  __device__ __forceinline__ T* output() const {
    return static_cast<T*>(problem_.grad_collapsed) + token_ * problem_.grad_collapsed_stride;
  }

  __device__ __forceinline__ void prefetch() const {
    if (!starts_line<T>()) return;
    each_column([&](int column) {
      Ops::each_stream(shape_,
                       [&](int i) { prefetch_to_l2(residual_ + i * problem_.residual.stride + column); });
      prefetch_to_l2(grad_ + column);
    });
  }

  // The first pass, which leaves the collapsed row in `row`.
  __device__ __forceinline__ void add_dots(const float* weights, T* row, WarpSums& of_warp) const {
    float sums[kSums] = {};
    each_column([&](int column) {
      typename Ops::Vectors streams;
      Ops::load_streams(shape_, residual_, problem_.residual.stride, column, streams);
      const Vector<float> grads = weighted(Ops::load(shape_, grad_, column), column);
      const Vector<T> collapsed = Ops::collapse(shape_, streams, weights);
      Ops::store(shape_, row, column, collapsed);
      sums[kSquares] = dot(collapsed, collapsed, sums[kSquares]);
      sums[kProduct] = dot(grads, collapsed, sums[kProduct]);
      Ops::each_stream(shape_, [&](int i) {
        sums[kGradDots + i] = dot(grads, streams[i], sums[kGradDots + i]);
        sums[kRowDots + i] = dot(collapsed, streams[i], sums[kRowDots + i]);
      });
    });
#pragma unroll
    for (int i = 0; i < kSums; ++i) {
      const float sum = reduce_lanes(sums[i], Sum{});
      if (lane_id() == 0) of_warp[i][threadIdx.x / kWarp] = sum;
    }
  }

  // The second pass. It adds this token's term of norm_weight's gradient to `terms`.
  __device__ __forceinline__ void write_gradients(const WarpSums& of_warp, const T* row, float* terms) const {
    const auto total = [&](int i) {
      float sum = 0;
#pragma unroll
      for (const float part : of_warp[i]) sum += part;
      return sum;
    };
    const float inverse = problem_.gates.norm.factor(total(kSquares), shape_.hidden);
    const float mean = total(kProduct) * inverse / shape_.hidden;
    const auto blend = [&](float grad, float collapsed) {
      return fmaf(-collapsed * inverse, mean, grad) * inverse;
    };
    each_column([&](int column) {
      const Vector<T> grads = Ops::load(shape_, grad_, column);
      const Vector<T> collapsed = Ops::load(shape_, row, column);
      const Vector<float> before = Ops::load(shape_, terms, column);
      const Vector<float> weighted_grads = weighted(grads, column);
      Ops::store(shape_, output(), column,
                 Vector<T>::generate([&](int e) { return blend(weighted_grads[e], collapsed[e]); }));
      Ops::store(shape_, terms, column, Vector<float>::generate([&](int e) {
                   return fmaf(grads[e], collapsed[e] * inverse, before[e]);
                 }));
    });
    if (threadIdx.x < shape_.streams)
      problem_.grad_weights[token_ * shape_.streams + threadIdx.x] =
          blend(total(kGradDots + threadIdx.x), total(kRowDots + threadIdx.x));
  }

 private:
  __device__ __forceinline__ Vector<float> weighted(const Vector<T>& grads, int column) const {
    const Vector<float> norm_weight = Ops::load(shape_, problem_.gates.norm.weight.floats(), column);
    return Vector<float>::generate([&](int e) { return grads[e] * norm_weight[e]; });
  }

  const MhcCollapseBackwardProblem& problem_;
  const MhcShape& shape_;
  const int64_t token_;
  const T* const residual_;
  const T* const grad_;
};

template <class Ops>
__global__ void __launch_bounds__(kNormThreads, sizeof(typename Ops::Vectors) <= 64 ? kMhcNormBlocks : 1)
    norm_backward_kernel(const __grid_constant__ MhcCollapseBackwardProblem problem, bool in_shared) {
  using Token = NormBackward<Ops>;
  extern __shared__ uint4 shared[];
  __shared__ alignas(16) typename Token::WarpSums sums[2];
  __shared__ alignas(16) float weights[kMhcMaxNormRun][Ops::kMax];
  pdl_trigger_and_wait();
  const MhcShape& shape = problem.shape;
  const int n = Ops::streams(shape);
  const int64_t first = blockIdx.x * problem.norm_run;
  const int count = static_cast<int>(min(problem.norm_run, shape.tokens - first));
  float* run_terms = problem.norm_terms + int64_t{blockIdx.x} * shape.hidden;
  float* terms = in_shared ? reinterpret_cast<float*>(shared) : run_terms;
  const Token first_token(problem, first);
  first_token.prefetch();
  first_token.each_column([&](int column) { Ops::store(shape, terms, column, Vector<float>{}); });
  for (int i = threadIdx.x; i < count * n; i += kNormThreads)
    weights[i / n][i % n] = problem.weight(first + i / n, i % n);
  __syncthreads();
#pragma unroll 1
  for (int t = 0; t < count; ++t) {
    const Token token(problem, first + t);
    auto* row = in_shared ? reinterpret_cast<typename Ops::T*>(terms + shape.hidden) : token.output();
    token.add_dots(weights[t], row, sums[t % 2]);
    if (t + 1 < count) Token(problem, first + t + 1).prefetch();
    __syncthreads();
    token.write_gradients(sums[t % 2], row, terms);
  }
  if (in_shared)
    first_token.each_column(
        [&](int column) { Ops::store(shape, run_terms, column, Ops::load(shape, terms, column)); });
}

}  // namespace

template <>
void MhcCollapseBackwardProblem::run<Backend::Cuda>(const Context& context) const {
  with_stream_ops(shape, [&](auto ops) {
    using Ops = decltype(ops);
    if (!gates.norm) return launch(context, collapse_backward_kernel<Ops>, {shape.tokens, kThreads}, *this);
    const size_t bytes = shape.hidden * (sizeof(float) + sizeof(typename Ops::T));
    constexpr int kStaticBytes = 4 << 10;
    const bool in_shared = bytes + kStaticBytes <= static_cast<size_t>(device_info(context).shared_bytes / 2);
    launch(context, norm_backward_kernel<Ops>,
           {ceil_div(shape.tokens, norm_run), kNormThreads, in_shared ? bytes : 0}, *this, in_shared);
  });
}

}  // namespace moesaic

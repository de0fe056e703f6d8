// Steps 1 and 2 of mhc_pre's backward pass (see MhcPreBackwardProblem). In step 1 a block takes a token, and
// all its warps add to the same dot products. In step 2 a thread takes a token.
#include "ops/mhc/cuda/streams.cuh"
#include "ops/mhc/gates_backward.h"

namespace moesaic {
namespace {

using namespace gpu;

constexpr int kThreads = 128;

// Writes the gradient in front of the norm. Its second pass, and the dot products after it, read from L2.
template <class Ops>
__device__ __forceinline__ void norm_backward(const MhcPreBackwardProblem& problem, int64_t token) {
  using T = typename Ops::T;
  const MhcShape& shape = problem.shape;
  const Gates& gates = problem.gates;
  const T* grad = problem.grad_layer_input.at<T>(token);
  T* output = static_cast<T*>(problem.grad_collapsed) + token * shape.hidden;
  float weights[Ops::kMax];
  Ops::each_stream(shape, [&](int i) {
    weights[i] = gates.collapse_weight(token, problem.saved + token * gates.sums_width(), i);
  });
  const auto weighted_grad = [&](const Vector<T>& grads, int column) {
    const Vector<float> norm_weight = Ops::load(shape, gates.norm_weight, column);
    return Vector<float>::generate([&](int e) { return grads[e] * norm_weight[e]; });
  };
  float squares = 0;
  float product = 0;
  for (int column = threadIdx.x * 8; column < shape.hidden; column += kThreads * 8) {
    typename Ops::Vectors streams;
    Ops::load_streams(shape, problem.residual.at<T>(token, 0), problem.residual.stride, column, streams);
    const Vector<T> values = Ops::collapse(shape, streams, weights);
    squares = dot(values, values, squares);
    product = dot(weighted_grad(Ops::load(shape, grad, column), column), values, product);
    Ops::store(shape, output, column, values);
  }
  const float inverse = gates.inverse_norm(reduce_block(squares, Sum{}), shape.hidden);
  const float mean = reduce_block(product, Sum{}) * inverse / shape.hidden;
  for (int column = threadIdx.x * 8; column < shape.hidden; column += kThreads * 8) {
    const Vector<T> values = Ops::load(shape, static_cast<const T*>(output), column);
    const Vector<T> grads = Ops::load(shape, grad, column);
    const Vector<float> weighted = weighted_grad(grads, column);
    Ops::store(shape, problem.norm_terms + token * shape.hidden, column,
               Vector<float>::generate([&](int e) { return grads[e] * values[e] * inverse; }));
    Ops::store(shape, output, column, Vector<T>::generate([&](int e) {
                 return (weighted[e] - values[e] * inverse * mean) * inverse;
               }));
  }
}

template <class Ops>
__global__ void __launch_bounds__(kThreads)
    collapse_backward_kernel(const __grid_constant__ MhcPreBackwardProblem problem) {
  using T = typename Ops::T;
  pdl_trigger_and_wait();
  const MhcShape& shape = problem.shape;
  const int64_t token = blockIdx.x;
  if (problem.gates.norm_weight != nullptr) norm_backward<Ops>(problem, token);
  const T* residual = problem.residual.at<T>(token, 0);
  const T* grad = problem.collapsed_gradient<T>(token);
  float dots[Ops::kMax] = {};
  for (int column = threadIdx.x * 8; column < shape.hidden; column += kThreads * 8) {
    typename Ops::Vectors streams;
    Ops::load_streams(shape, residual, problem.residual.stride, column, streams);
    const Vector<T> grads = Ops::load(shape, grad, column);
    Ops::each_stream(shape, [&](int i) { dots[i] = dot(grads, streams[i], dots[i]); });
  }
  Ops::each_stream(shape, [&](int i) {
    const float sum = reduce_block(dots[i], Sum{});
    if (threadIdx.x == 0) problem.grad_collapse[token * shape.streams + i] = sum;
  });
}

// Blocks are one warp, to spread over the GPU. With any number of streams, the Sinkhorn tapes are in dynamic
// shared memory: a stack of over 1 KiB would make the driver reserve local memory for every thread that the
// GPU can hold.
static_assert(MhcBackwardPlan::kCudaGateRun == kWarp);
template <int N>
__global__ void __launch_bounds__(kWarp)
    gates_backward_kernel(const __grid_constant__ MhcPreBackwardProblem problem) {
  pdl_trigger_and_wait();
  using Tape = typename GatesBackward<N>::Tape;
  extern __shared__ uint4 tapes[];
  Tape own_tape;
  if (global_thread() < problem.shape.tokens)
    GatesBackward<N>(problem, global_thread())
        .run(N > 0 ? own_tape : reinterpret_cast<Tape*>(tapes)[lane_id()]);
  __syncwarp();
  const int width = problem.gate_terms_width();
  const int64_t first = int64_t{blockIdx.x} * kWarp;
  for (int i = lane_id(); i < width; i += kWarp) {
    float* terms = problem.gate_terms + first * width + i;
    double sum = 0;
#pragma unroll
    for (int t = 0; t < kWarp; ++t) sum += first + t < problem.shape.tokens ? terms[t * width] : 0;
    *terms = static_cast<float>(sum);
  }
}

}  // namespace

template <>
void MhcPreBackwardProblem::run<Backend::Cuda>(const Context& context) const {
  with_stream_ops(shape, [&](auto ops) {
    launch(context, collapse_backward_kernel<decltype(ops)>, {shape.tokens, kThreads}, *this);
  });
  launch(context, shape.streams == 4 ? gates_backward_kernel<4> : gates_backward_kernel<0>,
         {.blocks = ceil_div(shape.tokens, kWarp),
          .threads = kWarp,
          .shared_bytes = shape.streams == 4 ? 0 : kWarp * sizeof(Sinkhorn<0>::Tape),
          .dependent = false},
         *this);
  plan.tensor_cores ? launch_mma_dgrad_wgrad(context, *this) : launch_simt_dgrad_wgrad(context, *this);
}

}  // namespace moesaic

// The per-token steps of mhc_pre's backward pass.
#include "mhc/cuda/streams.cuh"

namespace moesaic {
namespace {

using namespace cuda;

constexpr int kThreads = 128;

// Writes the gradient in front of the norm. Its second pass, and the dot products after it, read from L2.
template <class Build>
__device__ __forceinline__ void norm_backward(const MhcPreBackwardTask& task, int64_t token) {
  using T = typename Build::T;
  const MhcShape& shape = task.shape;
  const Gates& gates = task.gates;
  const T* grad = task.grad_layer_input.at<T>(token);
  T* output = static_cast<T*>(task.grad_collapsed) + token * shape.hidden;
  float weights[Build::kMost];
  Build::each_stream(shape, [&](int i) {
    weights[i] = gates.collapse_weight(token, task.saved + token * gates.sums_width(), i);
  });
  const auto weighted_grad = [&](const Vector<T>& grads, int column) {
    const Vector<float> norm_weight = Build::load(shape, gates.norm_weight, column);
    return Vector<float>::generate([&](int e) { return grads[e] * norm_weight[e]; });
  };
  float squares = 0;
  float product = 0;
  for (int column = threadIdx.x * 8; column < shape.hidden; column += kThreads * 8) {
    typename Build::Vectors streams;
    Build::load_streams(shape, task.residual.at<T>(token, 0), task.residual.stride, column, streams);
    const Vector<T> values = Build::collapse(shape, streams, weights);
    squares = dot(values, values, squares);
    product = dot(weighted_grad(Build::load(shape, grad, column), column), values, product);
    Build::store(shape, output, column, values);
  }
  const float inverse = gates.inverse_norm(reduce_block(squares, Sum{}), shape.hidden);
  const float mean = reduce_block(product, Sum{}) * inverse / shape.hidden;
  for (int column = threadIdx.x * 8; column < shape.hidden; column += kThreads * 8) {
    const Vector<T> values = Build::load(shape, static_cast<const T*>(output), column);
    const Vector<T> grads = Build::load(shape, grad, column);
    const Vector<float> weighted = weighted_grad(grads, column);
    Build::store(shape, task.norm_terms + token * shape.hidden, column,
                 Vector<float>::generate([&](int e) { return grads[e] * values[e] * inverse; }));
    Build::store(shape, output, column, Vector<T>::generate([&](int e) {
                   return (weighted[e] - values[e] * inverse * mean) * inverse;
                 }));
  }
}

// A block per token.
template <class Build>
__global__ void __launch_bounds__(kThreads)
    collapse_backward_kernel(const __grid_constant__ MhcPreBackwardTask task) {
  using T = typename Build::T;
  await_inputs();
  const MhcShape& shape = task.shape;
  const int64_t token = blockIdx.x;
  if (task.gates.norm_weight != nullptr) norm_backward<Build>(task, token);
  const T* residual = task.residual.at<T>(token, 0);
  const T* grad = task.collapsed_gradient<T>(token);
  float dots[Build::kMost] = {};
  for (int column = threadIdx.x * 8; column < shape.hidden; column += kThreads * 8) {
    typename Build::Vectors streams;
    Build::load_streams(shape, residual, task.residual.stride, column, streams);
    const Vector<T> grads = Build::load(shape, grad, column);
    Build::each_stream(shape, [&](int i) { dots[i] = dot(grads, streams[i], dots[i]); });
  }
  Build::each_stream(shape, [&](int i) {
    const float sum = reduce_block(dots[i], Sum{});
    if (threadIdx.x == 0) task.grad_collapse[token * shape.streams + i] = sum;
  });
}

// A thread per token, in blocks of one warp to spread over the GPU.
static_assert(MhcPreBackwardTask::kCudaGateRun == kWarp);
template <int N>
__global__ void __launch_bounds__(kWarp)
    gates_backward_kernel(const __grid_constant__ MhcPreBackwardTask task) {
  await_inputs();
  if (global_thread() < task.shape.tokens) task.backward_gates<N>(global_thread());
  __syncwarp();
  const int width = task.gate_terms_width();
  const int64_t first = int64_t{blockIdx.x} * kWarp;
  for (int i = lane_id(); i < width; i += kWarp) {
    float* terms = task.gate_terms + first * width + i;
    double sum = 0;
#pragma unroll
    for (int t = 0; t < kWarp; ++t) sum += first + t < task.shape.tokens ? terms[t * width] : 0;
    *terms = static_cast<float>(sum);
  }
}

}  // namespace

template <>
void MhcPreBackwardTask::run<Backend::Cuda>(const Context& context) const {
  with_mhc_build(shape, [&](auto build) {
    launch(context, collapse_backward_kernel<decltype(build)>, {shape.tokens, kThreads}, *this);
  });
  launch(context, shape.streams == 4 ? gates_backward_kernel<4> : gates_backward_kernel<0>,
         {.blocks = ceil_div(shape.tokens, kWarp), .threads = kWarp, .starts_early = false}, *this);
  tuned ? launch_tuned_columns(context, *this) : launch_general_columns(context, *this);
}

}  // namespace moesaic

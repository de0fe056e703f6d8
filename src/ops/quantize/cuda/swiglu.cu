// swiglu. Forward, a thread takes 8 results. Backward, a block takes a row, since the gradient of its weight
// is a sum over the row.
#include "cuda/divisor.cuh"
#include "cuda/reduce.cuh"
#include "cuda/runtime/launch.cuh"
#include "ops/quantize/problem.h"
#include "shared/cuda/swiglu.cuh"

namespace moesaic {
namespace {

using namespace gpu;

constexpr int kThreads = 256;

template <class T, bool kAligned>
__global__ void __launch_bounds__(kThreads)
    forward_kernel(const __grid_constant__ SwigluProblem problem, const Divisor vectors_per_row) {
  pdl_trigger_and_wait();
  const int64_t row = vectors_per_row.quotient(global_thread());
  if (row >= problem.live.total()) return;
  const int64_t column = (global_thread() - row * vectors_per_row.value) * 8;
  const int64_t count = problem.width - column;
  Vector<T> y;
  if (problem.live.is_live(row)) {
    const T* gate = problem.x.at<T>(row) + column;
    y = activate(problem.activation, load_vector<kAligned>(gate, count),
                 load_vector<kAligned>(gate + problem.width, count), row);
  } else {
    const float filler = problem.live.filler(row);
    y = Vector<T>::generate([&](int) { return filler; });
  }
  store_vector<kAligned>(static_cast<T*>(problem.y) + row * problem.width + column, y, count);
}

template <class T, bool kAligned>
__global__ void __launch_bounds__(kThreads)
    backward_kernel(const __grid_constant__ SwigluBackwardProblem problem) {
  pdl_trigger_and_wait();
  const SwigluProblem& forward = problem.forward;
  const int64_t row = blockIdx.x;
  const bool live = forward.live.is_live(row);
  const float weight = live ? forward.activation.weights.number_or(row, 1.F) : 0;
  const float filler = live ? 0 : forward.live.filler(row);
  const T* x = forward.x.at<T>(row);
  const T* grad_y = problem.grad_y.at<T>(row);
  T* grad_x = static_cast<T*>(problem.grad_x) + row * 2 * forward.width;
  float grad_weight = filler;
  for (int64_t column = threadIdx.x * 8; column < forward.width; column += blockDim.x * 8) {
    const int64_t count = forward.width - column;
    if (live) {
      const auto gate = load_vector<kAligned>(x + column, count);
      const auto up = load_vector<kAligned>(x + forward.width + column, count);
      const auto grad = load_vector<kAligned>(grad_y + column, count);
      store_swiglu_gradient<kAligned>(forward.activation, gate, up, weight, grad, grad_x + column,
                                      forward.width, count, grad_weight);
    } else {
      const auto filled = Vector<T>::generate([&](int) { return filler; });
      store_vector<kAligned>(grad_x + column, filled, count);
      store_vector<kAligned>(grad_x + forward.width + column, filled, count);
    }
  }
  if (problem.grad_weights == nullptr) return;
  grad_weight = reduce_block(grad_weight, Sum{});
  if (threadIdx.x == 0) problem.grad_weights[row] = grad_weight;
}

bool has_whole_vectors(const SwigluProblem& problem) { return problem.x.aligned() && problem.width % 8 == 0; }

}  // namespace

template <>
void SwigluProblem::run<Backend::Cuda>(const Context& context) const {
  const Divisor vectors_per_row(ceil_div(width, 8));
  with_float_type_and_flag(dtype, has_whole_vectors(*this) && is_aligned(y), [&](auto type, auto aligned) {
    launch(context, forward_kernel<decltype(type), decltype(aligned)::value>,
           {ceil_div(live.total() * vectors_per_row.value, kThreads), kThreads}, *this, vectors_per_row);
  });
}

template <>
void SwigluBackwardProblem::run<Backend::Cuda>(const Context& context) const {
  const bool whole = has_whole_vectors(forward) && grad_y.aligned() && is_aligned(grad_x);
  with_float_type_and_flag(forward.dtype, whole, [&](auto type, auto aligned) {
    launch(context, backward_kernel<decltype(type), decltype(aligned)::value>,
           {forward.live.total(), threads_for_row(forward.width, kThreads)}, *this);
  });
}

}  // namespace moesaic

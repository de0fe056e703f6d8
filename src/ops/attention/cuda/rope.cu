// RoPE of q and k in one launch. A thread rotates 8 pairs of one head; there is no shared memory.
#include "cuda/divisor.cuh"
#include "cuda/runtime/launch.cuh"
#include "cuda/vector.cuh"
#include "ops/attention/rope_problem.h"

namespace moesaic {
namespace {

using namespace gpu;

constexpr int kThreads = 128;

template <class T>
struct Pairs {
  Vector<T> low;
  Vector<T> high;

  __device__ RopePair<float> operator[](int i) const { return {low[i], high[i]}; }
};

template <bool kAligned, class T>
__device__ Pairs<T> load_pairs(const T* row, int64_t half, int64_t column) {
  return {load_vector<kAligned>(row + column, half - column),
          load_vector<kAligned>(row + half + column, half - column)};
}

template <class T, class Table, bool kAligned>
__global__ void __launch_bounds__(kThreads)
    rope_kernel(const __grid_constant__ RopeProblem problem, const Divisor vectors, const Divisor all_heads) {
  pdl_trigger_and_wait();
  const int64_t index = vectors.quotient(global_thread());
  const int64_t token = all_heads.quotient(index);
  if (token >= problem.tokens) return;
  const int64_t column = (global_thread() - index * vectors.value) * 8;
  const int64_t head = index - token * all_heads.value;
  const bool is_query = head < problem.q.count;
  const RopeProblem::Heads& heads = is_query ? problem.q : problem.k;
  const int64_t row = token * heads.count + (is_query ? head : head - problem.q.count);

  const int64_t half = problem.half;
  const auto x = load_pairs<kAligned>(heads.x.at<T>(row), half, column);
  const auto cos = load_pairs<kAligned>(problem.cos.at<Table>(token), half, column);
  const auto sin = load_pairs<kAligned>(problem.sin.at<Table>(token), half, column);
  const auto result = [&](int i) { return rotated(x[i], cos[i], sin[i], problem.is_backward); };
  T* y = static_cast<T*>(heads.y) + row * 2 * half + column;
  store_vector<kAligned>(y, Vector<T>::generate([&](int i) { return result(i).low; }), half - column);
  store_vector<kAligned>(y + half, Vector<T>::generate([&](int i) { return result(i).high; }), half - column);
}

}  // namespace

template <>
void RopeProblem::run<Backend::Cuda>(const Context& context) const {
  const Divisor vectors(ceil_div(half, 8));
  const Divisor all_heads(q.count + k.count);
  const bool whole = half % 8 == 0 && q.x.aligned() && k.x.aligned() && cos.aligned() && sin.aligned() &&
                     is_aligned(q.y) && is_aligned(k.y);
  with_float_type_and_flag(dtype, whole, [&](auto type, auto aligned) {
    using T = decltype(type);
    constexpr bool kAligned = decltype(aligned)::value;
    launch(context, table_dtype == dtype ? rope_kernel<T, T, kAligned> : rope_kernel<T, float, kAligned>,
           {ceil_div(tokens * all_heads.value * vectors.value, kThreads), kThreads}, *this, vectors,
           all_heads);
  });
}

}  // namespace moesaic

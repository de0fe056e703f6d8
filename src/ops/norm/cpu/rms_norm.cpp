// A row is read twice, the second time from the cache.
#include <algorithm>

#include "cpu/parallel.h"
#include "ops/norm/problem.h"
#include "shared/rms.h"

namespace moesaic {
namespace {

using namespace cpu;

// The sum of `term(first, count)` over a row. Several partial sums hide the adder's latency.
template <class Term>
MOESAIC_HOST_DEVICE float row_sum(int64_t width, const Term& term) {
  constexpr int kSums = 4;
  Floats sums[kSums] = {};
  for_each_vector<kSums * kLanes>(width, [&](int64_t first, int count) {
#pragma GCC unroll 4
    for (int i = 0; i < kSums; ++i) {
      if (i * kLanes < count) sums[i] += term(first + i * kLanes, smaller(kLanes, count - i * kLanes));
    }
  });
  return sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

template <class X>
float factor_of(const NormProblem& problem, const X* x) {
  const float squares = row_sum(problem.width, [=](int64_t i, int count) {
    const Floats values = load(x + i, count);
    return values * values;
  });
  return rms_factor(squares, 1.F / static_cast<float>(problem.width), problem.eps);
}

// The problem is a copy, which stores cannot alias.
template <class X, class W, class Y>
void normalize(const NormProblem problem, int64_t token) {
  const X* x = problem.x.at<X>(token);
  const X* next = problem.x.at<X>(smaller(token + 1, problem.tokens - 1));
  const W* weight = static_cast<const W*>(problem.weight);
  Y* y = static_cast<Y*>(problem.y) + token * problem.width;
  const float factor = factor_of(problem, x);
  for_each_vector(problem.width, [&](int64_t i, int count) {
    prefetch(next + i);
    const Floats normalized = load(x + i, count) * factor;
    const Floats scale = load(weight + i, count) + problem.weight_offset;
    store(y + i, (problem.rounds_first ? rounded<X>(normalized) : normalized) * scale, count);
  });
}

// With n the normalised row and g its gradient, x's gradient is factor * (g - n * mean(g * n)).
template <class X, class W, class Y>
void add_gradients(const NormBackwardProblem problem, int64_t token, float* grad_weight) {
  const NormProblem& forward = problem.forward;
  const X* x = forward.x.at<X>(token);
  const Y* grad_y = problem.grad_y.at<Y>(token);
  const W* weight = static_cast<const W*>(forward.weight);
  const float factor = factor_of(forward, x);
  const auto normalized = [&](int64_t i, int count) { return load(x + i, count) * factor; };
  const auto gradient = [&](int64_t i, int count) {
    return load(grad_y + i, count) * (load(weight + i, count) + forward.weight_offset);
  };
  const float sum = row_sum(forward.width, [&](int64_t i, int count) {
    if (grad_weight != nullptr)
      store(grad_weight + i, fma(load(grad_y + i, count), normalized(i, count), load(grad_weight + i, count)),
            count);
    return gradient(i, count) * normalized(i, count);
  });
  if (problem.grad_x == nullptr) return;
  const float mean = sum / static_cast<float>(forward.width);
  X* grad_x = static_cast<X*>(problem.grad_x) + token * forward.width;
  for_each_vector(forward.width, [&](int64_t i, int count) {
    store(grad_x + i, (gradient(i, count) - normalized(i, count) * mean) * factor, count);
  });
}

// Calls `body` with values of the types of x, the weight and y.
template <class Body>
void with_types(const NormProblem& problem, const Body& body) {
  with_float_type(problem.dtype, [&](auto x) {
    with_float_type(problem.weight_dtype, [&](auto weight) {
      if constexpr (!std::is_same_v<decltype(x), decltype(weight)>) {
        if (problem.y_dtype != problem.dtype) return body(x, weight, float{});
      }
      body(x, weight, x);
    });
  });
}

}  // namespace

template <>
void NormProblem::run<kBackend>(const Context& context) const {
  with_types(*this, [&]<class X, class W, class Y>(X /*x*/, W /*weight*/, Y /*y*/) {
    parallel_for(context, tokens, width,
                 [&](int64_t token, int /*worker*/) { normalize<X, W, Y>(*this, token); });
  });
}

template <>
void NormBackwardProblem::run<kBackend>(const Context& context) const {
  const int64_t tokens = forward.tokens;
  const int64_t cost = ceil_div(tokens, larger<int64_t>(chunks, 1)) * forward.width;
  with_types(forward, [&]<class X, class W, class Y>(X /*x*/, W /*weight*/, Y /*y*/) {
    parallel_for(context, chunks, cost, [&](int64_t chunk, int /*worker*/) {
      float* sums = chunk_sums != nullptr ? chunk_sums + chunk * forward.width : nullptr;
      if (sums != nullptr) std::fill_n(sums, forward.width, 0.F);
      for (int64_t token = chunk * tokens / chunks; token < (chunk + 1) * tokens / chunks; ++token)
        add_gradients<X, W, Y>(*this, token, sums);
    });
  });
}

}  // namespace moesaic

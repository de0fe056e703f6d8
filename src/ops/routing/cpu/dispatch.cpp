#include <algorithm>

#include "cpu/parallel.h"
#include "ops/routing/dispatch_problem.h"

namespace moesaic {
namespace {

using namespace cpu;

void zero_unused_rows(const Context& context, const Placement& placement, void* rows, int64_t row_bytes) {
  if (row_bytes == 0) return;
  parallel_for(context, placement.rows, 64, [&](int64_t row, int /*worker*/) {
    if (placement.picks[row] < 0) std::memset(static_cast<char*>(rows) + row * row_bytes, 0, row_bytes);
  });
}

template <class T>
void combine_token(const CombineProblem& problem, int64_t token) {
  const T* sources[kMaxTopK];
  float weights[kMaxTopK];
  int used = 0;
  for (int j = 0; j < problem.placement.top_k; ++j) {
    const int32_t slot = problem.placement.slots[token * problem.placement.top_k + j];
    if (slot < 0) continue;
    sources[used] = problem.rows.at<T>(slot);
    weights[used++] = problem.weight(token, j);
  }
  T* y = static_cast<T*>(problem.y) + token * problem.width;
  for_each_vector(problem.width, [&](int64_t i, int count) {
    Floats sum{};
    for (int j = 0; j < used; ++j) sum = fma(splat(weights[j]), load(sources[j] + i, count), sum);
    store(y + i, sum, count);
  });
}

// Returns the gradient of the pick's weight, if that is wanted.
template <class T>
float combine_backward_pick(const CombineBackwardProblem& problem, int64_t token, int pick) {
  const CombineProblem& forward = problem.forward;
  const int32_t slot = forward.placement.slots[token * forward.placement.top_k + pick];
  if (slot < 0) return 0;
  const float weight = forward.weight(token, pick);
  const T* grad_y = problem.grad_y.at<T>(token);
  const T* row = problem.grad_weights != nullptr ? forward.rows.at<T>(slot) : nullptr;
  T* grad_row = static_cast<T*>(problem.grad_rows) + slot * forward.width;
  Floats dot{};
  for_each_vector(forward.width, [&](int64_t i, int count) {
    const Floats grad = load(grad_y + i, count);
    store(grad_row + i, grad * weight, count);
    if (row != nullptr) dot = fma(grad, load(row + i, count), dot);
  });
  return sum_lanes(dot);
}

}  // namespace

template <>
void SortProblem::run<kBackend>(const Context& /*context*/) const {
  std::fill_n(counts, experts, 0);
  for (int64_t pick = 0; pick < pick_count; ++pick) {
    const int expert = expert_of(pick);
    slots[pick] = expert < 0 ? -1 : counts[expert]++;
  }
  offsets[0] = 0;
  for (int e = 0; e < experts; ++e)
    offsets[e + 1] = offsets[e] + static_cast<int32_t>(round_up(counts[e], align));
  std::fill_n(picks, rows, -1);
  for (int64_t pick = 0; pick < pick_count; ++pick) {
    if (slots[pick] >= 0) picks[slots[pick] += offsets[expert_of(pick)]] = static_cast<int32_t>(pick);
  }
}

template <>
void DispatchProblem::run<kBackend>(const Context& context) const {
  zero_unused_rows(context, placement, rows, row_bytes);
  parallel_for(context, placement.tokens, row_bytes, [&](int64_t token, int /*worker*/) {
    for (int j = 0; j < placement.top_k; ++j) {
      const int32_t slot = placement.slots[token * placement.top_k + j];
      if (slot >= 0) std::memcpy(rows + slot * row_bytes, x.at(token), row_bytes);
    }
  });
}

template <>
void DispatchWeightsProblem::run<kBackend>(const Context& context) const {
  parallel_for(context, count(), 1, [&](int64_t index, int /*worker*/) { write(index); });
}

template <>
void CombineProblem::run<kBackend>(const Context& context) const {
  with_float_type(dtype, [&](auto type) {
    parallel_for(context, placement.tokens, width * placement.top_k,
                 [&](int64_t token, int /*worker*/) { combine_token<decltype(type)>(*this, token); });
  });
}

template <>
void CombineBackwardProblem::run<kBackend>(const Context& context) const {
  const Placement& placement = forward.placement;
  zero_unused_rows(context, placement, grad_rows, forward.width * size_of(forward.dtype));
  with_float_type(forward.dtype, [&](auto type) {
    parallel_for(context, placement.tokens, forward.width * placement.top_k,
                 [&](int64_t token, int /*worker*/) {
                   for (int j = 0; j < placement.top_k; ++j) {
                     const float grad_weight = combine_backward_pick<decltype(type)>(*this, token, j);
                     if (grad_weights != nullptr) grad_weights[token * placement.top_k + j] = grad_weight;
                   }
                 });
  });
}

}  // namespace moesaic

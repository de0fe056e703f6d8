// The router's backward pass, a warp per token, without shared memory. A lane holds up to two picks. The warp
// first writes the part of the gradient that every logit gets, and then the picks' entries over it.
#include "cuda/reduce.cuh"
#include "cuda/runtime/launch.cuh"
#include "ops/routing/route_problem.h"

namespace moesaic {
namespace {

using namespace gpu;

constexpr int kThreads = 128;
constexpr int kSlots = kMaxTopK / kWarp;

template <class T>
__global__ void __launch_bounds__(kThreads)
    backward_kernel(const __grid_constant__ RouteBackwardProblem problem) {
  pdl_trigger_and_wait();
  const Gate& gate = problem.gate;
  const int64_t token = global_thread() / kWarp;
  if (token >= gate.tokens) return;
  const T* row = gate.logits.at<T>(token);
  T* grad_row = static_cast<T*>(problem.grad_logits) + token * gate.experts;

  int ids[kSlots];
  float logits[kSlots], scores[kSlots], grads[kSlots];
  float top = -kInfinity;
  bool bad = false;
#pragma unroll
  for (int s = 0; s < kSlots; ++s) {
    const int pick = s * kWarp + lane_id();
    ids[s] = pick < gate.top_k ? checked_id(problem.ids[token * gate.top_k + pick], gate.experts) : -1;
    bad |= ids[s] == kBadIndex;
    logits[s] = ids[s] < 0 ? -kInfinity : to_float(row[ids[s]]);
    grads[s] = ids[s] < 0 ? 0 : problem.grad_weights[token * gate.top_k + pick];
    top = fmaxf(top, logits[s]);
  }
  bad = __any_sync(kAllLanes, bad);
  const bool dense = gate.needs_row_softmax() && __any_sync(kAllLanes, ids[0] >= 0 || ids[1] >= 0);
  const int dense_experts = dense ? gate.experts : 0;
  for (int e = lane_id(); e < dense_experts; e += kWarp) top = fmaxf(top, to_float(row[e]));
  top = reduce_lanes(top, Max{});
  float row_sum = 0;
  for (int e = lane_id(); e < dense_experts; e += kWarp) row_sum += exponential(to_float(row[e]) - top);

#pragma unroll
  for (int s = 0; s < kSlots; ++s) scores[s] = ids[s] < 0 ? 0 : raw_score(gate.score, logits[s], top);
  const float inverse =
      gate.inverse_denominator(reduce_lanes(scores[0] + scores[1], Sum{}), reduce_lanes(row_sum, Sum{}));
  const float mean = reduce_lanes(grads[0] * scores[0] + grads[1] * scores[1], Sum{}) * inverse;
  const auto dense_part = [&](int e) {
    if (bad) return kNaN;
    return dense ? -gate.scale * mean * exponential(to_float(row[e]) - top) * inverse : 0.F;
  };
  for (int e = lane_id(); e < gate.experts; e += kWarp) grad_row[e] = from_float<T>(dense_part(e));
  __syncwarp();

  // Supplied ids may repeat, so each lane adds up all picks of its expert, and the first of them stores.
  float totals[kSlots] = {};
  bool repeated[kSlots] = {};
#pragma unroll
  for (int from = 0; from < kSlots; ++from) {
    const float slope = raw_score_slope(gate.score, logits[from], scores[from]) * inverse;
    const float own = gate.scale * slope * (grads[from] - (gate.renormalize ? mean : 0));
    for (int lane = 0; lane < min(kWarp, gate.top_k - from * kWarp); ++lane) {
      const int id = __shfl_sync(kAllLanes, ids[from], lane);
      const float term = __shfl_sync(kAllLanes, own, lane);
#pragma unroll
      for (int s = 0; s < kSlots; ++s) {
        if (id != ids[s]) continue;
        totals[s] += term;
        repeated[s] |= from * kWarp + lane < s * kWarp + lane_id();
      }
    }
  }
#pragma unroll
  for (int s = 0; s < kSlots; ++s) {
    if (ids[s] >= 0 && !repeated[s]) grad_row[ids[s]] = from_float<T>(dense_part(ids[s]) + totals[s]);
  }
}

}  // namespace

template <>
void RouteBackwardProblem::run<Backend::Cuda>(const Context& context) const {
  with_float_type(gate.dtype, [&](auto type) {
    launch(context, backward_kernel<decltype(type)>, {ceil_div(gate.tokens, kThreads / kWarp), kThreads},
           *this);
  });
}

}  // namespace moesaic

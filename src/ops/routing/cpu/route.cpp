#include <algorithm>

#include "cpu/parallel.h"
#include "ops/routing/route_problem.h"
#include "shared/cpu/expert_row.h"
#include "shared/cpu/top_k.h"

namespace moesaic {
namespace {

using namespace cpu;

struct Row {
  float logits[kMaxExperts];
  float scores[kMaxExperts];
  float top;
  float sum = 0;  // of the scores, once they are computed

  Row(const Gate& gate, int64_t token, bool scored)
      : top(load_logits(gate.logits.at(token), gate.dtype, gate.experts, logits)) {
    if (scored) sum = score_logits(gate.score, logits, gate.experts, top, scores);
  }
};

// The picked logits and their raw scores. A dropped pick scores 0.
struct Picks {
  float logits[kMaxTopK];
  float scores[kMaxTopK];
  float inverse;

  Picks(const Gate& gate, const Row& row, const int32_t* ids) {
    float top = gate.needs_row_softmax() ? row.top : -kInfinity;
    std::fill_n(logits, round_up(gate.top_k, kLanes), -kInfinity);
    for (int j = 0; j < gate.top_k; ++j) {
      if (ids[j] >= 0) logits[j] = row.logits[ids[j]];
      top = larger(top, logits[j]);
    }
    inverse = gate.inverse_denominator(score_logits(gate.score, logits, gate.top_k, top, scores), row.sum);
  }
};

// Each lane finds its two best keys. The group's second is the best that remains once its best is taken out.
uint32_t group_key(const RouteProblem& problem, const uint32_t* keys, int size) {
  if (size < kLanes) return problem.group_key(keys, size);
  Bits best{};
  Bits second{};
  for_each_vector(size, [&](int64_t first, int count) {
    const Bits ending_here = load_lanes<Bits>(keys + first + count - kLanes);
    const Bits next = lane_indices() >= kLanes - count ? ending_here : Bits{};
    second = larger(second, smaller(best, next));
    best = larger(best, next);
  });
  const uint32_t top = max_lane(best);
  const int top_lane = __builtin_ctz(lane_mask(best == top));
  return problem.group_key(top, max_lane(lane_indices() == top_lane ? second : best));
}

void drop_weak_groups(const RouteProblem& problem, uint32_t* keys) {
  const int size = problem.gate.experts / problem.groups;
  uint32_t group_keys[kMaxExperts + kLanes];
  for (int64_t g = 0; g < problem.groups; ++g) group_keys[g] = group_key(problem, keys + g * size, size);
  store_lanes(group_keys + problem.groups, Bits{});
  mark_top_k(group_keys, problem.groups, problem.top_groups, problem.highest_wins,
             [&](int64_t g, bool stays) {
               // A mask, since a branch on `stays` would be mispredicted half of the time.
               const uint32_t mask = 0U - static_cast<uint32_t>(stays);
               for (int i = 0; i < size; ++i) keys[g * size + i] &= mask;
             });
}

// Returns whether the ranking met NaN.
bool select_experts(const RouteProblem& problem, Row& row, int32_t* ids) {
  const Gate& gate = problem.gate;
  if (!problem.ranks_by_logit()) {
    const float inverse = gate.score == Score::Softmax ? 1 / row.sum : 1;
    const auto* bias = static_cast<const float*>(problem.bias);
    for_each_vector(gate.experts, [&](int64_t e, int count) {
      const Floats score = load(row.scores + e) * inverse;
      store(row.scores + e, bias != nullptr ? score + load_from_row(bias, e, count) : score);
    });
  }
  uint32_t keys[kMaxExperts];
  rank_values(problem.ranks_by_logit() ? row.logits : row.scores, gate.experts, keys);
  if (problem.top_groups < problem.groups) drop_weak_groups(problem, keys);
  select_top_k(keys, gate.experts, gate.top_k, problem.highest_wins, ids);
  return keys[ids[0]] == kNaNKey;
}

void route_token(const RouteProblem& problem, int64_t token) {
  const Gate& gate = problem.gate;
  int32_t* ids = problem.ids + token * gate.top_k;
  float* weights = problem.weights + token * gate.top_k;
  if (problem.mask.number_or(token, 1.0) == 0) {
    std::fill_n(ids, gate.top_k, -1);
    std::fill_n(weights, gate.top_k, 0.F);
    return;
  }
  Row row(gate, token, gate.needs_row_softmax() || !problem.ranks_by_logit());
  bool invalid = false;
  if (problem.given_ids) {
    for (int j = 0; j < gate.top_k; ++j) ids[j] = problem.given_id(token, j);
  } else {
    invalid = select_experts(problem, row, ids);
  }
  const Picks picks(gate, row, ids);
  const float scale = invalid ? kNaN : gate.scale;
  for (int j = 0; j < gate.top_k; ++j) weights[j] = ids[j] < 0 ? 0 : picks.scores[j] * picks.inverse * scale;
}

// Adds the token's gradient to `grads`, which starts at zero.
void add_gradient(const RouteBackwardProblem& problem, int64_t token, float* grads) {
  const Gate& gate = problem.gate;
  const int32_t* ids = problem.ids + token * gate.top_k;
  const float* grad_weights = problem.grad_weights + token * gate.top_k;
  if (*std::max_element(ids, ids + gate.top_k) < 0) return;
  const Row row(gate, token, gate.needs_row_softmax());
  const Picks picks(gate, row, ids);
  float mean = 0;
  for (int j = 0; j < gate.top_k; ++j)
    mean += ids[j] < 0 ? 0 : grad_weights[j] * (picks.scores[j] * picks.inverse);
  for (int e = 0; gate.needs_row_softmax() && e < gate.experts; ++e) {
    grads[e] = -gate.scale * mean * (row.scores[e] * picks.inverse);
  }
  for (int j = 0; j < gate.top_k; ++j) {
    if (ids[j] < 0) continue;
    const float slope = raw_score_slope(gate.score, picks.logits[j], picks.scores[j]) * picks.inverse;
    grads[ids[j]] += gate.scale * slope * (grad_weights[j] - (gate.renormalize ? mean : 0));
  }
}

}  // namespace

template <>
void RouteProblem::run<kBackend>(const Context& context) const {
  parallel_for(context, gate.tokens, gate.experts + 128,
               [&](int64_t token, int /*worker*/) { route_token(*this, token); });
}

template <>
void RouteBackwardProblem::run<kBackend>(const Context& context) const {
  parallel_for(context, gate.tokens, gate.experts + 128, [&](int64_t token, int /*worker*/) {
    float grads[kMaxExperts];
    std::fill_n(grads, gate.experts, 0.F);
    add_gradient(*this, token, grads);
    store_floats(grads, gate.experts, grad_logits, gate.dtype, token * gate.experts);
  });
}

template <>
void UpdateBiasProblem::run<kBackend>(const Context& /*context*/) const {
  int64_t total = 0;
  for (int expert = 0; expert < experts; ++expert) total += counts.index(expert);
  for (int expert = 0; expert < experts; ++expert) update(expert, total, false);
}

}  // namespace moesaic

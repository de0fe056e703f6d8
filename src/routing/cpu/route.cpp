#include <algorithm>

#include "cpu/expert_row.h"
#include "cpu/parallel.h"
#include "routing/route_tasks.h"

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

// How many of the padded keys reach `bound`, which is above 0.
int count_reaching(const uint32_t* keys, int count, uint32_t bound) {
  int reaching = 0;
  for (int first = 0; first < count; first += kLanes)
    reaching += __builtin_popcount(lane_mask(load_lanes<Bits>(keys + first) >= bound));
  return reaching;
}

// A key that `k` of the padded keys reach, or more if they tie with it. It is found one bit at a time.
uint32_t edge_key(const uint32_t* keys, int count, int k) {
  uint32_t edge = 0;
  for (uint32_t bit = 1U << 31; bit != 0; bit >>= 1) {
    const int reaching = count_reaching(keys, count, edge | bit);
    edge |= reaching >= k ? bit : 0;
    if (reaching == k) break;
  }
  return edge;
}

void drop_weak_groups(const RouteTask& task, uint32_t* keys) {
  const int64_t size = task.gate.experts / task.groups;
  uint32_t group_keys[kMaxExperts + kLanes];
  for (int g = 0; g < task.groups; ++g)
    group_keys[g] = task.group_key(keys + g * size, static_cast<int>(size));
  store_lanes(group_keys + task.groups, Bits{});
  const uint32_t edge = edge_key(group_keys, task.groups, task.top_groups);
  int places_for_ties = task.top_groups - count_reaching(group_keys, task.groups, edge + 1);
  for (int i = 0; i < task.groups; ++i) {
    const int g = task.highest_wins ? task.groups - 1 - i : i;
    const bool stays = group_keys[g] == edge ? places_for_ties-- > 0 : group_keys[g] > edge;
    if (!stays) std::fill_n(keys + g * size, size, 0);
  }
}

void select_experts(const RouteTask& task, Row& row, int32_t* ids) {
  const Gate& gate = task.gate;
  if (!task.ranks_by_logit()) {
    const float inverse = gate.score == Score::Softmax ? 1 / row.sum : 1;
    for_each_vector(gate.experts, [&](int64_t e, int count) {
      const Floats score = load(row.scores + e) * inverse;
      store(row.scores + e, task.bias != nullptr ? score + load(task.bias + e, count) : score);
    });
  }
  uint32_t keys[kMaxExperts];
  rank_values(task.ranks_by_logit() ? row.logits : row.scores, gate.experts, keys);
  if (task.top_groups < task.groups) drop_weak_groups(task, keys);
  select_top_k(keys, gate.experts, gate.top_k, task.highest_wins, ids);
}

void route_token(const RouteTask& task, int64_t token) {
  const Gate& gate = task.gate;
  int32_t* ids = task.ids + token * gate.top_k;
  float* weights = task.weights + token * gate.top_k;
  if (task.mask.number_or(token, 1.0) == 0) {
    std::fill_n(ids, gate.top_k, -1);
    std::fill_n(weights, gate.top_k, 0.F);
    return;
  }
  Row row(gate, token, gate.needs_row_softmax() || !task.ranks_by_logit());
  if (task.given_ids) {
    for (int j = 0; j < gate.top_k; ++j) ids[j] = task.given_id(token, j);
  } else {
    select_experts(task, row, ids);
  }
  const Picks picks(gate, row, ids);
  for (int j = 0; j < gate.top_k; ++j)
    weights[j] = ids[j] < 0 ? 0 : picks.scores[j] * picks.inverse * gate.scale;
}

// Adds the token's gradient to `grads`, which starts at zero.
void add_gradient(const RouteBackwardTask& task, int64_t token, float* grads) {
  const Gate& gate = task.gate;
  const int32_t* ids = task.ids + token * gate.top_k;
  const float* grad_weights = task.grad_weights + token * gate.top_k;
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
void RouteTask::run<kBackend>(const Context& context) const {
  parallel_for(context, gate.tokens, gate.experts + 128,
               [&](int64_t token, int /*worker*/) { route_token(*this, token); });
}

template <>
void RouteBackwardTask::run<kBackend>(const Context& context) const {
  parallel_for(context, gate.tokens, gate.experts + 128, [&](int64_t token, int /*worker*/) {
    float grads[kMaxExperts];
    std::fill_n(grads, gate.experts, 0.F);
    add_gradient(*this, token, grads);
    store_floats(grads, gate.experts, grad_logits, gate.dtype, token * gate.experts);
  });
}

template <>
void UpdateBiasTask::run<kBackend>(const Context& /*context*/) const {
  int64_t total = 0;
  for (int expert = 0; expert < experts; ++expert) total += counts.index(expert);
  for (int expert = 0; expert < experts; ++expert) update(expert, total);
}

}  // namespace moesaic

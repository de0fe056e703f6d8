// The gate kernels' arguments, and the weight formulas that both back ends share.
#pragma once

#include "core/backend.h"
#include "core/rows.h"
#include "moesaic/routing.h"
#include "shared/router_scores.h"

namespace moesaic {

MOESAIC_HOST_DEVICE int32_t checked_id(int64_t id, int64_t count) {
  return id >= -1 && id < count ? static_cast<int32_t>(id) : kBadIndex;
}

// How the picked logits of a token become weights: weight = scale * raw score / denominator.
struct Gate {
  Rows logits;
  DType dtype;
  int64_t tokens;
  int experts;
  int top_k;
  Score score;
  bool renormalize;
  float scale;

  // If so, `top` and the denominator are the whole row's. Otherwise they come from the picks alone.
  MOESAIC_HOST_DEVICE bool needs_row_softmax() const { return score == Score::Softmax && !renormalize; }

  MOESAIC_HOST_DEVICE float inverse_denominator(float picked_sum, float row_sum) const {
    if (score != Score::Softmax)
      return renormalize ? Math<float>::reciprocal(picked_sum + kScoreSumFloor) : 1;
    return Math<float>::reciprocal(renormalize ? picked_sum : row_sum);
  }
};

struct RouteProblem {
  Gate gate;
  const void* bias;
  DType bias_dtype;  // on the CPU, float32
  int groups;
  int top_groups;
  bool group_by_max;
  bool highest_wins;
  Values given_ids;
  Values mask;
  float* weights;
  int32_t* ids;

  MOESAIC_HOST_DEVICE bool ranks_by_logit() const { return bias == nullptr && groups == 1; }
  MOESAIC_HOST_DEVICE int32_t given_id(int64_t token, int pick) const {
    return checked_id(load_index(given_ids.rows.at(token), given_ids.dtype, pick), gate.experts);
  }
  // A group's rank, from the ranking keys of its two best experts. It leaves room for `beats` to add 1.
  MOESAIC_HOST_DEVICE uint32_t group_key(uint32_t best, uint32_t second) const {
    return smaller(group_by_max ? best : ranking_key(key_value(best) + key_value(second)), kNaNKey - 1);
  }
  MOESAIC_HOST_DEVICE uint32_t group_key(const uint32_t* keys, int size) const {
    uint32_t best = 0;
    uint32_t second = 0;
    for (int i = 0; i < size; ++i) {
      second = larger(second, smaller(best, keys[i]));
      best = larger(best, keys[i]);
    }
    return group_key(best, second);
  }
  MOESAIC_HOST_DEVICE bool beats(uint32_t key, int index, uint32_t other_key, int other_index) const {
    const bool wins_tie = highest_wins ? index > other_index : index < other_index;
    return key + static_cast<uint32_t>(wins_tie) > other_key;
  }

  template <Backend>
  void run(const Context& context) const;
};

// With p = raw / denominator and m = sum of grad * p over the picks, a pick's logit gets
// scale * slope / denominator * (grad - m) when renormalised, and the same without m when not. A softmax over
// the whole row adds -scale * p * m to every logit.
struct RouteBackwardProblem {
  Gate gate;
  const int32_t* ids;
  const float* grad_weights;
  void* grad_logits;

  template <Backend>
  void run(const Context& context) const;
};

struct UpdateBiasProblem {
  float* bias;
  int64_t stride;
  Values counts;
  int experts;
  Setting rate;

  // A negative count spoils the mean, and so every expert's bias.
  MOESAIC_HOST_DEVICE void update(int expert, int64_t total, bool any_negative) const {
    const int64_t deficit = total - counts.index(expert) * experts;
    const auto step = static_cast<float>(rate.at(0));
    if (any_negative || !(magnitude(step) < kInfinity)) {
      bias[expert * stride] = kNaN;
    } else if (deficit != 0) {
      bias[expert * stride] += deficit > 0 ? step : -step;
    }
  }

  template <Backend>
  void run(const Context& context) const;
};

}  // namespace moesaic

// The gate kernels' arguments, and the weight formulas that both back ends share.
#pragma once

#include "core/backend.h"
#include "core/rows.h"

namespace moesaic {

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
  MOESAIC_SHARED bool needs_row_softmax() const { return score == Score::Softmax && !renormalize; }

  MOESAIC_SHARED float inverse_denominator(float picked_sum, float row_sum) const {
    if (score != Score::Softmax)
      return renormalize ? Math<float>::reciprocal(picked_sum + kScoreSumFloor) : 1;
    return Math<float>::reciprocal(renormalize ? picked_sum : row_sum);
  }
  MOESAIC_SHARED bool is_expert(int64_t id) const { return id >= 0 && id < experts; }
};

struct RouteTask {
  Gate gate;
  const float* bias;
  int groups;
  int top_groups;
  bool group_by_max;
  bool highest_wins;
  Values given_ids;
  Values mask;
  float* weights;
  int32_t* ids;

  MOESAIC_SHARED bool ranks_by_logit() const { return bias == nullptr && groups == 1; }
  MOESAIC_SHARED int32_t given_id(int64_t token, int pick) const {
    const int64_t id = load_index(given_ids.rows.at(token), given_ids.dtype, pick);
    return gate.is_expert(id) ? static_cast<int32_t>(id) : -1;
  }
  // A group's rank, from the ranking keys of its two best experts.
  MOESAIC_SHARED uint32_t group_key(uint32_t best, uint32_t second) const {
    return group_by_max ? best : ranking_key(key_value(best) + key_value(second));
  }
  MOESAIC_SHARED uint32_t group_key(const uint32_t* keys, int size) const {
    uint32_t best = 0;
    uint32_t second = 0;
    for (int i = 0; i < size; ++i) {
      second = larger(second, smaller(best, keys[i]));
      best = larger(best, keys[i]);
    }
    return group_key(best, second);
  }
  MOESAIC_SHARED bool beats(uint32_t key, int index, uint32_t other_key, int other_index) const {
    const bool wins_tie = highest_wins ? index > other_index : index < other_index;
    return key + static_cast<uint32_t>(wins_tie) > other_key;  // no ranking key is the largest integer
  }

  template <Backend>
  void run(const Context& context) const;
};

// With p = raw / denominator and m = sum of grad * p over the picks, a pick's logit gets
// scale * slope / denominator * (grad - m) when renormalised, and the same without m when not. A softmax over
// the whole row adds -scale * p * m to every logit.
struct RouteBackwardTask {
  Gate gate;
  const int32_t* ids;
  const float* grad_weights;
  void* grad_logits;

  template <Backend>
  void run(const Context& context) const;
};

struct UpdateBiasTask {
  void* bias;
  DType dtype;
  int64_t stride;
  Values counts;
  int experts;
  float rate;

  MOESAIC_SHARED void update(int expert, int64_t total) const {
    const int64_t deficit = total - counts.index(expert) * experts;
    if (deficit == 0) return;
    store_float(bias, dtype, expert * stride,
                load_float(bias, dtype, expert * stride) + (deficit > 0 ? rate : -rate));
  }

  template <Backend>
  void run(const Context& context) const;
};

}  // namespace moesaic

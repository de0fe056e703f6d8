// How a router turns logits into scores, and ranks experts by them. Routing and the router losses share it.
#pragma once

#include "core/formats.h"

namespace moesaic {

// A router score before any normalisation. Softmax needs the row's largest logit, `top`.
template <class F>
MOESAIC_HOST_DEVICE F raw_score(Score score, F logit, float top) {
  if (score == Score::Softmax) return exponential(logit - top);
  return score == Score::Sigmoid ? sigmoid(logit) : Math<F>::sqrt(softplus(logit));
}

// The derivative of `raw_score`, whose value is `value`.
template <class F>
MOESAIC_HOST_DEVICE F raw_score_slope(Score score, F logit, F value) {
  if (score == Score::Softmax) return value;
  if (score == Score::Sigmoid) return value * sigmoid(-logit);
  return value == 0.F ? value : 0.5F * sigmoid(logit) * Math<F>::reciprocal(value);
}

// Keeps a sum of sigmoid or softplus scores that all underflow from dividing by zero.
inline constexpr float kScoreSumFloor = 1e-20F;

// NaN ranks first, so the best key tells whether a row holds any. No key is 0, which is left for "cannot
// win".
inline constexpr uint32_t kNaNKey = ~0U;

template <class F>
MOESAIC_HOST_DEVICE auto ranking_key(F value) {
  const auto key = ordered_key(value);
#ifdef __CUDA_ARCH__
  return key;  // the addition in `ordered_key` returns the one NaN whose key is kNaNKey
#else
  return value != value ? key | kNaNKey : key;
#endif
}

}  // namespace moesaic

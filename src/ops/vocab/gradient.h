// The formula of the backward pass, for one float or a SIMD vector.
#pragma once

#include "ops/vocab/problem.h"

namespace moesaic {

// The gradient of one token's logits. A distribution p with entropy H adds p * (offset + slope * log2 p).
struct RowGradient {
  struct Term {
    Tempering tempering;
    float log_sum;
    float offset;
    float slope;

    template <class F>
    MOESAIC_HOST_DEVICE F at(F logit) const {
      const F log_p = tempering.exponent(logit) - log_sum;
      const F factor = Math<F>::fma(log_p, Math<F>::splat(slope), Math<F>::splat(offset));
      // Adding 0 turns -0 into 0, so it makes no difference whether a logit of probability 0 is kept.
      return Math<F>::fma(Math<F>::exp2(log_p), factor, F{});
    }
  };
  Term kept{};
  Term full{};
  bool has_full = false;
  float at_target = 0;

  MOESAIC_HOST_DEVICE RowGradient(const LogProbsBackwardProblem& problem, int64_t token, const Saved& saved) {
    const float inverse_temperature = saved.tempering.rate * kLn2;
    const float grad_entropy = problem.grad_entropy.number_or(token, 0.F) * inverse_temperature;
    if (saved.outcome == Outcome::TargetInside)
      at_target = problem.grad_log_probs.number_or(token, 0.F) * inverse_temperature;
    kept = {saved.tempering, saved.log_sum, -at_target, 0};
    full = {{saved.full_top, saved.tempering.rate}, saved.full_log_sum, 0, 0};
    has_full = problem.vocabulary.full_entropy && problem.grad_entropy;
    const float offset = -grad_entropy * saved.entropy;
    const float slope = -grad_entropy * kLn2;
    if (has_full) {
      full.offset = offset;
      full.slope = slope;
    } else {
      kept.offset += offset;
      kept.slope = slope;
    }
  }

  template <class F, class Mask>
  MOESAIC_HOST_DEVICE F at(F logit, Mask is_kept) const {
    const F grad = is_kept ? kept.at(logit) : F{};
    return has_full ? grad + full.at(logit) : grad;
  }
};

}  // namespace moesaic

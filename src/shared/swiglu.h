// SwiGLU and its gradient, for one float or a SIMD vector.
#pragma once

#include "core/rows.h"

namespace moesaic {

// Clamping a tensor rounds the bound to the tensor's dtype.
inline float rounded_limit(std::optional<double> limit, DType dtype) {
  if (!limit) return kInfinity;
  return with_float_type(
      dtype, [&](auto type) { return to_float(from_float<decltype(type)>(static_cast<float>(*limit))); });
}

struct Activation {
  float limit = kInfinity;
  Values weights;

  MOESAIC_HOST_DEVICE bool is_limited() const { return limit < kInfinity; }
  template <class F>
  MOESAIC_HOST_DEVICE F capped_gate(F gate) const {
    return smaller(gate, Math<F>::splat(limit));
  }
  template <class F>
  MOESAIC_HOST_DEVICE F capped_up(F up) const {
    return clamped(up, Math<F>::splat(-limit), Math<F>::splat(limit));
  }
};

template <class F>
MOESAIC_HOST_DEVICE F silu(F gate) {
  return gate * sigmoid(gate);
}

template <class F>
struct SwigluGradient {
  F gate;
  F up;
  F weight;  // still to be summed over the row
  // The two factors of the activation.
  F activated;
  F capped_up;
};

template <class F>
MOESAIC_HOST_DEVICE SwigluGradient<F> swiglu_gradient(const Activation& activation, F gate, F up,
                                                      float weight, F grad) {
  const F capped_gate = activation.capped_gate(gate);
  const F capped_up = activation.capped_up(up);
  const F opening = sigmoid(capped_gate);
  const F activated = capped_gate * opening;
  const F slope = Math<F>::fma(activated, 1.F - opening, opening);
  const F weighted = grad * weight;
  return {gate > activation.limit ? F{} : weighted * capped_up * slope,
          magnitude(up) > activation.limit ? F{} : weighted * activated, grad * activated * capped_up,
          activated, capped_up};
}

}  // namespace moesaic

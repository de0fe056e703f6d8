// The experts of a mixture-of-experts layer, in one call. docs/experts.md has the rules.
#pragma once

#include "moesaic/gemm.h"

namespace moesaic {

/// SwiGLU experts. Two plain weights have one dtype. Either or both may be quantized, and a plain `down`
/// after a quantized `gate_up` has the dtype of x.
struct ExpertParameters {
  Weight gate_up;  ///< [E, 2 I, H], the gates' rows first
  Weight down;     ///< [E, H, I]
  std::optional<double> limit;
};

/// For x [..., H], and `ids` and `weights` [..., k] as `route` gives them. `y` has the bits of `dispatch`,
/// `grouped_linear`, `swiglu`, `grouped_linear` and `combine` in turn.
///
/// `saved` is optional: the first product [tokens * k, 2 I], in y's dtype, which the backward pass needs.
MOESAIC_API void experts(const Context& context, const View& x, const View& ids, const View& weights,
                         const ExpertParameters& parameters, const Output& y, const Output& saved = {});

/// Each is optional.
struct ExpertGradients {
  Output x;        ///< In the dtype of `grad_y`.
  Output weights;  ///< float32
  Output gate_up;
  Output down;
};

/// Only the gradient of `gate_up` needs `x`.
MOESAIC_API void experts_backward(const Context& context, const View& grad_y, const std::optional<View>& x,
                                  const View& ids, const View& weights, const ExpertParameters& parameters,
                                  const View& saved, const ExpertGradients& gradients);

}  // namespace moesaic

// Root-mean-square normalisation.
#pragma once

#include "moesaic/core.h"

namespace moesaic {

enum class NormRounding : std::uint8_t {
  /// To x's dtype before the weight, as in Llama. The result is float32 if the weight has another dtype.
  BeforeWeight,
  /// Once, to x's dtype, as in gpt-oss.
  AfterWeight,
};

struct NormOptions {
  double eps = 1e-6;
  NormRounding rounding = NormRounding::BeforeWeight;
  double weight_offset = 0;
};

/// y = x / sqrt(mean(x^2) + eps) * (weight + weight_offset), in float32, for x [..., H] and weight [H].
MOESAIC_API void rms_norm(const Context& context, const View& x, const View& weight,
                          const NormOptions& options, const Output& y);

/// Each gradient is optional. `grad_weight` is float32.
MOESAIC_API void rms_norm_backward(const Context& context, const View& grad_y, const View& x,
                                   const View& weight, const NormOptions& options, const Output& grad_x,
                                   const Output& grad_weight = {});

}  // namespace moesaic

// The scale of a group of values that is quantized to fp8 or int8. Every back end must give these bits.
#pragma once

#include "core/formats.h"

namespace moesaic {

template <class F>
struct GroupScaleOf {
  F scale;       // NaN for a group that is not finite
  F multiplier;  // takes values to codes

  MOESAIC_HOST_DEVICE auto is_finite() const { return scale == scale; }
};
using GroupScale = GroupScaleOf<float>;

struct Encoding {
  bool int8;
  bool pow2;
  bool toward_zero;
  float eps;

  MOESAIC_HOST_DEVICE GroupScale scale_for(float largest) const {
    if (!(largest < kInfinity)) return {kNaN, 0};
    return scale_for_finite(largest);
  }

  template <class F>
  MOESAIC_HOST_DEVICE GroupScaleOf<F> scale_for_finite(F largest) const {
    const F size = larger(largest, Math<F>::splat(eps));
    const F scale = size * (int8 ? 1.F / 127 : 1.F / 448);
    if (!pow2) return {scale, (int8 ? 127.F : 448.F) / size};
    const auto exponent = (bit_cast<typename Math<F>::Bits>(scale) + 0x7fffffU) & 0x7f800000U;
    return {bit_cast<F>(exponent), bit_cast<F>((254U << 23) - exponent)};
  }
};

}  // namespace moesaic

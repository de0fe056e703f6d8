// The scale of a group of values that is quantized to fp8 or int8. Every back end must give these bits.
#pragma once

#include "core/formats.h"

namespace moesaic {

struct GroupScale {
  float scale;       // NaN for a group that is not finite
  float multiplier;  // takes values to codes

  MOESAIC_HOST_DEVICE bool is_finite() const { return scale == scale; }
};

struct Encoding {
  bool int8;
  bool pow2;
  bool toward_zero;
  float eps;

  MOESAIC_HOST_DEVICE GroupScale scale_for(float largest) const {
    if (!(largest < kInfinity)) return {kNaN, 0};
    const float size = larger(largest, eps);
    const float scale = size * (int8 ? 1.F / 127 : 1.F / 448);
    if (!pow2) return {scale, (int8 ? 127.F : 448.F) / size};
    const uint32_t exponent = (bit_cast<uint32_t>(scale) + 0x7fffffU) & 0x7f800000U;
    return {bit_cast<float>(exponent), bit_cast<float>((254U << 23) - exponent)};
  }
};

}  // namespace moesaic

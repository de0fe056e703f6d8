#pragma once

#include "ops/vocab/pass.h"

namespace moesaic::gpu {

// The sum of `to_mass` over up to 2047 values from 0 to 1. Converting each would double the load on the
// special-function unit, so additions round a value instead: to a multiple of 2^-20, and what is left of it
// to a multiple of 2^-41. The two integers are then the low bits of the floats.
class MassAccumulator {
 public:
  __device__ __forceinline__ void add(float relative) {
    const float high = relative + kHighBias;
    const float low = relative + ((kHighBias + kLowBias) - high);
    high_ += __float_as_uint(high) - __float_as_uint(kHighBias);
    low_ += __float_as_uint(low) - __float_as_uint(kLowBias);
  }
  __device__ __forceinline__ uint64_t total() const {
    return (uint64_t{high_} << 21) + static_cast<int32_t>(low_);
  }

 private:
  static_assert(kUnitMass == 0x1p41F);
  static constexpr float kHighBias = 0x1.8p3F;
  static constexpr float kLowBias = 0x1.8p-18F;

  uint32_t high_ = 0;
  uint32_t low_ = 0;
};

}  // namespace moesaic::gpu

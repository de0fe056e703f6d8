#pragma once

#include "core/portable.h"

namespace moesaic::gpu {

// Division by a number fixed at launch, as a multiplication while the dividend is below 2^31.
struct Divisor {
  int64_t value;
  uint32_t multiplier = 0;
  int shift = 0;

  explicit Divisor(int64_t divisor) : value(larger<int64_t>(divisor, 1)) {
    while (shift < 31 && (int64_t{1} << shift) < value) ++shift;
    multiplier = static_cast<uint32_t>(ceil_div(int64_t{1} << (31 + shift), value));
    if (value >> 31 != 0) multiplier = 0;
  }
  __device__ int64_t quotient(int64_t dividend) const {
    if (dividend >> 31 != 0) return dividend / value;
    return __umulhi(static_cast<uint32_t>(dividend) << 1, multiplier) >> shift;
  }
};

}  // namespace moesaic::gpu

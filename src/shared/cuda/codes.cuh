// From a lane's values and their group's scale to fp8 or int8 codes.
#pragma once

#include "cuda/vector.cuh"
#include "shared/group_scale.h"

namespace moesaic::gpu {

__device__ __forceinline__ uint32_t encode_e4m3_pair(float low, float high) {
#if __CUDA_ARCH__ >= 890
  uint16_t pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
#else
  return encode_e4m3(low) | (encode_e4m3(high) << 8);
#endif
}

__device__ __forceinline__ uint32_t encode_int8(float scaled, bool toward_zero) {
  // No clamp: a scaled value exceeds 127 by a rounding error at most.
  return (toward_zero ? __float2int_rz(scaled) : __float2int_rn(scaled)) & 0xff;
}

template <class T, int N>
__device__ __forceinline__ Vector<uint8_t, N> encode(const Encoding& encoding, const Vector<T, N>& values,
                                                     GroupScale scale) {
  Vector<uint8_t, N> codes{};
  const auto scaled = [&](int i) { return values[i] * scale.multiplier; };
  if (!scale.is_finite()) return codes;
  if (encoding.int8) {
#pragma unroll
    for (int i = 0; i < N; ++i)
      codes.words[i / 4] |= encode_int8(scaled(i), encoding.toward_zero) << (i % 4 * 8);
  } else {
#pragma unroll
    for (int i = 0; i < N; i += 2)
      codes.words[i / 4] |= encode_e4m3_pair(scaled(i), scaled(i + 1)) << (i % 4 * 8);
  }
  return codes;
}

}  // namespace moesaic::gpu

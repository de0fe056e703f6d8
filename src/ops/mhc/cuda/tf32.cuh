// Products of floats on the tensor cores, to about 21 bits (3xTF32): each factor is the sum of two TF32
// parts, and the product of the two low parts is dropped. A 16-bit value is exact in TF32, and has no low
// part.
#pragma once

#include "cuda/ptx/mma.cuh"

namespace moesaic::gpu {

// A lane's N values of an operand, which were stored as T.
template <class T, int N>
struct Tf32Fragment {
  static constexpr bool kHasLow = std::is_same_v<T, float>;
  uint32_t high[N];
  uint32_t low[N];

  static __device__ __forceinline__ Tf32Fragment split(const float (&values)[N]) {
    Tf32Fragment parts;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      parts.high[i] = __float_as_uint(values[i]) & (kHasLow ? 0xffffe000U : ~0U);
      parts.low[i] = __float_as_uint(values[i] - __uint_as_float(parts.high[i]));
    }
    return parts;
  }
};

template <class T>
__device__ __forceinline__ void mma_split(float (&c)[4], const Tf32Fragment<T, 4>& a,
                                          const Tf32Fragment<float, 2>& b) {
  if constexpr (Tf32Fragment<T, 4>::kHasLow) mma_m16n8k8(c, a.low, b.high);
  mma_m16n8k8(c, a.high, b.low);
  mma_m16n8k8(c, a.high, b.high);
}

}  // namespace moesaic::gpu

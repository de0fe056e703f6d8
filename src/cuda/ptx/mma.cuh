// mma.sync and the instructions that feed it, as CuTe wraps them.
#pragma once

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/mma_sm80.hpp>

#include "core/formats.h"

namespace moesaic::gpu {

// c += a b, for a of 16 x 16 and b of 16 x 8 values of the 16-bit type T. Lane 4g + q holds rows g and g + 8
// of a and c, and column g of b.
template <class T = BFloat16>
__device__ __forceinline__ void mma_m16n8k16(float (&c)[4], const uint32_t (&a)[4], uint32_t b0,
                                             uint32_t b1) {
  using Mma = std::conditional_t<std::is_same_v<T, BFloat16>, cute::SM80_16x8x16_F32BF16BF16F32_TN,
                                 cute::SM80_16x8x16_F32F16F16F32_TN>;
  Mma::fma(c[0], c[1], c[2], c[3], a[0], a[1], a[2], a[3], b0, b1, c[0], c[1], c[2], c[3]);
}

// c += a b in TF32, for a of 16 x 8 and b of 8 x 8 floats, whose low 13 bits are ignored. Lane 4g + q holds
// columns q and q + 4 of a's rows g and g + 8, and rows q and q + 4 of b's column g.
__device__ __forceinline__ void mma_m16n8k8(float (&c)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
  cute::SM80_16x8x8_F32TF32TF32F32_TN::fma(c[0], c[1], c[2], c[3], a[0], a[1], a[2], a[3], b[0], b[1], c[0],
                                           c[1], c[2], c[3]);
}

// Four 8 x 8 matrices of 16-bit values from shared memory, a pair of each to a lane. Lane 8m + r names row r
// of matrix m.
template <bool kTransposed>
__device__ __forceinline__ void ldmatrix_x4(uint32_t (&m)[4], const void* row) {
  using Load = std::conditional_t<kTransposed, cute::SM75_U16x8_LDSM_T, cute::SM75_U32x4_LDSM_N>;
  Load::copy(*static_cast<const cute::uint128_t*>(row), m[0], m[1], m[2], m[3]);
}

// Transposes the 8 x 8 matrix of 16-bit values that a warp holds, a pair to a lane.
__device__ __forceinline__ uint32_t movmatrix_trans(uint32_t pair) {
  cute::SM75_U32x1_MOVM_T::copy(pair, pair);
  return pair;
}

}  // namespace moesaic::gpu

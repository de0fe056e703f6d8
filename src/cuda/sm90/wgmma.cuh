// wgmma, the asynchronous product of a warpgroup, as CuTe wraps it. Both operands lie in shared memory, in
// rows of 128 bytes with the 128-byte swizzle.
#pragma once

#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED
#include <cute/arch/mma_sm90.hpp>
#include <utility>

#include "core/formats.h"

namespace moesaic::gpu {

inline constexpr int kWarpgroup = 128;

// An operand is K-major if k runs along its rows. Otherwise it comes in blocks of 64 rows, one for each 64 of
// m or n.
template <bool kKMajor>
class WgmmaOperand {
 public:
  __device__ __forceinline__ explicit WgmmaOperand(uint32_t address)
      : low_word_(kNextBlock | (address & 0x3ffff) >> 4) {}

  __device__ __forceinline__ WgmmaOperand after(uint32_t bytes) const {
    WgmmaOperand moved = *this;
    moved.low_word_ += bytes >> 4;
    return moved;
  }

  // The descriptor of the operand's part in one of the four instructions that use up a row.
  __device__ __forceinline__ uint64_t descriptor(int instruction) const {
    constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
    constexpr uint64_t kEightRows = uint64_t{1024 >> 4} << 32;
    return kSwizzle128 | kEightRows | (low_word_ + instruction * ((kKMajor ? 32 : 2048) >> 4));
  }

 private:
  static constexpr uint32_t kNextBlock = (kKMajor ? 1 : 8192 >> 4) << 16;

  uint32_t low_word_;  // of the descriptor
};

// d = a b, or d += a b, for 64 x kN results and 32 bytes of k. Warp w holds rows 16 w to 16 w + 15. Of each 8
// columns, lane 4 g + q holds 2 q and 2 q + 1, in row g and then in row g + 8.
template <DType kDType, int kN, bool kAKMajor, bool kBKMajor, int kSize>
__device__ __forceinline__ void wgmma(float (&d)[kSize], WgmmaOperand<kAKMajor> a, WgmmaOperand<kBKMajor> b,
                                      int instruction, bool accumulates) {
  using namespace cute;
  namespace GMMA = SM90::GMMA;
  using GMMA::Major;
  using T = std::conditional_t<kDType == DType::BFloat16, bfloat16_t,
                               std::conditional_t<kDType == DType::Float16, half_t, float_e4m3_t>>;
  using Mma = decltype(GMMA::ss_op_selector < T, T, float, Shape<_64, Int<kN>, _32>,
                       kAKMajor ? Major::K : Major::MN, kBKMajor ? Major::K : Major::MN > ());
  static_assert(sizeof(typename Mma::CRegisters) == kN / 2 * sizeof(float));
  [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
    Mma::fma(a.descriptor(instruction), b.descriptor(instruction), d[kIndex]...,
             accumulates ? GMMA::ScaleOut::One : GMMA::ScaleOut::Zero);
  }
  (std::make_index_sequence<kN / 2>{});
}

__device__ __forceinline__ void wgmma_fence() { cute::warpgroup_arrive(); }
__device__ __forceinline__ void wgmma_commit() { cute::warpgroup_commit_batch(); }

// Waits until at most kPending committed groups are still under way.
template <int kPending>
__device__ __forceinline__ void wgmma_wait() {
  cute::warpgroup_wait<kPending>();
}

// Keeps the compiler from moving its own use of the first kCount accumulators across a fence or a wait.
template <int kCount, int kSize>
__device__ __forceinline__ void pin_accumulators(float (&d)[kSize]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) cute::warpgroup_fence_operand(d[i]);
}

// Starts d = a b over all 128 bytes of k, as one group.
template <DType kDType, int kN>
__device__ __forceinline__ void multiply_step(float (&d)[kN / 2], WgmmaOperand<true> a,
                                              WgmmaOperand<true> b) {
  pin_accumulators<kN / 2>(d);
  wgmma_fence();
#pragma unroll
  for (int instruction = 0; instruction < 4; ++instruction)
    wgmma<kDType, kN>(d, a, b, instruction, instruction > 0);
  wgmma_commit();
}

// Stores four 8 x 8 matrices of 16-bit values. Lane 8 m + r names where row r of matrix m goes, or column r.
template <bool kTransposed>
__device__ __forceinline__ void stmatrix_x4(uint32_t address, const uint32_t (&m)[4]) {
  if constexpr (kTransposed) {
    asm volatile("stmatrix.sync.aligned.x4.trans.m8n8.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
                 "r"(m[0]), "r"(m[1]), "r"(m[2]), "r"(m[3])
                 : "memory");
  } else {
    asm volatile("stmatrix.sync.aligned.x4.m8n8.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(m[0]),
                 "r"(m[1]), "r"(m[2]), "r"(m[3])
                 : "memory");
  }
}

}  // namespace moesaic::gpu

// The microkernel: a block of sums in registers, over one run of the depth. All its matrices are packed, with
// rows of kGemmTile floats.
#pragma once

#include <array>

#include "cpu/simd.h"
#include "shared/gemm_tile.h"

namespace moesaic::cpu {
inline namespace MOESAIC_ISA {

inline constexpr int kMicroRows = 6;
inline constexpr int kMicroVectors = 4;

// The widest block that fits the registers: AVX-512 has 32 of them, and the others 16.
constexpr int micro_vectors(int rows) { return kLanes == 16 || rows <= 2 ? kMicroVectors : 2; }

// Each sum has one lane to itself and walks the run in order, so the block's shape changes no bit.
// The loops carry pragmas, or GCC unrolls them too late to keep the block in registers.
template <int kRows, int kVectors>
void multiply_block(const float* left, const float* right, int depth, float scale, float* sums) {
  Floats run[kRows][kVectors] = {};
  const auto add_products = [&](int k) __attribute__((always_inline)) {
#pragma GCC unroll 6
    for (int i = 0; i < kRows; ++i) {
      const Floats factor = splat(left[i * kGemmTile + k]);
#pragma GCC unroll 4
      for (int j = 0; j < kVectors; ++j)
        run[i][j] = fma(factor, load(right + k * kGemmTile + j * kLanes), run[i][j]);
    }
  };
  for (int k = 0; k + 1 < depth; k += 2) {
    // Over a whole run, these bring this block's sums and the next block's rows from L2.
    __builtin_prefetch(sums + k * kRows);
    __builtin_prefetch(left + (kGemmTile + k) * kRows);
    add_products(k);
    add_products(k + 1);
  }
  if (depth % 2 != 0) add_products(depth - 1);
#pragma GCC unroll 6
  for (int i = 0; i < kRows; ++i) {
#pragma GCC unroll 4
    for (int j = 0; j < kVectors; ++j) {
      float* sum = sums + i * kGemmTile + j * kLanes;
      store(sum, fma(run[i][j], splat(scale), load(sum)));
    }
  }
}

// Indexed by rows - 1 and vectors - 1. Blocks that are too wide are never asked for, and repeat the widest.
template <size_t... kIndex>
constexpr auto microkernels(std::index_sequence<kIndex...> /*indices*/) {
  return std::array{
      multiply_block<kIndex / kMicroVectors + 1,
                     smaller<int>(kIndex % kMicroVectors + 1, micro_vectors(kIndex / kMicroVectors + 1))>...};
}

// sums += (left x right) * scale, for up to kMicroRows rows and kGemmTile columns.
inline void multiply_rows(const float* left, const float* right, int rows, int columns, int depth,
                          float* sums, float scale = 1) {
  static constexpr auto kKernels = microkernels(std::make_index_sequence<kMicroRows * kMicroVectors>{});
  const int step = micro_vectors(rows) * kLanes;
  for (int j = 0; j < columns; j += step) {
    const auto vectors = ceil_div(smaller(step, columns - j), kLanes);
    kKernels[(rows - 1) * kMicroVectors + vectors - 1](left, right + j, depth, scale, sums + j);
  }
}

}  // namespace MOESAIC_ISA
}  // namespace moesaic::cpu

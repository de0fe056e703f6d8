// The product of a few rows with a K-major weight, at the speed at which one core reads memory. The weight is
// not packed: it is transposed in registers and used at once, in the microkernel's order of summation.
#pragma once

#include "cpu/transpose.h"
#include "ops/gemm/plan.h"

namespace moesaic::cpu {
inline namespace MOESAIC_ISA {

inline constexpr int kFewRows = 4;

// Adds to lane i of sums[r] the product of weights[i] with row r of `left`, which is packed as
// [runs, kRows, kGemmTile].
template <class T, int kRows>
void multiply_few_rows(const float* left, const char* const* weights, int64_t depth, Floats* sums) {
  constexpr int kWidth = kSquareWidth<T>;
  constexpr int kAheadBytes = 4 * kLineBytes;
  for (int64_t first = 0; first < depth; first += kGemmTile, left += kRows * kGemmTile) {
    Floats run[kRows] = {};
    const int64_t length = smaller<int64_t>(kGemmTile, depth - first);
#pragma GCC unroll 1
    for (int k = 0; k < length; k += kWidth) {
      if (k * sizeof(T) % kLineBytes == 0) {
#pragma GCC unroll 16
        for (int i = 0; i < kLanes; ++i)
          __builtin_prefetch(weights[i] + (first + k) * sizeof(T) + kAheadBytes);
      }
      const auto add = [&](int j, Floats column) {
#pragma GCC unroll 4
        for (int r = 0; r < kRows; ++r) run[r] = fma(splat(left[r * kGemmTile + k + j]), column, run[r]);
      };
      if (k + kWidth <= length) {
        for_each_column<T>(weights, first + k, kLanes, kWidth, add);
      } else {
        for_each_column<T>(weights, first + k, kLanes, static_cast<int>(length - k) % kWidth, add);
      }
    }
    for (int r = 0; r < kRows; ++r) sums[r] += run[r];
  }
}

inline auto few_rows_kernel(DType dtype, int64_t rows) {
  return with_float_type(dtype, [&]<class T>(T /*type*/) {
    constexpr std::array kKernels = {multiply_few_rows<T, 1>, multiply_few_rows<T, 2>,
                                     multiply_few_rows<T, 3>, multiply_few_rows<T, 4>};
    static_assert(kKernels.size() == kFewRows);
    return kKernels[rows - 1];
  });
}

}  // namespace MOESAIC_ISA
}  // namespace moesaic::cpu

// The product of a few rows with a K-major weight, at the speed at which one core reads memory. The weight is
// not packed: it is transposed in registers and used at once, in the microkernel's order of summation.
#pragma once

#include "cpu/transpose.h"
#include "ops/gemm/cpu/widen_codes.h"
#include "ops/gemm/problem.h"

namespace moesaic::cpu {
inline namespace MOESAIC_ISA {

inline constexpr int kFewRows = 4;
inline constexpr int kAheadBytes = 4 * kLineBytes;

// The row of the weight that each lane reads. Those of codes have scales, `scale_stride` floats apart.
struct LaneRows {
  const char* weights[kLanes];
  const float* scales[kLanes];
  int64_t scale_stride;
};

// Adds to lane i of sums[r] the product of that lane's weights with row r of `left`, which is packed as
// [runs, kRows, kGemmTile].
template <class T, int kRows>
void multiply_few_rows(const float* left, const LaneRows& rows, int64_t depth, Floats* sums) {
  constexpr int kWidth = kSquareWidth<T>;
  const char* const* weights = rows.weights;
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

// The same for codes, over whole blocks. A block's two runs take turns: one alone would wait on its own
// additions for longer than memory takes to deliver its bytes.
template <int kRows>
void multiply_few_rows_by_codes(const float* left, const LaneRows& rows, int64_t depth, Floats* sums) {
  static_assert(kWeightBlock == 2 * kGemmTile);
  for (int64_t first = 0; first < depth; first += kWeightBlock, left += kRows * kWeightBlock) {
    Floats scale{};
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) {
      scale[i] = rows.scales[i][first / kWeightBlock * rows.scale_stride];
      __builtin_prefetch(rows.weights[i] + first + kAheadBytes);
      __builtin_prefetch(rows.weights[i] + first + kAheadBytes + kLineBytes);
    }
    Floats runs[2][kRows] = {};
#pragma GCC unroll 1
    for (int k = 0; k < kGemmTile; k += kCodeColumns) {
      for_each_code_column(rows.weights, first + k, kGemmTile, [&](int j, Floats early, Floats late) {
#pragma GCC unroll 4
        for (int r = 0; r < kRows; ++r) {
          runs[0][r] = fma(splat(left[r * kGemmTile + k + j]), early, runs[0][r]);
          runs[1][r] = fma(splat(left[(kRows + r) * kGemmTile + k + j]), late, runs[1][r]);
        }
      });
    }
    scale *= kCodeFactor;
#pragma GCC unroll 4
    for (int r = 0; r < kRows; ++r) sums[r] = fma(runs[1][r], scale, fma(runs[0][r], scale, sums[r]));
  }
}

inline auto few_rows_kernel(DType dtype, int64_t rows) {
  constexpr std::array kForCodes = {multiply_few_rows_by_codes<1>, multiply_few_rows_by_codes<2>,
                                    multiply_few_rows_by_codes<3>, multiply_few_rows_by_codes<4>};
  static_assert(kForCodes.size() == kFewRows);
  if (dtype == DType::Float8E4M3) return kForCodes[rows - 1];
  return with_float_type(dtype, [&]<class T>(T /*type*/) {
    constexpr std::array kKernels = {multiply_few_rows<T, 1>, multiply_few_rows<T, 2>,
                                     multiply_few_rows<T, 3>, multiply_few_rows<T, 4>};
    static_assert(kKernels.size() == kFewRows);
    return kKernels[rows - 1];
  });
}

}  // namespace MOESAIC_ISA
}  // namespace moesaic::cpu

// Reading the columns of a matrix, by transposing squares of 32-bit lanes in registers.
#pragma once

#include "cpu/pairs.h"

namespace moesaic::cpu {
inline namespace MOESAIC_ISA {

// Each of these two is one instruction. The first interleaves the lower or upper two lanes of every four.
template <int kHalf, size_t... kLane>
MOESAIC_HOST_DEVICE Floats interleave_in_quads(Floats a, Floats b, std::index_sequence<kLane...> /*lanes*/) {
  return __builtin_shufflevector(a, b, (kLane % 2 * kLanes + kLane / 4 * 4 + 2 * kHalf + kLane % 4 / 2)...);
}

// The even or the odd groups of four lanes, those of `a` first.
template <int kFirst, size_t... kLane>
MOESAIC_HOST_DEVICE Floats alternate_quads(Floats a, Floats b, std::index_sequence<kLane...> /*lanes*/) {
  return __builtin_shufflevector(a, b, ((kLane / 4 * 2 + kFirst) * 4 + kLane % 4)...);
}

// Only moves bits, so the lanes may hold anything. It transposes each 4 x 4 block, and then the blocks.
MOESAIC_HOST_DEVICE void transpose(Floats (&rows)[kLanes]) {
  constexpr std::make_index_sequence<kLanes> kAll;
#pragma GCC unroll 4
  for (int i = 0; i < kLanes; i += 4) {
    const Floats low[] = {interleave_in_quads<0>(rows[i], rows[i + 2], kAll),
                          interleave_in_quads<0>(rows[i + 1], rows[i + 3], kAll)};
    const Floats high[] = {interleave_in_quads<1>(rows[i], rows[i + 2], kAll),
                           interleave_in_quads<1>(rows[i + 1], rows[i + 3], kAll)};
    rows[i] = interleave_in_quads<0>(low[0], low[1], kAll);
    rows[i + 1] = interleave_in_quads<1>(low[0], low[1], kAll);
    rows[i + 2] = interleave_in_quads<0>(high[0], high[1], kAll);
    rows[i + 3] = interleave_in_quads<1>(high[0], high[1], kAll);
  }
#pragma GCC unroll 2
  for (int distance = 4; distance < kLanes; distance *= 2) {
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) {
      if ((i & distance) != 0) continue;
      const Floats even = alternate_quads<0>(rows[i], rows[i ^ distance], kAll);
      rows[i ^ distance] = alternate_quads<1>(rows[i], rows[i ^ distance], kAll);
      rows[i] = even;
    }
  }
}

// bf16 is transposed two columns to a lane, which halves the shuffles.
template <class T>
inline constexpr int kSquareWidth = std::is_same_v<T, BFloat16> ? kPairLanes : kLanes;

// Calls `visit(j, values)` for `width` columns from `first` on, in order. Lane i of the values comes from
// rows[i], and is zero from `height` on.
template <class T, class Visit>
__attribute__((flatten)) MOESAIC_HOST_DEVICE void for_each_column(const char* const* rows, int64_t first,
                                                                  int height, int width, const Visit& visit) {
  constexpr bool kPaired = kSquareWidth<T> == kPairLanes;
  Floats square[kLanes];
#pragma GCC unroll 16
  for (int i = 0; i < kLanes; ++i) {
    if (i >= height) {
      square[i] = Floats{};
    } else {
      const T* from = reinterpret_cast<const T*>(rows[i]) + first;
      square[i] = kPaired ? Floats(load_lanes<Words>(from, width)) : load(from, width);
    }
  }
  transpose(square);
#pragma GCC unroll 32
  for (int j = 0; j < kSquareWidth<T>; ++j) {
    if (j >= width) break;
    if constexpr (kPaired) {
      const Pair<T> pair = unpack<T>(Words(square[j / 2]));
      visit(j, j % 2 == 0 ? pair.first : pair.second);
    } else {
      visit(j, square[j]);
    }
  }
}

}  // namespace MOESAIC_ISA
}  // namespace moesaic::cpu

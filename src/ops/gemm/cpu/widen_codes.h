// Widening e4m3 codes to fp32 by way of fp16, which the hardware converts, subnormal numbers included.
//
// A code's seven lower bits, placed so that its exponent ends where fp16's does, are the fp16 number that is
// 2^8 times smaller. That factor is left for the scale to make up.
#pragma once

#include "cpu/pairs.h"

namespace moesaic::cpu {
inline namespace MOESAIC_ISA {

inline constexpr float kCodeFactor = 0x1p8F;

using SignedWords = int16_t __attribute__((vector_size(sizeof(Words))));

// Each word holds a code as a signed byte times 2^7, so its two upper bits are both the sign. The lower of
// them must be set for NaN alone, and that is the one code for which adding 1 carries into it.
MOESAIC_HOST_DEVICE Words halves_of(Words shifted) { return shifted ^ ((shifted + 0x80) & 0x4000); }

// kPairLanes consecutive codes.
MOESAIC_HOST_DEVICE Pair<Half> load_codes(const char* codes) {
  using Codes = int8_t __attribute__((vector_size(kPairLanes)));
  return unpack<Half>(halves_of(Words(__builtin_convertvector(load_lanes<Codes>(codes), SignedWords)) << 7));
}

// Codes are transposed two to a word, in squares of 8 x 8 words. Such a square fills 128 bits of eight
// vectors, so no shuffle has to cross those lanes.
inline constexpr int kSquareWords = 8;
inline constexpr int kCodeColumns = 2 * kSquareWords;

// One instruction: it interleaves the lower or upper four words of every eight.
template <int kHalf, size_t... kWord>
MOESAIC_HOST_DEVICE Words interleave_in_octets(Words a, Words b, std::index_sequence<kWord...> /*words*/) {
  return __builtin_shufflevector(a, b,
                                 (kWord % 2 * kPairLanes + kWord / 8 * 8 + 4 * kHalf + kWord % 8 / 2)...);
}

// A perfect shuffle of the vectors, three of which transpose the squares.
MOESAIC_HOST_DEVICE std::array<Words, kSquareWords> shuffled(const std::array<Words, kSquareWords>& rows) {
  constexpr std::make_index_sequence<kPairLanes> kAll;
  std::array<Words, kSquareWords> result;
#pragma GCC unroll 4
  for (int i = 0; i < kSquareWords / 2; ++i) {
    result[2 * i] = interleave_in_octets<0>(rows[i], rows[i + kSquareWords / 2], kAll);
    result[2 * i + 1] = interleave_in_octets<1>(rows[i], rows[i + kSquareWords / 2], kAll);
  }
  return result;
}

// A row of each square: the codes at `address(first)`, `address(first + 8)` and so on.
template <int kWords = kPairLanes, class Address>
MOESAIC_HOST_DEVICE auto load_square_rows(const Address& address, int first) {
  if constexpr (kWords == kSquareWords) {
    using Octet = uint16_t __attribute__((vector_size(kCodeColumns)));
    return load_lanes<Octet>(address(first));
  } else {
    return concatenate(load_square_rows<kWords / 2>(address, first),
                       load_square_rows<kWords / 2>(address, first + kWords / 2));
  }
}

// Calls `visit(j, a, b)` for kCodeColumns values of j, in order. Lane i of `a` is code `first + j` of
// rows[i], and that of `b` lies `distance` further on.
template <class Visit>
__attribute__((flatten)) MOESAIC_HOST_DEVICE void for_each_code_column(const char* const* rows, int64_t first,
                                                                       int distance, const Visit& visit) {
  const auto address = [&](int word) { return rows[word % kLanes] + first + word / kLanes * distance; };
  std::array<Words, kSquareWords> squares;
#pragma GCC unroll 8
  for (int i = 0; i < kSquareWords; ++i) squares[i] = load_square_rows(address, i);
  squares = shuffled(shuffled(shuffled(squares)));
  alignas(Words) Half columns[kCodeColumns][kPairLanes];
#pragma GCC unroll 8
  for (int i = 0; i < kSquareWords; ++i) {
    store_lanes(columns[2 * i], halves_of(Words(SignedWords(squares[i] << 8) >> 1)));
    store_lanes(columns[2 * i + 1], halves_of(Words(SignedWords(squares[i] & 0xff00) >> 1)));
  }
  // Not unrolled in full, so that the halves are converted from memory, which spares a shuffle.
#pragma GCC unroll 8
  for (int j = 0; j < kCodeColumns; ++j) visit(j, load(columns[j]), load(columns[j] + kLanes));
}

}  // namespace MOESAIC_ISA
}  // namespace moesaic::cpu

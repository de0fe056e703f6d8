// From a group of values to its largest magnitude, and to its codes.
#pragma once

#include "cpu/pairs.h"
#include "shared/group_scale.h"

namespace moesaic::cpu {
inline namespace MOESAIC_ISA {

// Magnitudes are compared as integers, where NaN ranks above infinity.
template <int kSize, class T>
MOESAIC_HOST_DEVICE float largest_magnitude(const T* group) {
  Ints largest{};
  if constexpr (sizeof(T) == 2) {
    using SignedWords = int16_t __attribute__((vector_size(sizeof(Words))));
    SignedWords words{};
    for_each_pair(kSize, [&](int64_t i, int count) {
      words = larger(words, load_lanes<SignedWords>(group + i, count) & 0x7fff);
    });
    const Pair<T> pair = unpack<T>(Words(words));
    largest = larger(Ints(pair.first), Ints(pair.second));
  } else {
    for (int i = 0; i < kSize; i += kLanes) largest = larger(largest, Ints(magnitude(load(group + i))));
  }
  return bit_cast<float>(max_lane(largest));
}

// The code of a magnitude that rounds to 448 or less, in bits 8 to 15, with zeros below and anything above.
//
// Adding 2^20 times the binade rounds to e4m3's step and leaves the number of steps in the lowest bits. The
// code is that number plus 8 for each binade above the first, which the sum's exponent tells.
MOESAIC_HOST_DEVICE Bits e4m3_magnitude(Floats size) {
  constexpr int kFirstExponent = 127 - 6 + 20;
  // These cancel it modulo 256. Their number is even, so ties stay as they are.
  constexpr int kExtraSteps = -8 * kFirstExponent & 0xff;
  const auto binade = Floats(larger(Ints(size) & 0x7f800000, Ints(splat(0x1p-6F))));
  const auto sum = Bits(fma(binade, splat(0x1p20F + kExtraSteps / 8.F), size));
#if MOESAIC_VECTOR_BYTES == 32
  return Bits(_mm256_madd_epi16(__m256i(sum), _mm256_set1_epi32(16 << 16 | 256)));
#else
  return (sum >> 12) + (sum << 8);
#endif
}

// The two encoders return a code in each word. Neither clamps: a multiplier takes its group's largest value
// past the largest code by a rounding error at most.
template <class T>
MOESAIC_HOST_DEVICE Words e4m3_codes(const T* x, int count, float multiplier) {
  const Pair<T> values = load_pair(x, count);
  const Pair<T> sizes = values.map([](Floats value) { return magnitude(value); }) * multiplier;
  const Words signs =
      sizeof(T) == 2 ? load_lanes<Words>(x, count) : upper_halves<T>(Bits(values.first), Bits(values.second));
  return ((signs & 0x8000) | lower_halves<T>(e4m3_magnitude(sizes.first), e4m3_magnitude(sizes.second))) >> 8;
}

template <class T>
MOESAIC_HOST_DEVICE Words int8_codes(const T* x, int count, float multiplier, bool toward_zero) {
  constexpr float kRounder = 0x1.8p23F;  // adding it rounds to an integer, ties to even
  const auto encode = [&](Floats scaled) {
    return Bits(__builtin_convertvector(toward_zero ? scaled : (scaled + kRounder) - kRounder, Ints));
  };
  const Pair<T> scaled = load_pair(x, count) * multiplier;
  return lower_halves<T>(encode(scaled.first), encode(scaled.second)) & 0xff;
}

MOESAIC_HOST_DEVICE void store_codes(uint8_t* to, Words codes, int count) {
  using Codes = uint8_t __attribute__((vector_size(kPairLanes)));
#if MOESAIC_VECTOR_BYTES == 32
  const auto both = __m256i(codes);
  store_lanes(to, Codes(_mm_packus_epi16(_mm256_castsi256_si128(both), _mm256_extracti128_si256(both, 1))),
              count);
#else
  store_lanes(to, __builtin_convertvector(codes, Codes), count);
#endif
}

template <int kSize, class T>
MOESAIC_HOST_DEVICE void encode_group(const Encoding& encoding, const T* group, GroupScale scale,
                                      uint8_t* codes) {
  if (!scale.is_finite()) {
    std::memset(codes, 0, kSize);
  } else if (encoding.int8) {
    for_each_pair(kSize, [&](int64_t i, int count) {
      store_codes(codes + i, int8_codes(group + i, count, scale.multiplier, encoding.toward_zero), count);
    });
  } else {
    for_each_pair(kSize, [&](int64_t i, int count) {
      store_codes(codes + i, e4m3_codes(group + i, count, scale.multiplier), count);
    });
  }
}

}  // namespace MOESAIC_ISA
}  // namespace moesaic::cpu

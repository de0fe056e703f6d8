// From a run of groups of values to their scales, and to their codes.
#pragma once

#include "cpu/pairs.h"
#include "shared/group_scale.h"

namespace moesaic::cpu {
inline namespace MOESAIC_ISA {

// The largest magnitudes of `count` values, folded into one vector of floats. They are compared as
// integers, where NaN ranks above infinity. If they fit one register, each lane keeps neighbouring values.
template <class T>
MOESAIC_HOST_DEVICE Ints fold_magnitudes(const T* values, int count) {
  if constexpr (sizeof(T) == 2) {
    using SignedWords = int16_t __attribute__((vector_size(sizeof(Words))));
    SignedWords words{};
    for_each_pair(count, [&](int64_t i, int lanes) {
      words = larger(words, load_lanes<SignedWords>(values + i, lanes) & 0x7fff);
    });
    const Ints upper = larger(Ints(Bits(words) << 16), Ints(Bits(words) & 0xffff0000U));
    return std::is_same_v<T, Half> ? Ints(from_halves(narrow(Bits(upper) >> 16))) : upper;
  } else {
    Ints largest{};
    for (int i = 0; i < count; i += kLanes) largest = larger(largest, Ints(magnitude(load(values + i))));
    return largest;
  }
}

// The scales of up to kWidth values, in groups of kSize.
template <int kSize, int kWidth>
class GroupScales {
 public:
  template <class T>
  MOESAIC_HOST_DEVICE GroupScales(const Encoding& encoding, const T* values, int width) {
    kSize <= 32 ? find_together(encoding, values, width) : find_one_by_one(encoding, values, width);
  }

  MOESAIC_HOST_DEVICE GroupScale operator[](int64_t group) const {
    return {scales_[group], multipliers_[group]};
  }

  // For the pair of vectors that starts at `first`.
  template <class T>
  MOESAIC_HOST_DEVICE Pair<T> multipliers(int64_t first) const {
    static_assert(2 * kSize >= kPairLanes);
    const Floats low = splat(multipliers_[first / kSize]);
    if constexpr (kSize >= kPairLanes) return {low, low};
    const Floats high = splat(multipliers_[first / kSize + 1]);
    const Floats both = lane_indices() < kLanes / 2 ? low : high;
    return Pair<T>::kInterleaved ? Pair<T>{both, both} : Pair<T>{low, high};
  }

 private:
  static constexpr int kGroups = round_up(kWidth / kSize, kLanes);

  template <class T>
  MOESAIC_HOST_DEVICE void find_one_by_one(const Encoding& encoding, const T* values, int width) {
    for (int64_t g = 0; g < width / kSize; ++g) {
      const GroupScale found =
          encoding.scale_for(bit_cast<float>(max_lane(fold_magnitudes(values + g * kSize, kSize))));
      scales_[g] = found.scale;
      multipliers_[g] = found.multiplier;
    }
  }

  // One by one, small groups would cost more to reduce than to encode. So each step here halves the lanes of
  // all groups, until a vector holds kLanes of them.
  template <class T>
  MOESAIC_HOST_DEVICE void find_together(const Encoding& encoding, const T* values, int width) {
    constexpr int kFolded = larger<int>(kSize, sizeof(Ints) / sizeof(T));  // values to a vector
    Ints largest[kWidth / kFolded + 1];
    int vectors = 0;
    for_each_vector<kFolded>(width, [&](int64_t first, int count) {
      largest[vectors++] = fold_magnitudes(values + first, count);
    });
    for (int lanes = kLanes * kSize / kFolded; lanes > 1; lanes /= 2) {
      largest[vectors] = Ints{};
      vectors = (vectors + 1) / 2;
      for (int64_t i = 0; i < vectors; ++i)
        largest[i] = max_of_neighbours(largest[2 * i], largest[2 * i + 1]);
    }
    for (int64_t i = 0; i < vectors; ++i) {
      const auto size = Floats(largest[i]);
      const GroupScaleOf<Floats> finite = encoding.scale_for_finite(size);
      store(scales_ + i * kLanes, size < kInfinity ? finite.scale : splat(kNaN));
      store(multipliers_ + i * kLanes, finite.multiplier);
    }
  }

  float scales_[kGroups];
  float multipliers_[kGroups];
};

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
#if MOESAIC_VECTOR_BYTES == 64
  return Bits(_mm512_madd_epi16(__m512i(sum), _mm512_set1_epi32(16 << 16 | 256)));
#elif MOESAIC_VECTOR_BYTES == 32
  return Bits(_mm256_madd_epi16(__m256i(sum), _mm256_set1_epi32(16 << 16 | 256)));
#else
  return (sum >> 12) + (sum << 8);
#endif
}

// The two encoders return a code in each word. Neither clamps: a multiplier takes its group's largest value
// past the largest code by a rounding error at most.
template <class T>
MOESAIC_HOST_DEVICE Words e4m3_codes(const T* x, int count, Pair<T> multiplier) {
  const Pair<T> values = load_pair(x, count);
  const Pair<T> sizes = values.map([](Floats value) { return magnitude(value); }) * multiplier;
  const Words signs =
      sizeof(T) == 2 ? load_lanes<Words>(x, count) : upper_halves<T>(Bits(values.first), Bits(values.second));
  return ((signs & 0x8000) | lower_halves<T>(e4m3_magnitude(sizes.first), e4m3_magnitude(sizes.second))) >> 8;
}

template <class T>
MOESAIC_HOST_DEVICE Words int8_codes(const T* x, int count, Pair<T> multiplier, bool toward_zero) {
  constexpr float kRounder = 0x1.8p23F;  // adding it rounds to an integer, ties to even
  const auto encode = [&](Floats scaled) {
    return Bits(__builtin_convertvector(toward_zero ? scaled : (scaled + kRounder) - kRounder, Ints));
  };
  const Pair<T> scaled = load_pair(x, count) * multiplier;
  return lower_halves<T>(encode(scaled.first), encode(scaled.second)) & 0xff;
}

MOESAIC_HOST_DEVICE void store_codes(uint8_t* to, Words codes, int count) {
  using Codes = uint8_t __attribute__((vector_size(kPairLanes)));
#if MOESAIC_VECTOR_BYTES == 64
  store_lanes(to, Codes(_mm512_cvtepi16_epi8(__m512i(codes))), count);
#elif MOESAIC_VECTOR_BYTES == 32
  const auto both = __m256i(codes);
  store_lanes(to, Codes(_mm_packus_epi16(_mm256_castsi256_si128(both), _mm256_extracti128_si256(both, 1))),
              count);
#else
  store_lanes(to, __builtin_convertvector(codes, Codes), count);
#endif
}

// The codes of a group that is not finite are left to the caller.
template <class T>
MOESAIC_HOST_DEVICE void encode(const Encoding& encoding, const T* x, int size, Pair<T> multiplier,
                                uint8_t* codes) {
  if (encoding.int8) {
    for_each_pair(size, [&](int64_t i, int count) {
      store_codes(codes + i, int8_codes(x + i, count, multiplier, encoding.toward_zero), count);
    });
  } else {
    for_each_pair(size, [&](int64_t i, int count) {
      store_codes(codes + i, e4m3_codes(x + i, count, multiplier), count);
    });
  }
}

}  // namespace MOESAIC_ISA
}  // namespace moesaic::cpu

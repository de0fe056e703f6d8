// Two vectors of floats at a time: what one full register of 16-bit numbers widens to.
#pragma once

#include <array>
#include <utility>

#include "cpu/simd.h"

namespace moesaic::cpu {
inline namespace MOESAIC_ISA {

inline constexpr int kPairLanes = 2 * kLanes;

using Words = uint16_t __attribute__((vector_size(kPairLanes * 2)));

// A run of kPairLanes elements of T. For bf16 the vectors hold the even and the odd elements, which part and
// join without a shuffle. For the other types they hold the first and the second half.
template <class T>
struct Pair {
  static constexpr bool kInterleaved = std::is_same_v<T, BFloat16>;

  Floats first;
  Floats second;

  MOESAIC_HOST_DEVICE Pair operator*(Pair other) const {
    return {first * other.first, second * other.second};
  }
  MOESAIC_HOST_DEVICE Pair operator*(float factor) const { return {first * factor, second * factor}; }
  template <class Function>
  MOESAIC_HOST_DEVICE Pair map(const Function& function) const {
    return {function(first), function(second)};
  }
};

template <class T>
MOESAIC_HOST_DEVICE Pair<T> fma(float factor, Pair<T> a, Pair<T> b) {
  return {fma(splat(factor), a.first, b.first), fma(splat(factor), a.second, b.second)};
}

template <class Vector, size_t... kLane>
MOESAIC_HOST_DEVICE auto concatenate(Vector low, Vector high, std::index_sequence<kLane...> /*lanes*/) {
  return __builtin_shufflevector(low, high, kLane...);
}
template <class Vector>
MOESAIC_HOST_DEVICE auto concatenate(Vector low, Vector high) {
  return concatenate(low, high, std::make_index_sequence<2 * kLanesOf<Vector>>{});
}

// The lower 16 bits of `even` and the upper 16 bits of `odd`, lane by lane.
MOESAIC_HOST_DEVICE Words interleave(Bits even, Bits odd) {
#if MOESAIC_VECTOR_BYTES == 32
  return Words(_mm256_blend_epi16(__m256i(even), __m256i(odd), 0xaa));
#else
  return Words((even & 0xffffU) | (odd & 0xffff0000U));
#endif
}

MOESAIC_HOST_DEVICE Words saturating_difference(Words a, Words b) {
#if MOESAIC_VECTOR_BYTES == 32
  return Words(_mm256_subs_epu16(__m256i(a), __m256i(b)));
#else
  return larger(a, b) - b;
#endif
}

// One half of each lane of a Pair<T>, in the order of memory.
template <class T>
MOESAIC_HOST_DEVICE Words lower_halves(Bits first, Bits second) {
  if constexpr (Pair<T>::kInterleaved) return interleave(first, second << 16);
  return concatenate(narrow(first & 0xffffU), narrow(second & 0xffffU));
}
template <class T>
MOESAIC_HOST_DEVICE Words upper_halves(Bits first, Bits second) {
  if constexpr (Pair<T>::kInterleaved) return interleave(first >> 16, second);
  return concatenate(narrow(first >> 16), narrow(second >> 16));
}

template <class T>
MOESAIC_HOST_DEVICE Pair<T> unpack(Words words) {
  if constexpr (Pair<T>::kInterleaved) return {Floats(Bits(words) << 16), Floats(Bits(words) & 0xffff0000U)};
  const auto halves = bit_cast<std::array<Shorts, 2>>(words);
  return {from_halves(halves[0]), from_halves(halves[1])};
}

// Rounding to bf16 here skips the test for NaN, whose lower 16 bits must therefore be zero. They are when it
// came from a bf16, from an invalid operation, or through `with_plain_nan`.
template <class T>
MOESAIC_HOST_DEVICE Words pack(Pair<T> pair) {
  if constexpr (!Pair<T>::kInterleaved) return concatenate(to_halves(pair.first), to_halves(pair.second));
  const Words kept = upper_halves<T>(Bits(pair.first), Bits(pair.second));
  const Words dropped = lower_halves<T>(Bits(pair.first), Bits(pair.second));
  return kept + (saturating_difference(dropped, ~kept & 1) >> 15);  // a tie goes up only from an odd number
}

inline float with_plain_nan(float value) { return value == value ? value : kNaN; }

// What storing and loading again would give.
template <class T>
MOESAIC_HOST_DEVICE Pair<T> rounded(Pair<T> pair) {
  if constexpr (sizeof(T) == 2) return unpack<T>(pack(pair));
  return pair;
}

template <class T>
MOESAIC_HOST_DEVICE Pair<T> load_pair(const T* from, int count = kPairLanes) {
  if constexpr (sizeof(T) == 2) return unpack<T>(load_lanes<Words>(from, count));
  if (count <= kLanes) return {load(from, count), Floats{}};
  return {load(from), load(from + kLanes, count - kLanes)};
}

template <class T>
MOESAIC_HOST_DEVICE void store(T* to, Pair<T> pair, int count = kPairLanes) {
  if constexpr (sizeof(T) == 2) {
    store_lanes(to, pack(pair), count);
  } else {
    store(to, pair.first, smaller(count, kLanes));
    if (count > kLanes) store(to + kLanes, pair.second, count - kLanes);
  }
}

template <class Body>
MOESAIC_HOST_DEVICE void for_each_pair(int64_t size, const Body& body) {
  for_each_vector<kPairLanes>(size, body);
}

}  // namespace MOESAIC_ISA
}  // namespace moesaic::cpu

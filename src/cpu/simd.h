// Vectors of the native width for the instruction set that this file is being compiled for.
#pragma once

#include <cstring>
#include <type_traits>
#include <utility>

#include "core/backend.h"
#include "core/formats.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

// Each instruction set gets a namespace, or the linker could hand AVX-512 code to a baseline caller.
#if MOESAIC_VECTOR_BYTES == 64
#define MOESAIC_ISA Avx512
#elif MOESAIC_VECTOR_BYTES == 32
#define MOESAIC_ISA Avx2
#else
#define MOESAIC_ISA Baseline
#endif

namespace moesaic::cpu {
inline namespace MOESAIC_ISA {

inline constexpr Backend kBackend = Backend::MOESAIC_ISA;
inline constexpr int kLanes = MOESAIC_VECTOR_BYTES / 4;

using Floats = float __attribute__((vector_size(kLanes * 4)));
using Ints = int32_t __attribute__((vector_size(kLanes * 4)));
using Bits = uint32_t __attribute__((vector_size(kLanes * 4)));
using Shorts = uint16_t __attribute__((vector_size(kLanes * 2)));
using Bytes = uint8_t __attribute__((vector_size(kLanes)));

MOESAIC_HOST_DEVICE Floats splat(float value) { return value - Floats{}; }

#if MOESAIC_VECTOR_BYTES == 64
MOESAIC_HOST_DEVICE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
MOESAIC_HOST_DEVICE Floats square_root(Floats x) { return _mm512_sqrt_ps(x); }
MOESAIC_HOST_DEVICE uint32_t lane_mask(Ints condition) { return _mm512_movepi32_mask(__m512i(condition)); }
MOESAIC_HOST_DEVICE Bits widen(Shorts x) { return Bits(_mm512_cvtepu16_epi32(__m256i(x))); }
MOESAIC_HOST_DEVICE Shorts narrow(Bits x) { return Shorts(_mm512_cvtepi32_epi16(__m512i(x))); }
MOESAIC_HOST_DEVICE Floats from_halves(Shorts x) { return _mm512_cvtph_ps(__m256i(x)); }
MOESAIC_HOST_DEVICE Shorts to_halves(Floats x) {
  return Shorts(_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}
#elif MOESAIC_VECTOR_BYTES == 32
MOESAIC_HOST_DEVICE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
MOESAIC_HOST_DEVICE Floats square_root(Floats x) { return _mm256_sqrt_ps(x); }
MOESAIC_HOST_DEVICE uint32_t lane_mask(Ints condition) { return _mm256_movemask_ps(__m256(condition)); }
MOESAIC_HOST_DEVICE Bits widen(Shorts x) { return Bits(_mm256_cvtepu16_epi32(__m128i(x))); }
MOESAIC_HOST_DEVICE Shorts narrow(Bits x) {
  return Shorts(
      _mm_packus_epi32(_mm256_castsi256_si128(__m256i(x)), _mm256_extracti128_si256(__m256i(x), 1)));
}
MOESAIC_HOST_DEVICE Floats from_halves(Shorts x) { return _mm256_cvtph_ps(__m128i(x)); }
MOESAIC_HOST_DEVICE Shorts to_halves(Floats x) {
  return Shorts(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}
#else
MOESAIC_HOST_DEVICE Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }
MOESAIC_HOST_DEVICE Floats square_root(Floats x) {
  return Floats{std::sqrt(x[0]), std::sqrt(x[1]), std::sqrt(x[2]), std::sqrt(x[3])};
}
MOESAIC_HOST_DEVICE uint32_t lane_mask(Ints condition) {
  return (condition[0] & 1) | (condition[1] & 2) | (condition[2] & 4) | (condition[3] & 8);
}
MOESAIC_HOST_DEVICE Bits widen(Shorts x) { return __builtin_convertvector(x, Bits); }
MOESAIC_HOST_DEVICE Shorts narrow(Bits x) { return __builtin_convertvector(x, Shorts); }
#endif

}  // namespace MOESAIC_ISA
}  // namespace moesaic::cpu

#if MOESAIC_VECTOR_BYTES == 32
// Against a constant, GCC would compare and blend. These instructions treat NaN and zeros the same way.
template <>
MOESAIC_HOST_DEVICE moesaic::cpu::Floats moesaic::larger(cpu::Floats a, cpu::Floats b) {
  return _mm256_max_ps(b, a);
}
template <>
MOESAIC_HOST_DEVICE moesaic::cpu::Floats moesaic::smaller(cpu::Floats a, cpu::Floats b) {
  return _mm256_min_ps(b, a);
}
#endif

template <>
struct moesaic::Math<moesaic::cpu::Floats> {
  using Floats = cpu::Floats;
  using Bits = cpu::Bits;

  static MOESAIC_HOST_DEVICE Floats splat(float value) { return cpu::splat(value); }
  static MOESAIC_HOST_DEVICE Floats reciprocal(Floats x) { return 1.F / x; }
  static MOESAIC_HOST_DEVICE Floats sqrt(Floats x) { return cpu::square_root(x); }
  static MOESAIC_HOST_DEVICE Floats fma(Floats a, Floats b, Floats c) { return cpu::fma(a, b, c); }

  // Exact at 0, within 2 units in the last place elsewhere, and 0 below 2^-126.
  static MOESAIC_HOST_DEVICE Floats exp2(Floats x) {
    constexpr float kRounder = 0x1.8p23F + 127;  // leaves the biased exponent in the low bits
    // ln(2)^n / n!, from n = 7 down.
    constexpr float kSeries[] = {1.5252734e-5F, 1.5403530e-4F, 1.3333558e-3F, 9.6181291e-3F,
                                 5.5504109e-2F, 2.4022651e-1F, kLn2,          1.F};
    x = clamped(x, splat(-127), splat(128));
    const Floats shifted = x + kRounder;
    const Floats fraction = x - (shifted - kRounder);
    Floats power = splat(kSeries[0]);
    for (int i = 1; i < 8; ++i) power = fma(power, fraction, splat(kSeries[i]));
    return power * bit_cast<Floats>(bit_cast<Bits>(shifted) << 23);
  }
};

namespace moesaic::cpu {
inline namespace MOESAIC_ISA {

#if MOESAIC_VECTOR_BYTES == 16
MOESAIC_HOST_DEVICE Floats from_halves(Shorts x) { return decode_half<Floats>(widen(x)); }
MOESAIC_HOST_DEVICE Shorts to_halves(Floats x) { return narrow(encode_half(x)); }
#endif

MOESAIC_HOST_DEVICE Ints lane_indices() {
  Ints indices{};
  for (int i = 0; i < kLanes; ++i) indices[i] = i;
  return indices;
}

// Lane i of the result is lane `sources[i] % kLanes` of the vector.
template <class Vector>
MOESAIC_HOST_DEVICE Vector permute(Vector vector, Ints sources) {
#ifdef __clang__
  Vector result{};
  for (int i = 0; i < kLanes; ++i) result[i] = vector[sources[i] % kLanes];
  return result;
#else
  return __builtin_shuffle(vector, sources);
#endif
}

template <class Vector>
inline constexpr int kLanesOf = sizeof(Vector) / sizeof(Vector{}[0]);

// The first `bytes` of a vector. AVX-512 moves them under a mask. Without one they go through the stack,
// where a wide load has to wait for the narrower stores before it.
template <class Vector>
MOESAIC_HOST_DEVICE Vector load_bytes(const void* from, size_t bytes) {
  Vector part{};
#if MOESAIC_VECTOR_BYTES == 64
  const __m512i whole = _mm512_maskz_loadu_epi8((uint64_t{1} << bytes) - 1, from);
  std::memcpy(&part, &whole, sizeof(part));
#else
  std::memcpy(&part, from, bytes);
#endif
  return part;
}

template <class Vector>
MOESAIC_HOST_DEVICE void store_bytes(void* to, Vector part, size_t bytes) {
#if MOESAIC_VECTOR_BYTES == 64
  if constexpr (sizeof(part) == 64) {
    _mm512_mask_storeu_epi8(to, (uint64_t{1} << bytes) - 1, __m512i(part));
    return;
  }
#endif
  std::memcpy(to, &part, bytes);
}

// The first `count` lanes from memory, and zeros after them.
template <class Vector>
MOESAIC_HOST_DEVICE Vector load_lanes(const void* from, int count = kLanesOf<Vector>) {
  if (count == kLanesOf<Vector>) {
    Vector whole;
    std::memcpy(&whole, from, sizeof(whole));
    return whole;
  }
  return load_bytes<Vector>(from, count * sizeof(Vector{}[0]));
}

template <class Vector>
MOESAIC_HOST_DEVICE void store_lanes(void* to, Vector vector, int count = kLanesOf<Vector>) {
  if (count == kLanesOf<Vector>) {
    std::memcpy(to, &vector, sizeof(vector));
  } else {
    store_bytes(to, vector, count * sizeof(vector[0]));
  }
}

template <class T>
MOESAIC_HOST_DEVICE Floats load(const T* from, int count = kLanes, float padding = 0) {
  Floats values;
  if constexpr (std::is_same_v<T, BFloat16>) {
    values = bit_cast<Floats>(widen(load_lanes<Shorts>(from, count)) << 16);
  } else if constexpr (std::is_same_v<T, Half>) {
    values = from_halves(load_lanes<Shorts>(from, count));
  } else {
    values = load_lanes<Floats>(from, count);
  }
  if (count == kLanes) return values;
  return lane_indices() < count ? values : splat(padding);
}

// `load(row + first, count, padding)` for short rows, where copying the last few elements would take longer
// than all the rest. It reads the whole vector that ends with them instead, if the row has one.
template <class T>
MOESAIC_HOST_DEVICE Floats load_from_row(const T* row, int64_t first, int count, float padding = 0) {
  if (count == kLanes || first < kLanes) return load(row + first, count, padding);
  const Floats last = load(row + first + count - kLanes);
  return lane_indices() < count ? permute(last, lane_indices() + (kLanes - count)) : splat(padding);
}

template <class T>
MOESAIC_HOST_DEVICE void store(T* to, Floats values, int count = kLanes) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    store_lanes(to, narrow(encode_bfloat16(values)), count);
  } else if constexpr (std::is_same_v<T, Half>) {
    store_lanes(to, to_halves(values), count);
  } else {
    store_lanes(to, values, count);
  }
}

// What storing as T and loading again would give.
template <class T>
MOESAIC_HOST_DEVICE Floats rounded(Floats values) {
  if constexpr (std::is_same_v<T, BFloat16>) return bit_cast<Floats>(encode_bfloat16(values) << 16);
  if constexpr (std::is_same_v<T, Half>) return from_halves(to_halves(values));
  return values;
}

inline constexpr int kLineBytes = 64;

// Asks for a cache line to be brought as far as L2.
MOESAIC_HOST_DEVICE void prefetch(const void* address) { __builtin_prefetch(address, 0, 2); }

// Calls `body(first, count)` across [0, size). `count` is the constant kStep in all but the last call.
// Out of line, the loop would reload all that `body` captures after each store.
template <int kStep = kLanes, class Body>
__attribute__((flatten)) MOESAIC_HOST_DEVICE void for_each_vector(int64_t size, const Body& body) {
  int64_t first = 0;
  for (; first + kStep <= size; first += kStep) body(first, kStep);
  if (first < size) body(first, static_cast<int>(size - first) % kStep);
}

// Combines all lanes in a fixed tree.
template <int kDistance = kLanes / 2, class Vector, class Combine>
MOESAIC_HOST_DEVICE auto reduce_lanes(Vector vector, const Combine& combine) {
  const Vector combined = combine(vector, permute(vector, lane_indices() ^ kDistance));
  if constexpr (kDistance == 1) {
    return combined[0];
  } else {
    return reduce_lanes<kDistance / 2>(combined, combine);
  }
}

template <class Vector>
MOESAIC_HOST_DEVICE auto sum_lanes(Vector vector) {
  return reduce_lanes(vector, [](Vector a, Vector b) { return a + b; });
}

template <class Vector>
MOESAIC_HOST_DEVICE auto max_lane(Vector vector) {
  return reduce_lanes(vector, [](Vector a, Vector b) { return larger(a, b); });
}

template <int kFirst, class Vector, size_t... kLane>
MOESAIC_HOST_DEVICE Vector alternate_lanes(Vector low, Vector high, std::index_sequence<kLane...> /*lanes*/) {
  return __builtin_shufflevector(low, high, (2 * kLane + kFirst)...);
}

// The larger of each two adjacent lanes, those of `low` first.
MOESAIC_HOST_DEVICE Ints max_of_neighbours(Ints low, Ints high) {
  constexpr std::make_index_sequence<kLanes> kAll;
  return larger(alternate_lanes<0>(low, high, kAll), alternate_lanes<1>(low, high, kAll));
}

// Calls `visit(lane)` for each lane where the condition holds, in order.
template <class Visit>
MOESAIC_HOST_DEVICE void for_each_lane(Ints condition, const Visit& visit) {
  for (uint32_t mask = lane_mask(condition); mask != 0; mask &= mask - 1) visit(__builtin_ctz(mask));
}

}  // namespace MOESAIC_ISA
}  // namespace moesaic::cpu

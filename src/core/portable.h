// Arithmetic helpers for code that is compiled for both the host and the device.
#pragma once

#include <cstddef>
#include <cstdint>

#ifdef __CUDACC__
#define MOESAIC_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define MOESAIC_HOST_DEVICE inline __attribute__((always_inline))
#endif

#ifdef __CUDA_ARCH__
#define MOESAIC_UNROLL _Pragma("unroll")
#define MOESAIC_NO_UNROLL _Pragma("unroll 1")
#else
#define MOESAIC_UNROLL
#define MOESAIC_NO_UNROLL
#endif

namespace moesaic {

using std::int32_t;
using std::int64_t;
using std::size_t;
using std::uint16_t;
using std::uint32_t;
using std::uint64_t;
using std::uint8_t;

inline constexpr float kInfinity = __builtin_huge_valf();
inline constexpr float kNaN = __builtin_nanf("");
inline constexpr float kLog2E = 1.4426950408889634F;
inline constexpr float kLn2 = 0.6931471805599453F;

MOESAIC_HOST_DEVICE constexpr int64_t ceil_div(int64_t value, int64_t step) {
  return (value + step - 1) / step;
}
MOESAIC_HOST_DEVICE constexpr int64_t round_up(int64_t value, int64_t step) {
  return ceil_div(value, step) * step;
}

// Both work lane by lane on SIMD vectors too, and return `a` when either side is NaN.
template <class T>
MOESAIC_HOST_DEVICE constexpr T smaller(T a, T b) {
  return b < a ? b : a;
}
template <class T>
MOESAIC_HOST_DEVICE constexpr T larger(T a, T b) {
  return b > a ? b : a;
}
template <class T>
MOESAIC_HOST_DEVICE constexpr T clamped(T value, T low, T high) {
  return smaller(larger(value, low), high);
}

template <class To, class From>
MOESAIC_HOST_DEVICE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof(To));
  return to;
}

}  // namespace moesaic

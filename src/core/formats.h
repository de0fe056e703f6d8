// Number formats, and integer keys that sort as floats do.
#pragma once

#include "core/math.h"

namespace moesaic {

struct BFloat16 {
  uint16_t bits;
};
struct Half {
  uint16_t bits;
};

MOESAIC_HOST_DEVICE constexpr int size_of(DType dtype) {
  switch (dtype) {
    case DType::Opaque16:
      return 16;
    case DType::Float64:
    case DType::Int64:
    case DType::Opaque8:
      return 8;
    case DType::Float32:
    case DType::Int32:
    case DType::UInt32:
    case DType::Opaque4:
      return 4;
    case DType::Float16:
    case DType::BFloat16:
    case DType::Int16:
    case DType::UInt16:
    case DType::Opaque2:
      return 2;
    default:
      return 1;
  }
}

// The floating dtype that holds the values of both.
constexpr DType promoted(DType a, DType b) { return a == b ? a : DType::Float32; }

// The templates below take one float or a SIMD vector, and hold narrow codes in 32-bit lanes.

template <class F>
MOESAIC_HOST_DEVICE auto encode_bfloat16(F value) {
  const auto bits = bit_cast<typename Math<F>::Bits>(value);
  return value != value ? (bits >> 16) | 0x40U : (bits + 0x7fffU + ((bits >> 16) & 1U)) >> 16;
}

// Rounds a magnitude to nearest even in a format with that many mantissa bits and that exponent bias.
template <int kMantissa, int kBias, class F>
MOESAIC_HOST_DEVICE auto encode_magnitude(F size) {
  using Bits = typename Math<F>::Bits;
  constexpr int kDropped = 23 - kMantissa;
  constexpr uint32_t kRebias = uint32_t{127 - kBias} << 23;
  // Adding a number whose last place is the subnormal step makes the adder do the rounding.
  constexpr uint32_t kAligner = uint32_t{128 - kBias + kDropped} << 23;
  const auto bits = bit_cast<Bits>(size);
  const Bits subnormal = bit_cast<Bits>(size + bit_cast<float>(kAligner)) - kAligner;
  const Bits normal = (bits - kRebias + ((1U << (kDropped - 1)) - 1) + ((bits >> kDropped) & 1U)) >> kDropped;
  return size < bit_cast<float>(kRebias + (1U << 23)) ? subnormal : normal;
}

template <int kMantissa, int kBias, class F>
MOESAIC_HOST_DEVICE F decode_magnitude(typename Math<F>::Bits code) {
  constexpr uint32_t kSmallestNormal = uint32_t{128 - kBias} << 23;
  const auto shifted = (code << (23 - kMantissa)) + kSmallestNormal;
  return code < (1U << kMantissa) ? bit_cast<F>(shifted) - bit_cast<float>(kSmallestNormal)
                                  : bit_cast<F>(shifted - (1U << 23));
}

template <class F>
MOESAIC_HOST_DEVICE auto encode_half(F value) {
  const auto sign = (bit_cast<typename Math<F>::Bits>(value) >> 16) & 0x8000U;
  const auto code = encode_magnitude<10, 15>(smaller(magnitude(value), Math<F>::splat(65536)));
  return value != value ? sign | 0x7e00U : sign | code;
}

template <class F>
MOESAIC_HOST_DEVICE F decode_half(typename Math<F>::Bits code) {
  using Bits = typename Math<F>::Bits;
  const Bits size = code & 0x7fffU;
  const Bits bits =
      size >= 0x7c00U ? (size << 13) | 0x7f800000U : bit_cast<Bits>(decode_magnitude<10, 15, F>(size));
  return bit_cast<F>(bits | ((code & 0x8000U) << 16));
}

// Saturates at 448. `value` must not be NaN.
template <class F>
MOESAIC_HOST_DEVICE auto encode_e4m3(F value) {
  const auto sign = (bit_cast<typename Math<F>::Bits>(value) >> 24) & 0x80U;
  return sign | encode_magnitude<3, 7>(smaller(magnitude(value), Math<F>::splat(448)));
}

template <class F>
MOESAIC_HOST_DEVICE F decode_e4m3(typename Math<F>::Bits code) {
  using Bits = typename Math<F>::Bits;
  const Bits size = code & 0x7fU;
  const F value = size == 0x7fU ? Math<F>::splat(kNaN) : decode_magnitude<3, 7, F>(size);
  return bit_cast<F>(bit_cast<Bits>(value) | ((code & 0x80U) << 24));
}

MOESAIC_HOST_DEVICE float to_float(float value) { return value; }
MOESAIC_HOST_DEVICE float to_float(BFloat16 value) { return bit_cast<float>(uint32_t{value.bits} << 16); }
MOESAIC_HOST_DEVICE float to_float(Half value) {
#ifdef __CUDA_ARCH__
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
  return wide;
#else
  return decode_half<float>(value.bits);
#endif
}

template <class T>
MOESAIC_HOST_DEVICE T from_float(float value) {
  return value;
}
template <>
MOESAIC_HOST_DEVICE BFloat16 from_float<BFloat16>(float value) {
  return {static_cast<uint16_t>(encode_bfloat16(value))};
}
template <>
MOESAIC_HOST_DEVICE Half from_float<Half>(float value) {
  return {static_cast<uint16_t>(encode_half(value))};
}

// Calls `body` with a value of the C++ type of a floating dtype.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <class Body>
MOESAIC_HOST_DEVICE auto with_float_type(DType dtype, const Body& body) {
  if (dtype == DType::Float32) return body(float{});
  if (dtype == DType::BFloat16) return body(BFloat16{});
  return body(Half{});
}

MOESAIC_HOST_DEVICE float load_float(const void* data, DType dtype, int64_t index) {
  return with_float_type(
      dtype, [&](auto type) { return to_float(static_cast<const decltype(type)*>(data)[index]); });
}

MOESAIC_HOST_DEVICE void store_float(void* data, DType dtype, int64_t index, float value) {
  with_float_type(dtype, [&](auto type) {
    using T = decltype(type);
    static_cast<T*>(data)[index] = from_float<T>(value);
  });
}

// An unsigned key with the order of the floats. Both zeros get one key; a NaN's lies beyond an infinity's.
template <class F>
MOESAIC_HOST_DEVICE auto ordered_key(F value) {
  const auto bits = bit_cast<typename Math<F>::Bits>(value + 0.F);
  return bits ^ ((0U - (bits >> 31)) | 0x80000000U);
}

MOESAIC_HOST_DEVICE float key_value(uint32_t key) {
  return bit_cast<float>(key ^ (((key >> 31) - 1U) | 0x80000000U));
}

}  // namespace moesaic

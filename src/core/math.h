// Formulas written once for a host float, a device float and a SIMD vector of floats.
#pragma once

#include <cmath>

#include "core/portable.h"
#include "moesaic/core.h"

namespace moesaic {

// The primitives that differ between those three. cpu/simd.h adds the vector's.
template <class F>
struct Math;

template <>
struct Math<float> {
  using Bits = uint32_t;

  static MOESAIC_HOST_DEVICE float splat(float value) { return value; }
#ifdef __CUDA_ARCH__
  // One special-function instruction each, good to about 2^-22.
  static MOESAIC_HOST_DEVICE float exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
  }
  static MOESAIC_HOST_DEVICE float reciprocal(float x) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
  }
  static MOESAIC_HOST_DEVICE float sqrt(float x) {
    asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
  }
  static MOESAIC_HOST_DEVICE float fma(float a, float b, float c) { return fmaf(a, b, c); }
#else
  static MOESAIC_HOST_DEVICE float exp2(float x) { return std::exp2(x); }
  static MOESAIC_HOST_DEVICE float reciprocal(float x) { return 1 / x; }
  static MOESAIC_HOST_DEVICE float sqrt(float x) { return std::sqrt(x); }
  static MOESAIC_HOST_DEVICE float fma(float a, float b, float c) { return a * b + c; }
#endif
};

template <class F>
MOESAIC_HOST_DEVICE F magnitude(F x) {
#ifdef __CUDA_ARCH__
  return fabsf(x);
#else
  return bit_cast<F>(bit_cast<typename Math<F>::Bits>(x) & 0x7fffffffU);
#endif
}

template <class F>
MOESAIC_HOST_DEVICE F exponential(F x) {
  return Math<F>::exp2(x * kLog2E);
}

template <class F>
MOESAIC_HOST_DEVICE F sigmoid(F x) {
  return Math<F>::reciprocal(1.F + Math<F>::exp2(x * -kLog2E));
}

// log(1 + e) is 2 atanh(e / (2 + e)), whose series keeps its relative accuracy as e goes to 0.
template <class F>
MOESAIC_HOST_DEVICE F softplus(F x) {
  using M = Math<F>;
  const F e = M::exp2(magnitude(x) * -kLog2E);
  const F s = e * M::reciprocal(2.F + e);
  F series = M::splat(2.F / 13);
  MOESAIC_UNROLL
  for (int odd = 11; odd > 0; odd -= 2)
    series = M::fma(series, s * s, M::splat(2.F / static_cast<float>(odd)));
  return M::fma(series, s, larger(x, M::splat(0)));
}

}  // namespace moesaic

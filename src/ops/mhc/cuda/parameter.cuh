// Loads from a parameter whose dtype is known only at run time. A load and its widening are separate steps,
// because widening waits for the load, and other loads should be under way by then.
#pragma once

#include "ops/mhc/cuda/streams.cuh"

namespace moesaic::gpu {

__device__ __forceinline__ const char* address_of(const MhcParameter& parameter, int index) {
  return static_cast<const char*>(parameter.data) + index * (parameter.dtype == DType::Float32 ? 4 : 2);
}

struct ParameterValue {
  uint32_t bits = 0;

  static __device__ __forceinline__ ParameterValue load(const MhcParameter& parameter, int index) {
    if (parameter.dtype == DType::Float32) return {static_cast<const uint32_t*>(parameter.data)[index]};
    return {static_cast<const uint16_t*>(parameter.data)[index]};
  }
  __device__ __forceinline__ float widened(DType dtype) const {
    return with_float_type(dtype, [&](auto type) { return Vector<decltype(type), 1>{{bits}}[0]; });
  }
};

// 8 columns of a row of H.
struct ParameterVector {
  Vector<float> bits = {};  // a 16-bit dtype fills the first half

  template <class Ops>
  static __device__ __forceinline__ ParameterVector load(const MhcShape& shape, const MhcParameter& parameter,
                                                         int column) {
    if (parameter.dtype == DType::Float32) return {Ops::load(shape, parameter.floats(), column)};
    const Vector<Half> narrow = Ops::load(shape, static_cast<const Half*>(parameter.data), column);
    return {{{narrow.words[0], narrow.words[1], narrow.words[2], narrow.words[3]}}};
  }
  __device__ __forceinline__ Vector<float> widened(DType dtype) const {
    if (dtype == DType::Float32) return bits;
    const auto from = [&](auto type) {
      return Vector<float>::generate(
          [&](int e) { return unpack_half<decltype(type)>(bits.words[e / 2], e % 2); });
    };
    return dtype == DType::BFloat16 ? from(BFloat16{}) : from(Half{});
  }
};

}  // namespace moesaic::gpu

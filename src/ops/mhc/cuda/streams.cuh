// Arithmetic on a token's streams, 8 columns to a lane, which all hyper-connection kernels share. It is
// specialized for N streams of whole vectors. With N = 0 it takes any number of streams and any width.
#pragma once

#include "cuda/reduce.cuh"
#include "cuda/runtime/launch.cuh"
#include "cuda/vector.cuh"
#include "ops/mhc/cuda/launchers.h"

namespace moesaic::gpu {

template <class Element, int N>
struct StreamOps {
  using T = Element;
  static constexpr int kStreams = N;
  static constexpr int kMax = StreamCount<N>::kMax;
  using Vectors = Vector<T>[kMax];

  static __device__ __forceinline__ int streams(const MhcShape& shape) {
    return StreamCount<N>{shape.streams}();
  }

  // Unrolled to the most streams, so that arrays indexed by the stream stay in registers.
  template <class Body>
  static __device__ __forceinline__ void each_stream(const MhcShape& shape, const Body& body) {
#pragma unroll
    for (int i = 0; i < kMax; ++i) {
      if (i < streams(shape)) body(i);
    }
  }

  template <class U>
  static __device__ __forceinline__ Vector<U> load(const MhcShape& shape, const U* row, int column) {
    return N > 0 ? Vector<U>::load(row + column)
                 : Vector<U>::load(row + column, shape.hidden - column, shape.has_whole_vectors());
  }
  template <class U>
  static __device__ __forceinline__ void store(const MhcShape& shape, U* row, int column,
                                               const Vector<U>& values) {
    N > 0 ? values.store(row + column)
          : values.store(row + column, shape.hidden - column, shape.has_whole_vectors());
  }
  static __device__ __forceinline__ void load_streams(const MhcShape& shape, const T* first, int64_t stride,
                                                      int column, Vectors& streams) {
    each_stream(shape, [&](int i) { streams[i] = load(shape, first + i * stride, column); });
  }

  // start(e) + the sum over the streams of weight(i) * streams[i][e], rounded once.
  template <int kWidth, class Start, class Weight>
  static __device__ __forceinline__ Vector<T, kWidth> blend(const MhcShape& shape, const Start& start,
                                                            const Vector<T, kWidth>* streams,
                                                            const Weight& weight) {
    float sums[kWidth];
#pragma unroll
    for (int e = 0; e < kWidth; ++e) sums[e] = start(e);
    each_stream(shape, [&](int i) {
      const float w = weight(i);
#pragma unroll
      for (int e = 0; e < kWidth; ++e) sums[e] = fmaf(w, streams[i][e], sums[e]);
    });
    return Vector<T, kWidth>::generate([&](int e) { return sums[e]; });
  }

  template <int kWidth>
  static __device__ __forceinline__ Vector<T, kWidth> collapse(const MhcShape& shape,
                                                               const Vector<T, kWidth>* streams,
                                                               const float* weights) {
    return blend(
        shape, [](int) { return 0.F; }, streams, [&](int i) { return weights[i]; });
  }

  // One stream of the new residual. Fused and unfused kernels both call this, which is why their bits agree.
  template <int kWidth>
  static __device__ __forceinline__ Vector<T, kWidth> mix(const MhcShape& shape, const Vector<T, kWidth>& x,
                                                          const Vector<T, kWidth>* streams, const float* post,
                                                          const float* comb, int target) {
    const float weight = post[target];
    return blend(
        shape, [&](int e) { return weight * x[e]; }, streams,
        [&](int i) { return comb[i * StreamOps::streams(shape) + target]; });
  }
};

// Calls `body(element type)` for a shape that `uses_16_bit_mma`.
template <class Body>
void with_16_bit_type(const MhcShape& shape, const Body& body) {
  shape.dtype == DType::BFloat16 ? body(BFloat16{}) : body(Half{});
}

template <class Body>
void with_stream_ops(const MhcShape& shape, const Body& body) {
  with_float_type(shape.dtype, [&](auto type) {
    using T = decltype(type);
    switch (specialized_streams(shape)) {
      case 2:
        return body(StreamOps<T, 2>{});
      case 4:
        return body(StreamOps<T, 4>{});
      case 8:
        return body(StreamOps<T, 8>{});
      default:
        return body(StreamOps<T, 0>{});
    }
  });
}

// Whether this lane should prefetch, of a warp whose lanes hold consecutive vectors. One for each cache line
// is enough, and each costs a request.
template <class T>
__device__ __forceinline__ bool starts_line() {
  return lane_id() % (128 / sizeof(Vector<T>)) == 0;
}

template <class A, class B>
__device__ __forceinline__ float dot(const A& a, const B& b, float sum) {
#pragma unroll
  for (int e = 0; e < 8; ++e) sum = fmaf(a[e], b[e], sum);
  return sum;
}

// The fixed order of a token's sum over the slices: slice s is added to part s % kSumParts, in rising order
// of s, and then the parts are added as here.
inline constexpr int kSumParts = 4;
template <class Part>
__device__ __forceinline__ float add_parts(const Part& part) {
  return (part(0) + part(1)) + (part(2) + part(3));
}

// The norm's sum of squares over the 256 columns that a warp holds.
template <class T>
__device__ __forceinline__ float slice_squares(const Vector<T>& values, bool present) {
  const float squares = dot(values, values, 0);
  return reduce_lanes(present ? squares : 0, Sum{});
}

template <class T>
__device__ __forceinline__ Vector<T> normalized(const Vector<T>& values, float inverse,
                                                const Vector<float>& weights) {
  return Vector<T>::generate([&](int e) { return values[e] * inverse * weights[e]; });
}

// The mixing coefficients of one token with four streams. Copied whole, they take five loads and stay in
// registers.
struct alignas(16) Coefficients {
  static constexpr int kVectors = 5;  // of 16 bytes
  float comb[16];
  float post[4];

  static __device__ __forceinline__ const float* vector(const MhcPostProblem& update, int64_t token, int i) {
    return i < 4 ? update.comb + token * 16 + i * 4 : update.post + token * 4;
  }
};

// The power of two that brings a magnitude to [2^14, 2^15), near the top of float16's range.
struct HalfScale {
  float factor;

  static __device__ __forceinline__ HalfScale of(float peak) {
    const int exponent = max((__float_as_int(peak) >> 23) - 14, 1);  // biased, and that of a normal number
    return {__int_as_float((254 - exponent) << 23)};
  }
  __device__ __forceinline__ float inverse() const {
    return __int_as_float((254 << 23) - __float_as_int(factor));
  }
};

// Two floats as the sum of two pairs of a 16-bit type, for the tensor cores. In bfloat16 that keeps 16 bits.
// In float16 it keeps 22, of values within its range.
template <class T>
struct SplitPair {
  uint32_t high;
  uint32_t low;

  __device__ __forceinline__ SplitPair(float a, float b)
      : high(pack_pair<T>(a, b)),
        low(pack_pair<T>(a - unpack_half<T>(high, 0), b - unpack_half<T>(high, 1))) {}
};

}  // namespace moesaic::gpu

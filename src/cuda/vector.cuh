// Runs of consecutive elements that move in 16-byte accesses where alignment allows.
#pragma once

#include <type_traits>

#include "core/formats.h"

namespace moesaic::gpu {

// Two floats, rounded into one word of a 16-bit type.
template <class T>
__device__ __forceinline__ uint32_t pack_pair(float low, float high) {
  uint32_t word;
  if constexpr (std::is_same_v<T, BFloat16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  }
  return word;
}

template <class T>
__device__ __forceinline__ float unpack_half(uint32_t word, int half) {
  if constexpr (std::is_same_v<T, BFloat16>)
    return __uint_as_float(half == 0 ? word << 16 : word & 0xffff0000U);
  return to_float(Half{static_cast<uint16_t>(half == 0 ? word : word >> 16)});
}

// N elements as they lie in memory. Index it with constants only, or it leaves the registers.
template <class T, int N = 8>
struct Vector {
  static constexpr int kBytes = N * sizeof(T);
  static constexpr int kWords = (kBytes + 3) / 4;
  static constexpr int kAccessBytes = kBytes % 16 == 0 ? 16 : kBytes % 8 == 0 ? 8 : kBytes % 4 == 0 ? 4 : 0;
  using Access =
      std::conditional_t<kAccessBytes == 16, uint4, std::conditional_t<kAccessBytes == 8, uint2, uint32_t>>;
  using Element =
      std::conditional_t<sizeof(T) == 4, uint32_t, std::conditional_t<sizeof(T) == 2, uint16_t, uint8_t>>;
  static constexpr int kPerWord = 4 / sizeof(T);

  alignas(Access) uint32_t words[kWords];

  __device__ __forceinline__ float operator[](int i) const {
    if constexpr (sizeof(T) == 4) return __uint_as_float(words[i]);
    return unpack_half<T>(words[i / 2], i % 2);
  }

  // Rounds `value(0)` to `value(N - 1)`.
  template <class Value>
  static __device__ __forceinline__ Vector generate(const Value& value) {
    Vector vector;
#pragma unroll
    for (int w = 0; w < kWords; ++w) {
      if constexpr (sizeof(T) == 4) {
        vector.words[w] = __float_as_uint(value(w));
      } else {
        const float low = value(2 * w);
        vector.words[w] = pack_pair<T>(low, 2 * w + 1 < N ? value(2 * w + 1) : 0.F);
      }
    }
    return vector;
  }

  // `from` must be aligned.
  static __device__ __forceinline__ Vector load(const T* from) {
    Vector vector;
#pragma unroll
    for (int i = 0; i < kBytes / sizeof(Access); ++i) {
      reinterpret_cast<Access*>(vector.words)[i] = reinterpret_cast<const Access*>(from)[i];
    }
    return vector;
  }

  // The first `count` elements, and zeros after them.
  static __device__ __forceinline__ Vector load(const T* from, int64_t count, bool aligned) {
    if (kAccessBytes != 0 && aligned && count >= N) return load(from);
    const int present = static_cast<int>(clamped<int64_t>(count, 0, N));
    Vector vector{};
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const uint32_t element = i < present ? reinterpret_cast<const Element*>(from)[i] : 0;
      vector.words[i / kPerWord] |= element << (i % kPerWord * 8 * sizeof(T));
    }
    return vector;
  }

  __device__ __forceinline__ void store(T* to) const {
#pragma unroll
    for (int i = 0; i < kBytes / sizeof(Access); ++i) {
      reinterpret_cast<Access*>(to)[i] = reinterpret_cast<const Access*>(words)[i];
    }
  }

  __device__ __forceinline__ void store(T* to, int64_t count, bool aligned) const {
    if (kAccessBytes != 0 && aligned && count >= N) return store(to);
    const int present = static_cast<int>(clamped<int64_t>(count, 0, N));
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (i < present)
        reinterpret_cast<Element*>(to)[i] = words[i / kPerWord] >> (i % kPerWord * 8 * sizeof(T));
    }
  }
};

// A kernel specialized for kAligned assumes whole, aligned vectors. That leaves no branch between its loads,
// so they are all in flight at once.
template <bool kAligned, int N = 8, class T>
__device__ __forceinline__ Vector<T, N> load_vector(const T* from, int64_t count) {
  return kAligned ? Vector<T, N>::load(from) : Vector<T, N>::load(from, count, false);
}

template <bool kAligned, class T, int N>
__device__ __forceinline__ void store_vector(T* to, const Vector<T, N>& vector, int64_t count) {
  kAligned ? vector.store(to) : vector.store(to, count, false);
}

// Calls `body(type, std::bool_constant<flag>)`, to pick one of a kernel's six specializations.
template <class Body>
void with_float_type_and_flag(DType dtype, bool flag, const Body& body) {
  with_float_type(dtype,
                  [&](auto type) { flag ? body(type, std::true_type{}) : body(type, std::false_type{}); });
}

// Threads for a block that walks one row in vectors of 8: enough for short rows, and a whole number of warps.
inline int threads_for_row(int64_t width, int most = 256) {
  const int64_t vectors = larger<int64_t>(ceil_div(width, 8), 1);
  return static_cast<int>(round_up(ceil_div(vectors, ceil_div(vectors, most)), 32));
}

}  // namespace moesaic::gpu

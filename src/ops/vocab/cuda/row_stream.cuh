// A block's walk over a row of any length and alignment, in 16-byte vectors.
#pragma once

#include "cuda/ptx/memory.cuh"
#include "cuda/reduce.cuh"
#include "cuda/vector.cuh"
#include "ops/vocab/pass.h"

namespace moesaic::gpu {

// The elementwise maximum of two words of logits. NaN wins.
template <class T>
__device__ __forceinline__ uint32_t max_packed(uint32_t a, uint32_t b) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    asm("max.NaN.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  } else if constexpr (std::is_same_v<T, Half>) {
    asm("max.NaN.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  } else {
    a = __float_as_uint(MaxKeepingNaN{}(__uint_as_float(a), __uint_as_float(b)));
  }
  return a;
}

// The elementwise minimum, which ignores NaN.
template <class T>
__device__ __forceinline__ uint32_t min_packed(uint32_t a, uint32_t b) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    asm("min.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  } else if constexpr (std::is_same_v<T, Half>) {
    asm("min.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  } else {
    a = __float_as_uint(fminf(__uint_as_float(a), __uint_as_float(b)));
  }
  return a;
}

// Multiplying by 1 and adding 0 turns -0 into 0 in both halves of a word, and changes no other number.
template <class T>
__device__ __forceinline__ uint32_t without_negative_zeros(uint32_t pair) {
  if constexpr (std::is_same_v<T, BFloat16>)
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(0x3f803f80U), "r"(0U));
  if constexpr (std::is_same_v<T, Half>)
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(0x3c003c00U), "r"(0U));
  return pair;
}

template <class T>
struct RowStream {
  static constexpr int kWidth = 16 / sizeof(T);
  using Vector128 = Vector<T, kWidth>;

  const T* row;
  int columns;
  int head;  // columns before the first aligned vector
  int vectors;
  int origin = 0;  // where the walk starts, and which way it goes
  int direction = 1;

  __device__ __forceinline__ RowStream(const T* first, int count)
      : row(first),
        columns(count),
        head(min(count, static_cast<int>((0 - reinterpret_cast<uint64_t>(first)) % 16 / sizeof(T)))),
        vectors((count - head) / kWidth) {
    __builtin_assume(__isGlobal(row));
  }

  __device__ __forceinline__ RowStream reversed() const {
    RowStream stream = *this;
    stream.origin = vectors - 1;
    stream.direction = -1;
    return stream;
  }

  // The logits do not change, but ptxas moves a weak load down into the branch that uses it, behind the wait
  // for the load before. It leaves a relaxed one in place.
  __device__ __forceinline__ Vector128 vector(int index) const {
    const auto* address = reinterpret_cast<const Vector128*>(row + head) + (origin + direction * index);
    Vector128 loaded;
    uint32_t(&words)[4] = loaded.words;
    asm volatile("ld.relaxed.cta.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "l"(address));
    return loaded;
  }

  // A block's walk waits for memory once for each round of loads, which is most of its time on a short row.
  // After this, the first rounds wait only for L2.
  __device__ __forceinline__ void prefetch_start() const {
    constexpr int kBytes = 64 << 10;
    constexpr int kLineBytes = 128;
    const int end = min(16 * vectors, kBytes);
#pragma unroll 1
    for (int offset = threadIdx.x * kLineBytes; offset < end; offset += blockDim.x * kLineBytes)
      prefetch_to_l2(reinterpret_cast<const char*>(row + head) + offset);
  }

  // Calls `visit(loaded, index)` for vectors [begin, end), with kInFlight loads a thread under way at once.
  template <int kInFlight = 4, class Visit>
  __device__ __forceinline__ void for_each_vector(int begin, int end, const Visit& visit) const {
    const int step = blockDim.x;
    for (int first = begin + threadIdx.x; first < end; first += kInFlight * step) {
      // Past the end, the last vector is read again. A conditional load would tie up its registers for the
      // whole loop.
      Vector128 loaded[kInFlight];
#pragma unroll
      for (int j = 0; j < kInFlight; ++j) loaded[j] = vector(min(first + j * step, end - 1));
#pragma unroll
      for (int j = 0; j < kInFlight; ++j) {
        if (j == 0 || first + j * step < end) visit(loaded[j], first + j * step);
      }
    }
  }

  // Calls `visit(column)` for the columns on either side of the vectors.
  template <class Visit>
  __device__ __forceinline__ void for_each_leftover(const Visit& visit) const {
    const int column = threadIdx.x < head ? threadIdx.x : threadIdx.x + vectors * kWidth;
    if (column < columns) visit(column);
  }

  // Calls `visit(logit, key)` for every column, in no particular order.
  template <int kInFlight = 4, class Visit>
  __device__ __forceinline__ void for_each(const Visit& visit) const {
    for_each_vector<kInFlight>(0, vectors, [&](const Vector128& loaded, int) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) visit(loaded[i], key_in(loaded, i));
    });
    for_each_leftover([&](int column) { visit(to_float(row[column]), KeyFormat::of(row[column])); });
  }

  // The vector's largest logit, or NaN if it holds one.
  static __device__ __forceinline__ float largest_in(const Vector128& loaded) {
    const uint32_t(&words)[4] = loaded.words;
    const uint32_t word = max_packed<T>(max_packed<T>(words[0], words[1]), max_packed<T>(words[2], words[3]));
    if constexpr (sizeof(T) == 4) {
      return __uint_as_float(word);
    } else {
      return MaxKeepingNaN{}(unpack_half<T>(word, 0), unpack_half<T>(word, 1));
    }
  }
  static __device__ __forceinline__ uint32_t key_in(const Vector128& loaded, int i) {
    if constexpr (sizeof(T) == 4) return KeyFormat::of(loaded[i]);
    // KeyFormat::of_short for a pair.
    uint32_t pair = without_negative_zeros<T>(loaded.words[i / 2]);
    uint32_t signs;
    asm("prmt.b32 %0, %1, 0, 0xbb99;" : "=r"(signs) : "r"(pair));
    pair ^= signs | 0x80008000U;
    return i % 2 == 0 ? pair & 0xffffU : pair >> 16;
  }
};

// A float's key, with every NaN the largest.
__device__ __forceinline__ uint32_t key_keeping_nan(float value) {
  return value != value ? ~0U : ordered_key(value);
}

// The block's largest value, or NaN if any is NaN.
__device__ __forceinline__ float block_top(float value) {
  return key_value(reduce_block(key_keeping_nan(value), Max{}));
}

// Every lane gets the warp's sum. The hardware adds 32-bit values in one step, so a mass goes in three
// pieces.
__device__ __forceinline__ uint32_t warp_sum(uint32_t value) { return reduce_lanes(value, Sum{}); }
__device__ __forceinline__ uint64_t warp_sum(uint64_t value) {
  uint64_t sum = 0;
#pragma unroll
  for (int shift = 0; shift < 64; shift += 24)
    sum += uint64_t{warp_sum(static_cast<uint32_t>(value >> shift) & 0xffffffU)} << shift;
  return sum;
}

}  // namespace moesaic::gpu

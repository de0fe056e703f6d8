// Reading operands of any dtype and alignment, and writing results, for the kernels that have no TMA.
#pragma once

#include "cuda/vector.cuh"
#include "ops/gemm/cuda/scheduler.cuh"

namespace moesaic::gpu {

// The two e4m3 codes in the low half of a word, exactly.
__device__ __forceinline__ float2 decode_e4m3_pair(uint32_t codes) {
#if __CUDA_ARCH__ >= 890
  uint32_t pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(static_cast<uint16_t>(codes)));
  return {unpack_half<Half>(pair, 0), unpack_half<Half>(pair, 1)};
#else
  return {decode_e4m3<float>(codes & 0xff), decode_e4m3<float>(codes >> 8 & 0xff)};
#endif
}

template <class T, int N>
__device__ __forceinline__ Vector<T, N> widen_codes(const Vector<uint8_t, N>& codes, float scale) {
  return Vector<T, N>::generate([&](int i) {
    const float2 pair = decode_e4m3_pair(codes.words[i / 4] >> (i / 2 % 2 * 16));
    return (i % 2 == 0 ? pair.x : pair.y) * scale;
  });
}

// Adds the bias to a tile's sums, which lie in shared memory as [n][kPitch], and writes them.
template <int kM, int kPitch>
__device__ __forceinline__ void store_tile(const Product& product, const Tile& tile, const float* sums) {
  constexpr int kVector = kM < 8 ? 4 : 8;
  constexpr int kPerRow = kM / kVector;
  const int column = threadIdx.x % kPerRow * kVector;
  const int count = product.m - tile.m - column;
  if (count <= 0) return;
  const bool aligned = product.m % 8 == 0 && reinterpret_cast<uintptr_t>(product.out.data) % 16 == 0;
  const auto bias = Vector<float, kVector>::generate(
      [&](int i) { return product.bias_of(tile.group, tile.m + column + min(i, count - 1)); });
  with_float_type(product.out.dtype, [&]<class T>(T) {
#pragma unroll 1
    for (int n = threadIdx.x / kPerRow; n < tile.n.count; n += blockDim.x / kPerRow) {
      const auto own = Vector<float, kVector>::load(sums + n * kPitch + column);
      T* row = static_cast<T*>(product.out.data) + product.out_row(tile.group, tile.n.first + n) * product.m;
      Vector<T, kVector>::generate([&](int i) {
        return own[i] + bias[i];
      }).store(row + tile.m + column, count, aligned);
    }
  });
}

}  // namespace moesaic::gpu

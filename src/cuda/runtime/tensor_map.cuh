// Tensor maps, from which TMA loads boxes of 128-byte rows into shared memory with the 128-byte swizzle. What
// lies outside the tensor is not read, and arrives as zeros. Addresses and strides are multiples of 16 bytes.
#pragma once

#include <cuda.h>

#include "core/formats.h"

namespace moesaic::gpu {

// Strides are in bytes.
struct MatrixStack {
  const void* data;
  DType dtype;
  int64_t width;
  int64_t rows;
  int64_t stride;
  int64_t matrices = 1;
  int64_t matrix_stride = 0;
};

// A box's coordinates are its column, its row, its matrix and 0.
CUtensorMap tensor_map(const Context& context, const MatrixStack& stack, int box_rows);

// A map of one matrix, for boxes that end at a row of the kernel's choice. Its second dimension is a window
// of kRaggedWindow rows, at whose end a box is cut off. The third moves that window down by any number of
// rows, and the fourth moves it back by its own length, through an offset that wraps around 2^64.
CUtensorMap ragged_tensor_map(const Context& context, const MatrixStack& matrix, int box_rows);

inline constexpr int kRaggedWindow = 1 << 30;

// The coordinates, in such a map, of a box with the rows from `first` on, and zeros after `count` of them.
__device__ __forceinline__ int4 ragged_box(int column, int first, int count) {
  count = min(count, 256);
  return make_int4(column, kRaggedWindow - count, first + count, kRaggedWindow);
}

}  // namespace moesaic::gpu

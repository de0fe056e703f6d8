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

// A box's coordinates are its column, its row and its matrix.
CUtensorMap tensor_map(const Context& context, const MatrixStack& stack, int box_rows);

// A map of one matrix, for boxes that end at a row of the kernel's choice. It describes every window of
// `box_rows` rows, each by the row before which it ends. A box that starts inside a window is cut off at its
// end.
CUtensorMap ragged_tensor_map(const Context& context, const MatrixStack& matrix, int box_rows);

// The coordinates, in such a map, of a box whose first `count` rows are those from `first` on.
__device__ __forceinline__ int3 ragged_box(int column, int first, int count, int box_rows) {
  return {column, box_rows - count, first + count};
}

}  // namespace moesaic::gpu

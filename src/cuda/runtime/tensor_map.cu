#include "cuda/runtime/tensor_map.cuh"

#include <array>
#include <stdexcept>
#include <string>

#include "cuda/runtime/device_guard.cuh"

namespace moesaic::gpu {
namespace {

// The three dimensions after the columns.
using Outer = std::array<int64_t, 3>;

CUtensorMap encode(const Context& context, const MatrixStack& stack, Outer sizes, Outer strides,
                   int box_rows) {
  static const auto encode_tiled =
      driver_function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  const int bytes = size_of(stack.dtype);
  const auto wide = [](int64_t value) { return static_cast<cuuint64_t>(value); };
  const cuuint64_t all_sizes[] = {wide(stack.width), wide(sizes[0]), wide(sizes[1]), wide(sizes[2])};
  const cuuint64_t all_strides[] = {wide(strides[0]), wide(strides[1]), wide(strides[2])};
  const cuuint32_t box[] = {static_cast<cuuint32_t>(128 / bytes), static_cast<cuuint32_t>(box_rows), 1, 1};
  const cuuint32_t steps[] = {1, 1, 1, 1};
  const DeviceGuard guard(context.device.index);
  CUtensorMap map;
  const CUresult status = encode_tiled(
      &map, bytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16, 4,
      const_cast<void*>(stack.data), all_sizes, all_strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
      CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS)
    throw std::runtime_error("moesaic: CUDA refused a tensor map, with error " + std::to_string(status));
  return map;
}

}  // namespace

CUtensorMap tensor_map(const Context& context, const MatrixStack& stack, int box_rows) {
  return encode(context, stack, {stack.rows, stack.matrices, 1}, {stack.stride, stack.matrix_stride, 0},
                box_rows);
}

CUtensorMap ragged_tensor_map(const Context& context, const MatrixStack& matrix, int box_rows) {
  constexpr int64_t kWrap = int64_t{1} << 34;  // times kRaggedWindow, this is 2^64
  return encode(context, matrix, {kRaggedWindow, matrix.rows + 1, kRaggedWindow + 1},
                {matrix.stride, matrix.stride, kWrap - matrix.stride}, box_rows);
}

}  // namespace moesaic::gpu

#include <stdexcept>
#include <string>

#include "cuda/runtime/device_guard.cuh"
#include "cuda/runtime/tensor_map.cuh"

namespace moesaic::gpu {

CUtensorMap tensor_map(const Context& context, const MatrixStack& stack, int box_rows) {
  static const auto encode = driver_function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  const int bytes = size_of(stack.dtype);
  const auto wide = [](int64_t value) { return static_cast<cuuint64_t>(value); };
  const cuuint64_t sizes[] = {wide(stack.width), wide(stack.rows), wide(stack.matrices)};
  const cuuint64_t strides[] = {wide(stack.stride),
                                wide(stack.matrices > 1 ? stack.matrix_stride : stack.stride)};
  const cuuint32_t box[] = {static_cast<cuuint32_t>(128 / bytes), static_cast<cuuint32_t>(box_rows), 1};
  const cuuint32_t steps[] = {1, 1, 1};
  const DeviceGuard guard(context.device.index);
  CUtensorMap map;
  const CUresult status = encode(
      &map, bytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16, 3,
      const_cast<void*>(stack.data), sizes, strides, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
      CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS)
    throw std::runtime_error("moesaic: CUDA refused a tensor map, with error " + std::to_string(status));
  return map;
}

CUtensorMap ragged_tensor_map(const Context& context, const MatrixStack& matrix, int box_rows) {
  // The first windows start before the matrix, but no box reaches that part of them.
  const auto* start = static_cast<const char*>(matrix.data) - box_rows * matrix.stride;
  return tensor_map(
      context, {start, matrix.dtype, matrix.width, box_rows, matrix.stride, matrix.rows + 1, matrix.stride},
      box_rows);
}

}  // namespace moesaic::gpu

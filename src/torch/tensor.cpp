#include "torch/tensor.h"

#include <array>
#include <bit>
#include <cstring>

#include "core/describe.h"
#include "core/layout.h"
#include "cuda/runtime/device.h"

namespace moesaic::torch {
namespace {

// PyTorch's numbers, in the order of DType.
const auto& named_dtypes() {
  const Abi& a = abi();
  static const std::array dtypes = {
      a.aoti_torch_dtype_float32(), a.aoti_torch_dtype_float16(),       a.aoti_torch_dtype_bfloat16(),
      a.aoti_torch_dtype_float64(), a.aoti_torch_dtype_float8_e4m3fn(), a.aoti_torch_dtype_int8(),
      a.aoti_torch_dtype_uint8(),   a.aoti_torch_dtype_int16(),         a.aoti_torch_dtype_uint16(),
      a.aoti_torch_dtype_int32(),   a.aoti_torch_dtype_uint32(),        a.aoti_torch_dtype_int64(),
      a.aoti_torch_dtype_bool()};
  static_assert(dtypes.size() == static_cast<size_t>(DType::Opaque1));
  return dtypes;
}

DType dtype_of(int32_t dtype) {
  const auto& named = named_dtypes();
  for (size_t i = 0; i < named.size(); ++i) {
    if (named[i] == dtype) return static_cast<DType>(i);
  }
  return static_cast<DType>(static_cast<int>(DType::Opaque1) +
                            std::countr_zero(abi().aoti_torch_dtype_element_size(dtype)));
}

Device device_of(AtenTensorHandle handle) {
  const Abi& a = abi();
  int32_t type = 0;
  int32_t index = 0;
  check(a.aoti_torch_get_device_type(handle, &type) | a.aoti_torch_get_device_index(handle, &index),
        "tell a tensor's device");
  if (type == a.aoti_torch_device_type_cpu()) return Device::cpu();
  if (type != a.aoti_torch_device_type_cuda()) throw std::invalid_argument(" must be on the CPU or on CUDA");
  // ROCm's PyTorch calls its devices CUDA too.
  if (a.aoti_torch_get_current_cuda_stream == nullptr)
    throw std::invalid_argument(
        " is on a GPU that this PyTorch does not drive through CUDA. moesaic has no ROCm kernels");
  return Device::cuda(index);
}

int64_t padded_bytes(const View& view) {
  int64_t bytes = span_bytes(view);
  for (int axis = 0; axis < view.shape.rank() && bytes > 0; ++axis)
    bytes = larger(bytes, view.shape[axis] * view.strides[axis] * size_of(view.dtype));
  return bytes;
}

// The words are those of PyTorch's own errors, by which batch-size finders know them.
[[noreturn]] void throw_out_of_memory(const View& layout) {
  const bool on_cuda = layout.device.kind == Device::Kind::Cuda;
  throw std::runtime_error(
      std::string("moesaic: ") +
      (on_cuda ? "CUDA out of memory." : "out of memory. DefaultCPUAllocator: can't allocate memory.") +
      " Tried to allocate " + describe(layout.shape) + " of " + describe(layout.dtype) + " on " +
      describe(layout.device));
}

}  // namespace

Inspected inspect(const Tensor& tensor, bool written) {
  const Abi& a = abi();
  AtenTensorHandle handle = tensor.get();
  int64_t rank = 0;
  int64_t* sizes = nullptr;
  int64_t* strides = nullptr;
  int64_t offset = 0;
  int64_t storage_bytes = 0;
  int32_t dtype = 0;
  check(a.aoti_torch_get_dim(handle, &rank) | a.aoti_torch_get_sizes(handle, &sizes) |
            a.aoti_torch_get_strides(handle, &strides) | a.aoti_torch_get_dtype(handle, &dtype) |
            a.aoti_torch_get_storage_offset(handle, &offset) |
            a.aoti_torch_get_storage_size(handle, &storage_bytes),
        "describe a tensor as strided memory");
  if (rank > kMaxRank)
    throw std::invalid_argument(" must have at most " + describe(kMaxRank) + " dimensions, got " +
                                describe(rank));
  Inspected result{{nullptr,
                    dtype_of(dtype),
                    device_of(handle),
                    {sizes, static_cast<size_t>(rank)},
                    {strides, static_cast<size_t>(rank)}},
                   dtype};
  View& view = result.view;
  const int64_t available = storage_bytes - offset * size_of(view.dtype);
  if (const int64_t needed = span_bytes(view); needed > 0 && needed > available) {
    throw std::invalid_argument(" must lie within its storage, which has been freed or cut to " +
                                describe(storage_bytes) + " bytes");
  }
  // Memory behind the last element is the tensor's own only if the storage ends with it.
  result.padded = written && padded_bytes(view) == available;
  check(written ? a.torch_get_mutable_data_ptr(handle, &view.data)
                : a.torch_get_const_data_ptr(handle, const_cast<const void**>(&view.data)),
        "give a tensor's memory");
  return result;
}

void* allocate(const View& layout, int32_t opaque_dtype, Tensor& into) {
  const Abi& a = abi();
  const int32_t device = layout.device.kind == Device::Kind::Cuda ? a.aoti_torch_device_type_cuda()
                                                                  : a.aoti_torch_device_type_cpu();
  const int32_t dtype =
      layout.dtype < DType::Opaque1 ? named_dtypes()[static_cast<size_t>(layout.dtype)] : opaque_dtype;
  AtenTensorHandle handle = nullptr;
  const auto empty = [&](const Dims& shape, const Dims& strides) {
    if (a.aoti_torch_empty_strided(shape.rank(), shape.data(), strides.data(), dtype, device,
                                   layout.device.index, &handle) != 0)
      throw_out_of_memory(layout);
    into.reset(handle);
  };
  if (const int64_t bytes = padded_bytes(layout); bytes == span_bytes(layout)) {
    empty(layout.shape, layout.strides);
  } else {
    empty({bytes / size_of(layout.dtype)}, {1});
    check(a.aoti_torch__reinterpret_tensor(into.get(), layout.shape.rank(), layout.shape.data(),
                                           layout.strides.data(), 0, &handle),
          "lay out a tensor");
    into.reset(handle);
  }
  void* data = nullptr;
  check(a.torch_get_mutable_data_ptr(handle, &data), "give a tensor's memory");
  return data;
}

void poison([[maybe_unused]] const Context& context, void* data, const View& layout) {
  const auto bytes = static_cast<size_t>(padded_bytes(layout));
  const int value = layout.dtype <= DType::Float8E4M3 ? 0xff : 0x7f;
#ifdef MOESAIC_WITH_CUDA
  if (context.device.kind == Device::Kind::Cuda) return gpu::fill_bytes(context, data, bytes, value);
#endif
  if (bytes > 0) std::memset(data, value, bytes);
}

}  // namespace moesaic::torch

// The part of PyTorch's stable C ABI (2.10 and later) that the binding uses. It is looked up at load time, so
// the build needs no PyTorch and one binary serves every version.
#pragma once

#include <cstddef>
#include <cstdint>

namespace moesaic::torch {

using AOTITorchError = int32_t;
using AtenTensorHandle = struct AtenTensorOpaque*;
using TorchLibraryHandle = struct TorchLibraryOpaque*;
using StableListHandle = struct StableListOpaque*;
using StableIValue = uint64_t;
using ParallelFunc = void (*)(int64_t, int64_t, void*);
using BoxedFunction = void (*)(StableIValue*, uint64_t, uint64_t);

inline constexpr uint64_t kAbiVersion = (uint64_t{2} << 56) | (uint64_t{10} << 48);

// X(result, name, parameters...)
#define MOESAIC_TORCH_FUNCTIONS(X)                                                                       \
  X(AOTITorchError, aoti_torch_library_init_fragment, const char*, const char*, uint32_t,                \
    TorchLibraryHandle*)                                                                                 \
  X(AOTITorchError, aoti_torch_library_init_impl, const char*, const char*, const char*, uint32_t,       \
    TorchLibraryHandle*)                                                                                 \
  X(AOTITorchError, aoti_torch_library_def, TorchLibraryHandle, const char*)                             \
  X(AOTITorchError, torch_library_impl, TorchLibraryHandle, const char*, BoxedFunction, uint64_t)        \
  X(AOTITorchError, aoti_torch_empty_strided, int64_t, const int64_t*, const int64_t*, int32_t, int32_t, \
    int32_t, AtenTensorHandle*)                                                                          \
  X(AOTITorchError, aoti_torch_delete_tensor_object, AtenTensorHandle)                                   \
  X(AOTITorchError, aoti_torch__reinterpret_tensor, AtenTensorHandle, int64_t, const int64_t*,           \
    const int64_t*, int64_t, AtenTensorHandle*)                                                          \
  X(AOTITorchError, torch_get_const_data_ptr, AtenTensorHandle, const void**)                            \
  X(AOTITorchError, torch_get_mutable_data_ptr, AtenTensorHandle, void**)                                \
  X(AOTITorchError, aoti_torch_get_storage_size, AtenTensorHandle, int64_t*)                             \
  X(AOTITorchError, aoti_torch_get_storage_offset, AtenTensorHandle, int64_t*)                           \
  X(AOTITorchError, aoti_torch_get_dim, AtenTensorHandle, int64_t*)                                      \
  X(AOTITorchError, aoti_torch_get_sizes, AtenTensorHandle, int64_t**)                                   \
  X(AOTITorchError, aoti_torch_get_strides, AtenTensorHandle, int64_t**)                                 \
  X(AOTITorchError, aoti_torch_get_dtype, AtenTensorHandle, int32_t*)                                    \
  X(AOTITorchError, aoti_torch_get_device_type, AtenTensorHandle, int32_t*)                              \
  X(AOTITorchError, aoti_torch_get_device_index, AtenTensorHandle, int32_t*)                             \
  X(AOTITorchError, torch_list_size, StableListHandle, size_t*)                                          \
  X(AOTITorchError, torch_list_get_item, StableListHandle, size_t, StableIValue*)                        \
  X(AOTITorchError, torch_delete_list, StableListHandle)                                                 \
  X(AOTITorchError, torch_parallel_for, int64_t, int64_t, int64_t, ParallelFunc, void*)                  \
  X(AOTITorchError, torch_get_num_threads, uint32_t*)                                                    \
  X(size_t, aoti_torch_dtype_element_size, int32_t)                                                      \
  X(int32_t, aoti_torch_dtype_float32, void)                                                             \
  X(int32_t, aoti_torch_dtype_float16, void)                                                             \
  X(int32_t, aoti_torch_dtype_bfloat16, void)                                                            \
  X(int32_t, aoti_torch_dtype_float64, void)                                                             \
  X(int32_t, aoti_torch_dtype_float8_e4m3fn, void)                                                       \
  X(int32_t, aoti_torch_dtype_int8, void)                                                                \
  X(int32_t, aoti_torch_dtype_uint8, void)                                                               \
  X(int32_t, aoti_torch_dtype_int16, void)                                                               \
  X(int32_t, aoti_torch_dtype_uint16, void)                                                              \
  X(int32_t, aoti_torch_dtype_int32, void)                                                               \
  X(int32_t, aoti_torch_dtype_uint32, void)                                                              \
  X(int32_t, aoti_torch_dtype_int64, void)                                                               \
  X(int32_t, aoti_torch_dtype_bool, void)                                                                \
  X(int32_t, aoti_torch_device_type_cpu, void)                                                           \
  X(int32_t, aoti_torch_device_type_cuda, void)

// Only in builds of PyTorch with CUDA.
#define MOESAIC_TORCH_CUDA_FUNCTIONS(X) X(AOTITorchError, aoti_torch_get_current_cuda_stream, int32_t, void**)

struct Abi {
#define MOESAIC_DECLARE(result, name, ...) \
  result (*name)(__VA_ARGS__) = nullptr;  // NOLINT(bugprone-macro-parentheses)
  MOESAIC_TORCH_FUNCTIONS(MOESAIC_DECLARE)
  MOESAIC_TORCH_CUDA_FUNCTIONS(MOESAIC_DECLARE)
#undef MOESAIC_DECLARE
};

// Throws if PyTorch is not loaded, or too old.
const Abi& abi();
void check(AOTITorchError status, const char* what);

}  // namespace moesaic::torch

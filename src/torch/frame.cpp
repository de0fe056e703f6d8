#include "torch/frame.h"

#include <atomic>
#include <bit>
#include <cstring>

#include "core/formats.h"
#include "cuda/device.h"

namespace moesaic::torch {
namespace {

std::atomic<bool> poisoning = false;

// PyTorch's numbers, in the order of DType.
const std::array<int32_t, 11>& named_dtypes() {
  const Abi& a = abi();
  static const std::array<int32_t, 11> dtypes = {
      a.aoti_torch_dtype_float32(), a.aoti_torch_dtype_float16(),       a.aoti_torch_dtype_bfloat16(),
      a.aoti_torch_dtype_float64(), a.aoti_torch_dtype_float8_e4m3fn(), a.aoti_torch_dtype_int8(),
      a.aoti_torch_dtype_uint8(),   a.aoti_torch_dtype_int16(),         a.aoti_torch_dtype_int32(),
      a.aoti_torch_dtype_int64(),   a.aoti_torch_dtype_bool()};
  return dtypes;
}

DType dtype_of(int32_t dtype) {
  for (size_t i = 0; i < named_dtypes().size(); ++i) {
    if (named_dtypes()[i] == dtype) return static_cast<DType>(i);
  }
  return static_cast<DType>(static_cast<int>(DType::Opaque1) +
                            std::countr_zero(abi().aoti_torch_dtype_element_size(dtype)));
}

// NaN in floating types, and a huge positive number in the others.
void poison([[maybe_unused]] const Context& context, void* data, const View& layout) {
  if (layout.shape.product() == 0) return;
  int64_t elements = 1;
  for (int axis = 0; axis < layout.shape.rank(); ++axis)
    elements += (layout.shape[axis] - 1) * layout.strides[axis];
  const auto bytes = static_cast<size_t>(elements * size_of(layout.dtype));
  const int value = layout.dtype <= DType::Float8E4M3 ? 0xff : 0x7f;
#ifdef MOESAIC_WITH_CUDA
  if (context.device.kind == Device::Kind::Cuda) return cuda::fill_bytes(context, data, bytes, value);
#endif
  std::memset(data, value, bytes);
}

}  // namespace

void poison_allocations(bool on) { poisoning = on; }

std::optional<StableIValue> Frame::next_optional() {
  const std::unique_ptr<StableIValue> boxed(std::bit_cast<StableIValue*>(next()));
  return boxed ? std::optional(*boxed) : std::nullopt;
}

std::optional<View> Frame::optional_tensor() {
  const auto value = next_optional();
  return value ? std::optional(view_of(*value)) : std::nullopt;
}

std::optional<int64_t> Frame::optional_integer() {
  const auto value = next_optional();
  return value ? std::optional(static_cast<int64_t>(*value)) : std::nullopt;
}

double Frame::number() { return std::bit_cast<double>(next()); }

std::optional<double> Frame::optional_number() {
  const auto value = next_optional();
  return value ? std::optional(std::bit_cast<double>(*value)) : std::nullopt;
}

std::vector<View> Frame::tensors() {
  auto* list = std::bit_cast<StableListHandle>(next());
  size_t size = 0;
  abi().torch_list_size(list, &size);
  std::vector<View> views;
  views.reserve(size);
  for (size_t i = 0; i < size; ++i) {
    StableIValue item = 0;
    abi().torch_list_get_item(list, i, &item);
    views.push_back(view_of(item));
  }
  abi().torch_delete_list(list);
  return views;
}

View Frame::view_of(StableIValue value) {
  owned_.emplace_back(std::bit_cast<AtenTensorHandle>(value));
  try {
    return inspect(owned_.back().get());
  } catch (...) {
    failure_ = std::current_exception();
    return {};
  }
}

View Frame::inspect(AtenTensorHandle handle) {
  const Abi& a = abi();
  void* data = nullptr;
  int64_t rank = 0;
  int64_t* sizes = nullptr;
  int64_t* strides = nullptr;
  int32_t dtype = 0;
  int32_t device_type = 0;
  int32_t index = 0;
  check(a.aoti_torch_get_data_ptr(handle, &data) | a.aoti_torch_get_dim(handle, &rank) |
            a.aoti_torch_get_sizes(handle, &sizes) | a.aoti_torch_get_strides(handle, &strides) |
            a.aoti_torch_get_dtype(handle, &dtype) | a.aoti_torch_get_device_type(handle, &device_type) |
            a.aoti_torch_get_device_index(handle, &index),
        "describe a tensor as strided memory");
  const bool on_cuda = device_type == a.aoti_torch_device_type_cuda();
  if (!on_cuda && device_type != a.aoti_torch_device_type_cpu())
    throw std::invalid_argument("moesaic: tensors must be on the CPU or on CUDA");
  const Device device = on_cuda ? Device::cuda(index) : Device::cpu();
  if (first_dtype_ < 0) {
    first_dtype_ = dtype;
    context_.device = device;
  }
  return {data,
          dtype_of(dtype),
          device,
          {sizes, static_cast<size_t>(rank)},
          {strides, static_cast<size_t>(rank)}};
}

const Context& Frame::context() {
  if (failure_) std::rethrow_exception(failure_);
  context_.workspace = {.allocate = allocate_workspace, .state = this};
  if (context_.device.kind == Device::Kind::Cuda) {
    check(abi().aoti_torch_get_current_cuda_stream(context_.device.index, &context_.stream),
          "give the current stream");
    return context_;
  }
  uint32_t threads = 1;
  check(abi().torch_get_num_threads(&threads), "count its threads");
  context_.threads = static_cast<int>(threads);
  context_.parallel_for = [](int64_t count, Context::Body body, void* state) {
    check(abi().torch_parallel_for(0, count, 1, body, state), "run a parallel loop");
  };
  return context_;
}

void* Frame::allocate(const View& layout, Tensor& into) {
  const Abi& a = abi();
  const bool on_cuda = context_.device.kind == Device::Kind::Cuda;
  const int32_t dtype =
      layout.dtype < DType::Opaque1 ? named_dtypes()[static_cast<size_t>(layout.dtype)] : first_dtype_;
  AtenTensorHandle handle = nullptr;
  check(a.aoti_torch_empty_strided(layout.shape.rank(), layout.shape.data(), layout.strides.data(), dtype,
                                   on_cuda ? a.aoti_torch_device_type_cuda() : a.aoti_torch_device_type_cpu(),
                                   context_.device.index, &handle),
        "allocate a tensor: out of memory");
  into.reset(handle);
  void* data = nullptr;
  check(a.aoti_torch_get_data_ptr(handle, &data), "give a tensor's memory");
  if (poisoning) poison(context_, data, layout);
  return data;
}

void* Frame::allocate_output(void* result, const View& layout) {
  auto* into = static_cast<Result*>(result);
  return into->frame->allocate(layout, into->tensor);
}

// Freed when the op returns; PyTorch's allocator keeps it safe for what is still queued in this stream.
void* Frame::allocate_workspace(void* frame, size_t bytes) {
  auto* self = static_cast<Frame*>(frame);
  return self->allocate(View::dense(nullptr, DType::UInt8, {static_cast<int64_t>(bytes)}),
                        self->owned_.emplace_back());
}

void Frame::return_outputs() {
  StableListHandle list = nullptr;
  check(abi().torch_new_list_reserve_size(results_.size(), &list), "make a list");
  for (Result& result : results_) {
    if (result.tensor) abi().torch_list_push_back(list, std::bit_cast<StableIValue>(result.tensor.release()));
  }
  stack_[0] = std::bit_cast<StableIValue>(list);
}

}  // namespace moesaic::torch

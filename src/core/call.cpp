#include "core/call.h"

#include <cstdio>
#include <limits>
#include <stdexcept>

namespace moesaic {
namespace {

constexpr int64_t kScratchAlignment = 256;

// Dimensions merged wherever one stride continues another, innermost first. There is always at least one.
struct Levels {
  int count = 0;
  int64_t sizes[kMaxRank] = {1};
  int64_t strides[kMaxRank] = {};

  Levels(const View& view, int rank) {
    for (int axis = rank - 1; axis >= 0; --axis) {
      if (view.shape[axis] == 1) continue;
      if (count > 0 && view.strides[axis] == sizes[count - 1] * strides[count - 1]) {
        sizes[count - 1] *= view.shape[axis];
      } else {
        sizes[count] = view.shape[axis];
        strides[count++] = view.strides[axis];
      }
    }
    count = larger(count, 1);
  }
};

// A copy without a destination, which serves to visit a view's elements in row-major order.
CopyTask walk_of(const View& view) {
  const Levels levels(view, view.shape.rank());
  CopyTask walk{.source = static_cast<const char*>(view.data),
                .dtype = view.dtype,
                .rank = levels.count,
                .elements = view.shape.product()};
  for (int i = 0; i < levels.count; ++i) {
    walk.sizes[i] = levels.sizes[i];
    walk.strides[i] = levels.strides[i];
  }
  return walk;
}

bool has_strides(const View& view, const Dims& strides) {
  if (view.shape.product() == 0) return true;
  for (int axis = 0; axis < view.shape.rank(); ++axis) {
    if (view.shape[axis] > 1 && view.strides[axis] != strides[axis]) return false;
  }
  return true;
}

bool is_dense_and_aligned(const View& view) {
  return is_aligned(view.data) && has_strides(view, View::dense(nullptr, view.dtype, view.shape).strides);
}

bool is_readable(const View& view, int inner_rank, int alignment) {
  if (view.shape.product() == 0) return true;
  if (inner_rank > 0 && view.shape[-1] > 1 && view.strides[-1] != 1) return false;
  if (!is_aligned(view.data, alignment)) return false;
  for (int axis = 0; axis < view.shape.rank() - 1; ++axis) {
    if (view.shape[axis] > 1 && view.strides[axis] * size_of(view.dtype) % alignment != 0) return false;
  }
  return Call::addressable(view, inner_rank);
}

bool accepted(DType dtype, Accepts accepts) {
  switch (accepts) {
    case Accepts::Floating:
      return dtype == DType::Float32 || dtype == DType::Float16 || dtype == DType::BFloat16;
    case Accepts::Index:
      return dtype == DType::Int32 || dtype == DType::Int64;
    case Accepts::Real:
      return dtype <= DType::Bool && dtype != DType::Float8E4M3;
    default:
      return true;
  }
}

}  // namespace

std::string describe(DType dtype) {
  constexpr const char* kNames[] = {"float32", "float16", "bfloat16", "float64", "float8_e4m3fn", "int8",
                                    "uint8",   "int16",   "int32",    "int64",   "bool"};
  return dtype <= DType::Bool ? kNames[static_cast<int>(dtype)]
                              : "another dtype of " + describe(size_of(dtype)) + " bytes";
}

std::string describe(const Dims& dims) {
  std::string text = "[";
  for (int axis = 0; axis < dims.rank(); ++axis) text += (axis == 0 ? "" : ", ") + describe(dims[axis]);
  return text + "]";
}

std::string describe(Device device) {
  return device.kind == Device::Kind::Cpu ? "cpu" : "cuda:" + describe(device.index);
}

std::string describe(double number) {
  char text[32];
  return {text, static_cast<size_t>(std::snprintf(text, sizeof(text), "%g", number))};
}

Call::Call(const Context& context, const char* operation) : context_(context), operation_(operation) {
#ifndef MOESAIC_WITH_CUDA
  if (on_cuda()) fail("got a tensor on " + describe(context.device) + ", but " + cuda_unavailable_reason());
#endif
}

void Call::fail(const std::string& message) const {
  throw std::invalid_argument(operation_ + (": " + message));
}

void Call::check_range(int64_t value, const char* name, int64_t low, int64_t high) const {
  require(low <= value && value <= high, name, " must be from ", low, " to ", high, ", got ", value);
}

void Call::check(const View& view, const char* name, Accepts accepts) const {
  constexpr const char* kExpected[] = {"float32, float16 or bfloat16", "int32 or int64",
                                       "a bool, integer or floating tensor", "a tensor"};
  require(view.device == context_.device, name, " must be on ", context_.device, ", got ", view.device);
  require(accepted(view.dtype, accepts), name, " must be ", kExpected[static_cast<int>(accepts)], ", got ",
          view.dtype);
  bool well_formed = view.strides.rank() == view.shape.rank();
  for (int axis = 0; axis < view.shape.rank(); ++axis) well_formed = well_formed && view.shape[axis] >= 0;
  require(well_formed, name, " must have sizes of 0 or more and a stride for each, got shape ", view.shape,
          " and strides ", view.strides);
  require(view.data != nullptr || view.shape.product() == 0 || context_.workspace.measured != nullptr, name,
          " must point to memory, got a null pointer");
}

void Call::check_rank(const View& view, const char* name, Accepts accepts, int at_least) const {
  check(view, name, accepts);
  require(view.shape.rank() >= at_least, name, " must have at least ", at_least, " dimensions, got shape ",
          view.shape);
}

void Call::check(const View& view, const char* name, Accepts accepts, const Dims& shape) const {
  check(view, name, accepts);
  require(view.shape == shape, name, " must have shape ", shape, ", got ", view.shape);
}

void Call::check(const View& view, const char* name, DType dtype, const Dims& shape) const {
  check(view, name, Accepts::Anything, shape);
  require(view.dtype == dtype, name, " must be ", dtype, ", got ", view.dtype);
}

void Call::check_values(const View& view, const char* name, int64_t low, int64_t high) const {
  if (!can_read_values()) return;
  const CopyTask walk = walk_of(view);
  for (int64_t i = 0; i < walk.elements; ++i) {
    check_range(load_index(view.data, view.dtype, walk.source_offset(i)), name, low, high);
  }
}

int Call::experts_of(const View& logits) const {
  check_rank(logits, "logits", Accepts::Floating, 1);
  require(logits.shape[-1] >= 1 && logits.shape[-1] <= kMaxExperts, "logits must have from 1 to ",
          kMaxExperts, " experts in the last dimension, got shape ", logits.shape);
  return static_cast<int>(logits.shape[-1]);
}

View Call::readable(const View& view, int inner_rank, int alignment) {
  return is_readable(view, inner_rank, alignment) ? view : staged(view, view.dtype);
}

bool Call::addressable(const View& view, int inner_rank) {
  const Dims leading = view.shape.without_last(inner_rank);
  const int levels = Levels(view, leading.rank()).count;
  return levels == 1 || (levels <= 3 && leading.product() <= std::numeric_limits<uint32_t>::max());
}

Rows Call::rows_of(const View& view, int inner_rank) {
  const Levels levels(view, view.shape.rank() - inner_rank);
  const int64_t bytes = size_of(view.dtype);
  Rows rows{.data = static_cast<const char*>(view.data), .stride = levels.strides[0] * bytes};
  if (levels.count > 1 && view.shape.product() > 0) {
    for (int i = 0; i < 2; ++i) {
      rows.inner_sizes[i] = static_cast<uint32_t>(levels.sizes[i]);
      rows.outer_strides[i] = levels.strides[i + 1] * bytes;
    }
  }
  return rows;
}

const void* Call::dense(const View& view) {
  return is_dense_and_aligned(view) ? view.data : staged(view, view.dtype).data;
}

const float* Call::dense_floats(const View& view) {
  return static_cast<const float*>(view.dtype == DType::Float32 ? dense(view)
                                                                : staged(view, DType::Float32).data);
}

void* Call::output(const Output& output, const char* name, const View& layout) {
  require(static_cast<bool>(output), name, " must be given a place to go, got none");
  if (!output.view)
    return context_.workspace.measured != nullptr ? nullptr : output.allocate(output.state, layout);
  check(*output.view, name, layout.dtype, layout.shape);
  require(has_strides(*output.view, layout.strides), name, " must have strides ", layout.strides, ", got ",
          output.view->strides);
  return output.view->data;
}

void* Call::scratch_bytes(size_t bytes) {
  const Workspace& workspace = context_.workspace;
  if (bytes == 0) return nullptr;
  if (workspace.allocate != nullptr) return workspace.allocate(workspace.state, bytes);
  const size_t offset = used_;
  used_ += round_up(static_cast<int64_t>(bytes), kScratchAlignment);
  // The buffer may start anywhere, so it has to be one alignment step longer than what is used.
  const size_t needed = used_ + kScratchAlignment;
  if (workspace.measured != nullptr) {
    *workspace.measured = larger(*workspace.measured, needed);
    return nullptr;
  }
  require(needed <= workspace.bytes, "workspace must hold at least ", needed, " bytes, got ", workspace.bytes,
          " (ask workspace_bytes)");
  const int64_t padding = -reinterpret_cast<int64_t>(workspace.data) & (kScratchAlignment - 1);
  return static_cast<char*>(workspace.data) + padding + offset;
}

View Call::staged(const View& view, DType dtype) {
  CopyTask copy = walk_of(view);
  copy.destination = scratch<char>(copy.elements * size_of(dtype));
  copy.widen = dtype != view.dtype;
  if (copy.elements > 0) copies_.push_back(copy);
  return View::dense(copy.destination, dtype, view.shape, view.device);
}

bool Call::start() {
  if (context_.workspace.measured != nullptr) return false;
  for (const CopyTask& copy : copies_) run_task(context_, copy);
  copies_.clear();
  return true;
}

}  // namespace moesaic

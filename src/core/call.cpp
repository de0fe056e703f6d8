#include "core/call.h"

namespace moesaic {

Call::Call(const Context& context, const char* operation)
    : Checks(operation, context.device, context.workspace.measured != nullptr),
      context_(context),
      arena_(context.workspace) {
#ifndef MOESAIC_WITH_CUDA
  if (on_cuda()) require(false, "got a tensor on ", context.device, ", but ", cuda_unavailable_reason());
#endif
}

View Call::readable(const View& view, int inner_rank, int alignment) {
  return is_readable(view, inner_rank, alignment) ? view : staged(view, view.dtype);
}

View Call::indices(const View& view) {
  return view.dtype == DType::Int32 || view.dtype == DType::Int64 ? view : staged(view, DType::Int64);
}

Values Call::index_rows(const View& view) {
  const View wide = indices(view);
  return {rows(wide), wide.dtype};
}

Setting Call::setting(const PerToken& option, const char* name, Accepts accepts, const Dims& tokens,
                      double neutral) {
  if (!option.tensor) return {.scalar = option.scalar};
  check(*option.tensor, name, accepts);
  const std::optional<View> per_token = broadcast(*option.tensor, tokens);
  require(per_token.has_value(), name, " must have one element, or shape ", tokens,
          " with any size replaced by 1, got ", option.tensor->shape);
  return {values(*per_token), neutral, true};
}

const void* Call::dense(const View& view, DType dtype) {
  const bool in_place = view.dtype == dtype && is_aligned(view.data) &&
                        has_strides(view, View::dense(nullptr, dtype, view.shape).strides);
  return in_place ? view.data : staged(view, dtype).data;
}

void* Call::output(const Output& output, const char* name, const View& layout) {
  require(static_cast<bool>(output), name, " must be given a place to go, got none");
  if (!output.view) return is_measuring() ? nullptr : output.allocate(output.state, layout);
  check_written(*output.view, name, layout.dtype, layout.shape);
  require(has_strides(*output.view, layout.strides), name, " must have strides ", layout.strides, ", got ",
          output.view->strides);
  return output.view->data;
}

void* Call::scratch_bytes(int64_t bytes) {
  if (bytes == 0) return nullptr;
  require(arena_.has_room_for(bytes), "workspace must hold at least ", arena_.needed_for(bytes),
          " bytes, got ", context_.workspace.bytes, " (ask workspace_bytes)");
  void* block = arena_.take(bytes);
  if (context_.workspace.allocate == nullptr)
    check_written(View::dense(block, DType::UInt8, {bytes}, context_.device), "workspace", DType::UInt8,
                  {bytes});
  return block;
}

View Call::staged(const View& view, DType dtype) {
  CopyProblem copy = walk_of(view);
  copy.destination = scratch<char>(copy.elements * size_of(dtype));
  copy.destination_dtype = dtype;
  if (copy.elements > 0) copies_.push_back(copy);
  return View::dense(copy.destination, dtype, view.shape, view.device);
}

bool Call::start() {
  if (is_measuring()) return false;
  check_no_overlap();
  for (const CopyProblem& copy : copies_) run_on_backend(context_, copy);
  copies_.clear();
  return true;
}

}  // namespace moesaic

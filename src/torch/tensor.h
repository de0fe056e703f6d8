// PyTorch's tensors as the library's views, and new tensors for its results.
#pragma once

#include <memory>
#include <stdexcept>

#include "moesaic/core.h"
#include "torch/abi.h"

namespace moesaic::torch {

struct DeleteTensor {
  void operator()(AtenTensorHandle handle) const { abi().aoti_torch_delete_tensor_object(handle); }
};
using Tensor = std::unique_ptr<AtenTensorOpaque, DeleteTensor>;

struct Inspected {
  View view;
  int32_t dtype;  // PyTorch's number for it
  bool padded;    // see Output::padded
};

// Reading does not copy a copy-on-write tensor, so `written` must be true to write through the view. Throws
// std::invalid_argument with a message that lacks only the argument's name at its front.
Inspected inspect(const Tensor& tensor, bool written);

// Makes `into` a tensor with that layout, padded to the end of its largest stride, and returns its memory.
// `opaque_dtype` stands in if the layout's dtype is opaque.
void* allocate(const View& layout, int32_t opaque_dtype, Tensor& into);

// For tests: fills what `allocate` returned with NaN, or with a huge number if its dtype has no NaN.
void poison(const Context& context, void* data, const View& layout);

}  // namespace moesaic::torch

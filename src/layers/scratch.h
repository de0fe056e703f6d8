// Views of the memory that a layer takes for itself, and hands to the operations that it calls.
#pragma once

#include "core/call.h"
#include "moesaic/gemm.h"
#include "moesaic/quantize.h"

namespace moesaic {

inline View dense_view(const Call& call, const void* data, DType dtype, const Dims& shape) {
  return View::dense(data, dtype, shape, call.context().device);
}

inline View scratch_view(Call& call, DType dtype, const Dims& shape, bool needed = true) {
  return dense_view(call, call.scratch<char>(needed ? shape.product() * size_of(dtype) : 0), dtype, shape);
}

// Room for the other factor of a quantized weight.
inline QuantizedRows quantized_scratch(Call& call, const Dims& shape) {
  return {scratch_view(call, DType::Float8E4M3, shape),
          scratch_view(call, DType::Float32, shape.without_last().followed_by({shape[-1] / kWeightBlock}))};
}

// How that factor is quantized.
inline QuantizeOptions input_options(const Weight& weight) {
  return {.group_size = kWeightBlock, .pow2 = weight.pow2};
}

}  // namespace moesaic

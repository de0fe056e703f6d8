#include "moesaic/quantize.h"

#include "torch/declare.h"

namespace moesaic::torch {

template <>
const char* name_of(ScaleLayout value) {
  switch (value) {
    case ScaleLayout::Row:
      return "row";
    case ScaleLayout::Column:
      return "column";
    case ScaleLayout::Tma:
      return "tma";
    case ScaleLayout::Packed:
      return "packed";
  }
  return nullptr;
}

template <>
const char* name_of(Rounding value) {
  switch (value) {
    case Rounding::Nearest:
      return "nearest";
    case Rounding::TowardZero:
      return "toward_zero";
  }
  return nullptr;
}

// Python knows these by PyTorch's names. Each op accepts only some of them.
template <>
const char* name_of(DType value) {
  constexpr const char* kNames[] = {"torch.float32", "torch.float16",       "torch.bfloat16",
                                    "torch.float64", "torch.float8_e4m3fn", "torch.int8"};
  static_assert(std::size(kNames) == static_cast<size_t>(DType::Int8) + 1);
  return value <= DType::Int8 ? kNames[static_cast<size_t>(value)] : nullptr;
}

MOESAIC_FIELDS(QuantizeOptions, group_size, dtype, scale_layout, pow2, counts, eps, rounding);
MOESAIC_FIELDS(SwigluOptions, limit, weights);

void declare_quantize(Library& library) {
  library.declare<"quantize", quantize>("x", kFields, "out_q", "out_scales");
  library.declare<"quantize_into", quantize>("x", kFields, "out_q", "out_scales")
      .writes({"out_q", "out_scales"});
  library.declare<"swiglu_quantize", swiglu_quantize>("x", kFields, kFields, "out_q", "out_scales");
  library.declare<"swiglu_quantize_into", swiglu_quantize>("x", kFields, kFields, "out_q", "out_scales")
      .writes({"out_q", "out_scales"});
  library.declare<"swiglu", swiglu>("x", kFields, "counts", "out_y");
  library
      .declare<"swiglu_backward", swiglu_backward>("grad_out_y", "x", kFields, "counts", "grad_x",
                                                   "grad_weights")
      .optional({"grad_weights"});
  library.declare<"dequantize", dequantize>("q", "scales", "group_size", "dtype", "counts", "out_x");
}

}  // namespace moesaic::torch

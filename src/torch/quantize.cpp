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

MOESAIC_FIELDS(QuantizeOptions, group_size, dtype, scale_layout, pow2, counts, eps, rounding);
MOESAIC_FIELDS(SwigluOptions, limit, weights);

void declare_quantize(Library& library) {
  library.declare<"quantize", quantize>("x", kFields, "out_q", "out_scales");
  library.declare<"quantize_into", quantize>("x", kFields, "out_q", "out_scales")
      .writes({"out_q", "out_scales"});
  library.declare<"quantize_weight", quantize_weight>("weight", "pow2", "out_codes", "out_scales");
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

#include "moesaic/experts.h"

#include "moesaic/gemm.h"
#include "moesaic/norm.h"
#include "torch/declare.h"

namespace moesaic::torch {

template <>
const char* name_of(NormRounding value) {
  switch (value) {
    case NormRounding::BeforeWeight:
      return "before_weight";
    case NormRounding::AfterWeight:
      return "after_weight";
  }
  return nullptr;
}

MOESAIC_FIELDS(ExpertRows, offsets, counts);
MOESAIC_FIELDS(ExpertParameters, gate_up, down, limit);
MOESAIC_FIELDS(ExpertGradients, x, weights, gate_up, down);
MOESAIC_FIELDS(NormOptions, eps, rounding, weight_offset);

void declare_experts(Library& library) {
  library.declare<"linear", linear>("x", "weight", "bias", "out_dtype", "out_y");
  library
      .declare<"linear_backward", linear_backward>("grad_out_y", "x", "weight", "grad_x", "grad_weight",
                                                   "grad_bias")
      .optional({"grad_x", "grad_weight", "grad_bias"});
  library.declare<"grouped_linear", grouped_linear>("rows", "weight", kFields, "bias", "out_y");
  library
      .declare<"grouped_linear_backward", grouped_linear_backward>("grad_out_y", "rows", "weight", kFields,
                                                                   "grad_rows", "grad_weight", "grad_bias")
      .optional({"grad_rows", "grad_weight", "grad_bias"});
  library.declare<"experts", experts>("x", "ids", "weights", kFields, "out_y", "out_saved")
      .optional({"out_saved"});
  library
      .declare<"experts_backward", experts_backward>("grad_out_y", "x", "ids", "weights", kFields,
                                                     "out_saved", "grad_")
      .optional({"grad_x", "grad_weights", "grad_gate_up", "grad_down"});
  library.declare<"rms_norm", rms_norm>("x", "weight", kFields, "out_y");
  library
      .declare<"rms_norm_backward", rms_norm_backward>("grad_out_y", "x", "weight", kFields, "grad_x",
                                                       "grad_weight")
      .optional({"grad_x", "grad_weight"});
}

}  // namespace moesaic::torch

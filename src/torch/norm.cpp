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

MOESAIC_FIELDS(NormOptions, eps, rounding, weight_offset);

void declare_norm(Library& library) {
  library.declare<"rms_norm", rms_norm>("x", "weight", kFields, "out_y");
  library
      .declare<"rms_norm_backward", rms_norm_backward>("grad_out_y", "x", "weight", kFields, "grad_x",
                                                       "grad_weight")
      .optional({"grad_x", "grad_weight"});
}

}  // namespace moesaic::torch

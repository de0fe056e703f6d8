// The expert layer and the matrix products, with their low-rank update.
#include "moesaic/experts.h"

#include "moesaic/gemm.h"
#include "ops/lora/lora.h"
#include "torch/declare.h"

namespace moesaic::torch {

MOESAIC_FIELDS(ExpertRows, offsets, counts);
MOESAIC_FIELDS(ExpertParameters, gate_up, down, limit);
MOESAIC_FIELDS(ExpertGradients, x, weights, gate_up, down);

namespace {

// An op has one schema, so each overload of `grouped_linear` is an op of its own.
constexpr void (*kGrouped)(const Context&, const View&, const Weight&, const ExpertRows&,
                           const std::optional<View>&, const Output&) = grouped_linear;
constexpr void (*kGroupedBackward)(const Context&, const View&, const std::optional<View>&, const Weight&,
                                   const ExpertRows&, const Output&, const Output&,
                                   const Output&) = grouped_linear_backward;

void grouped_quantized(const Context& context, const View& rows, const View& scales, const Weight& weight,
                       const ExpertRows& owners, const std::optional<View>& bias, const Output& y) {
  grouped_linear(context, QuantizedRows{rows, scales}, weight, owners, bias, y);
}

void grouped_quantized_backward(const Context& context, const View& grad_y, const View& rows,
                                const View& scales, const Weight& weight, const ExpertRows& owners,
                                const Output& grad_weight, const Output& grad_bias) {
  grouped_linear_backward(context, grad_y, QuantizedRows{rows, scales}, weight, owners, grad_weight,
                          grad_bias);
}

}  // namespace

void declare_experts(Library& library) {
  library.declare<"linear", linear>("x", "weight", "bias", "out_dtype", "out_y");
  library
      .declare<"linear_backward", linear_backward>("grad_out_y", "x", "weight", "grad_x", "grad_weight",
                                                   "grad_bias")
      .optional({"grad_x", "grad_weight", "grad_bias"});
  library.declare<"grouped_linear", kGrouped>("rows", "weight", kFields, "bias", "out_y");
  library
      .declare<"grouped_linear_backward", kGroupedBackward>("grad_out_y", "rows", "weight", kFields,
                                                            "grad_rows", "grad_weight", "grad_bias")
      .optional({"grad_rows", "grad_weight", "grad_bias"});
  library.declare<"grouped_linear_quantized", grouped_quantized>("rows", "scales", "weight", kFields, "bias",
                                                                 "out_y");
  library
      .declare<"grouped_linear_quantized_backward", grouped_quantized_backward>(
          "grad_out_y", "rows", "scales", "weight", kFields, "grad_weight", "grad_bias")
      .optional({"grad_weight", "grad_bias"});
  library.declare<"experts", experts>("x", "ids", "weights", kFields, "out_y", "out_saved")
      .optional({"out_saved"});
  library
      .declare<"experts_backward", experts_backward>("grad_out_y", "x", "ids", "weights", kFields,
                                                     "out_saved", "grad_")
      .optional({"grad_x", "grad_weights", "grad_gate_up", "grad_down"});
  library.declare<"add_low_rank", add_low_rank>("base", "thin", "factor", "offsets", "scale", "out_y");
}

}  // namespace moesaic::torch

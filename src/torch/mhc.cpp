#include "moesaic/mhc.h"

#include "torch/declare.h"

namespace moesaic::torch {

MOESAIC_FIELDS(MhcWeights, fn, scale, base, norm_weight);
MOESAIC_FIELDS(MhcOptions, rms_eps, hc_eps, sinkhorn_iters, norm_eps, pre);
MOESAIC_FIELDS(MhcUpdate, x, post, comb);
MOESAIC_FIELDS(MhcPreOutputs, layer_input, post, comb, pre, saved);
MOESAIC_FIELDS(MhcCollapse, pre, norm_weight, norm_eps);
MOESAIC_FIELDS(MhcCoefficients, pre, post, comb, saved);
MOESAIC_FIELDS(MhcOutputGradients, layer_input, post, comb, pre, residual);
MOESAIC_FIELDS(MhcPreGradients, residual, fn, scale, base, norm_weight, pre);
MOESAIC_FIELDS(MhcUpdateGradients, x, post, comb);
MOESAIC_FIELDS(MhcCollapseGradients, pre, norm_weight);

void declare_mhc(Library& library) {
  library.declare<"mhc_pre", mhc_pre>("residual", kFields, kFields, "out_")
      .optional({"out_pre", "out_saved"});
  library.declare<"mhc_post", mhc_post>(kFields, "residual", "out_residual");
  library.declare<"mhc_post_pre", mhc_post_pre>(kFields, "residual", kFields, kFields, "out_residual", "out_")
      .optional({"out_pre", "out_saved"});
  library.declare<"mhc_head", mhc_head>("residual", kFields, kFields, "out_layer_input", "out_saved")
      .optional({"out_saved"});
  library.declare<"mhc_post_collapse", mhc_post_collapse>(kFields, "residual", kFields, "out_residual",
                                                          "out_layer_input");
  library.declare<"mhc_coefficients", mhc_coefficients>("residual", kFields, kFields, "out_")
      .optional({"out_saved"});
  library
      .declare<"mhc_pre_backward", mhc_pre_backward>("grad_out_", "residual", kFields, kFields, "out_saved",
                                                     "grad_")
      .optional({"grad_norm_weight", "grad_pre"});
  library.declare<"mhc_post_backward", mhc_post_backward>("grad_out_residual", kFields, "residual",
                                                          "grad_residual", "grad_");
  library
      .declare<"mhc_post_pre_backward", mhc_post_pre_backward>(
          "grad_out_", kFields, "residual", "out_residual", kFields, kFields, "out_saved", "grad_", "grad_")
      .optional({"grad_norm_weight", "grad_pre"});
  library
      .declare<"mhc_post_collapse_backward", mhc_post_collapse_backward>(
          "grad_out_residual", "grad_out_layer_input", kFields, "residual", "out_residual", kFields,
          "grad_residual", "grad_", "grad_")
      .optional({"grad_norm_weight"});
}

}  // namespace moesaic::torch

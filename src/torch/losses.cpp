#include "moesaic/losses.h"

#include "torch/declare.h"

namespace moesaic::torch {

template <>
const char* name_of(LossScope value) {
  switch (value) {
    case LossScope::Pooled:
      return "pooled";
    case LossScope::Layer:
      return "layer";
    case LossScope::Sequence:
      return "sequence";
  }
  return nullptr;
}

MOESAIC_FIELDS(BalanceOptions, mask, score, scope, ids);

void declare_losses(Library& library) {
  library.declare<"balance_loss", balance_loss>("logits", "top_k", kFields, "out_loss", "out_saved")
      .optional({"out_saved"});
  library.declare<"balance_loss_statistics", balance_loss_statistics>("logits", "top_k", kFields,
                                                                      "out_statistics");
  library.declare<"balance_loss_backward", balance_loss_backward>("grad_out_loss", "logits", kFields,
                                                                  "out_saved", "grad_logits");
  library.declare<"z_loss", z_loss>("logits", "mask", "out_loss", "out_saved").optional({"out_saved"});
  library.declare<"z_loss_statistics", z_loss_statistics>("logits", "mask", "out_statistics");
  library.declare<"z_loss_backward", z_loss_backward>("grad_out_loss", "logits", "mask", "out_saved",
                                                      "grad_logits");
  library.declare<"finish_loss", finish_loss>("total", "own", "out_loss", "out_saved")
      .optional({"out_saved"});
}

}  // namespace moesaic::torch

#include "ops/attention/attention.h"

#include "torch/declare.h"

namespace moesaic::torch {

void declare_attention(Library& library) {
  library.declare<"attention", attention>("q", "k", "v", "spans", "scale", "out_y", "out_saved")
      .optional({"out_saved"});
  library.declare<"rope", rope>("q", "k", "cos", "sin", "out_q", "out_k");
  library.declare<"rope_backward", rope_backward>("grad_out_q", "grad_out_k", "cos", "sin", "grad_q",
                                                  "grad_k");
}

}  // namespace moesaic::torch

#include "ops/attention/attention.h"

#include "torch/declare.h"

namespace moesaic::torch {

void declare_attention(Library& library) {
  library.declare<"attention", attention>("q", "k", "v", "spans", "scale", "out_y", "out_saved")
      .optional({"out_saved"});
}

}  // namespace moesaic::torch

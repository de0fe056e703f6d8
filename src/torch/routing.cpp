#include "moesaic/routing.h"

#include "torch/declare.h"

namespace moesaic::torch {

template <>
const char* name_of(GroupScore value) {
  switch (value) {
    case GroupScore::Top2:
      return "top2";
    case GroupScore::Max:
      return "max";
  }
  return nullptr;
}

template <>
const char* name_of(RouteTies value) {
  switch (value) {
    case RouteTies::Lowest:
      return "lowest";
    case RouteTies::Highest:
      return "highest";
  }
  return nullptr;
}

MOESAIC_FIELDS(RouteOptions, score, bias, renormalize, scale, num_groups, top_groups, group_score, ids, mask,
               ties);
MOESAIC_FIELDS(DispatchPlan, counts, offsets, slots, picks);

void declare_routing(Library& library) {
  library.declare<"route", route>("logits", "top_k", kFields, "out_weights", "out_ids");
  library.declare<"route_backward", route_backward>("grad_out_weights", "logits", "out_ids", kFields,
                                                    "grad_logits");
  library.declare<"plan_dispatch", plan_dispatch>("ids", "num_experts", "align", "out_");
  library.declare<"dispatch", dispatch>("x", "slots", "picks", "out_rows");
  library.declare<"dispatch_backward", dispatch_backward>("grad_out_rows", "slots", "picks", "grad_x");
  library.declare<"dispatch_weights", dispatch_weights>("weights", "slots", "picks", "out_weights");
  library.declare<"dispatch_weights_backward", dispatch_weights_backward>("grad_out_weights", "slots",
                                                                          "picks", "grad_weights");
  library.declare<"combine", combine>("rows", "weights", "slots", "picks", "out_y");
  library
      .declare<"combine_backward", combine_backward>("grad_out_y", "rows", "weights", "slots", "picks",
                                                     "grad_rows", "grad_weights")
      .optional({"grad_weights"});
  library.declare<"update_bias", update_bias>("bias", "counts", "rate").writes({"bias"});
}

}  // namespace moesaic::torch

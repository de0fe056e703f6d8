#include "moesaic/routing.h"

#include "torch/frame.h"

namespace moesaic::torch {
namespace {

RouteOptions read_weighing(Frame& frame) {
  return {.score = frame.choice<Score>(), .renormalize = frame.flag(), .scale = frame.number()};
}

void route_op(Frame& frame) {
  const View logits = frame.tensor();
  const int64_t top_k = frame.integer();
  RouteOptions options = read_weighing(frame);
  options.bias = frame.optional_tensor();
  options.num_groups = frame.integer();
  options.top_groups = frame.optional_integer();
  options.group_score = frame.choice<GroupScore>();
  options.ids = frame.optional_tensor();
  options.mask = frame.optional_tensor();
  options.ties = frame.choice<RouteTies>();
  route(frame.context(), logits, top_k, options, frame.output(0), frame.output(1));
}

void route_backward_op(Frame& frame) {
  const View grad_weights = frame.tensor();
  const View logits = frame.tensor();
  const View ids = frame.tensor();
  const RouteOptions options = read_weighing(frame);
  route_backward(frame.context(), grad_weights, logits, ids, options, frame.output(0));
}

void plan_dispatch_op(Frame& frame) {
  const View ids = frame.tensor();
  const int64_t num_experts = frame.integer();
  const int64_t align = frame.integer();
  plan_dispatch(frame.context(), ids, num_experts, align,
                {frame.output(0), frame.output(1), frame.output(2), frame.output(3)});
}

void dispatch_op(Frame& frame) {
  const View x = frame.tensor();
  const View slots = frame.tensor();
  const View picks = frame.tensor();
  dispatch(frame.context(), x, slots, picks, frame.output(0));
}

struct CombineInputs {
  View rows;
  std::optional<View> weights;
  View slots;
  View picks;

  explicit CombineInputs(Frame& frame)
      : rows(frame.tensor()),
        weights(frame.optional_tensor()),
        slots(frame.tensor()),
        picks(frame.tensor()) {}
};

void combine_op(Frame& frame) {
  const CombineInputs in(frame);
  combine(frame.context(), in.rows, in.weights, in.slots, in.picks, frame.output(0));
}

void combine_backward_op(Frame& frame) {
  const View grad_y = frame.tensor();
  const CombineInputs in(frame);
  const bool for_weights = frame.flag();
  combine_backward(frame.context(), grad_y, in.rows, in.weights, in.slots, in.picks, frame.output(0),
                   frame.output_if(for_weights, 1));
}

void update_bias_op(Frame& frame) {
  const View bias = frame.tensor();
  const View counts = frame.tensor();
  const double rate = frame.number();
  update_bias(frame.context(), bias, counts, rate);
}

}  // namespace

void define_routing(Library& library) {
  const std::string weighing = "int score, bool renormalize, float scale";
  const std::string combined = "Tensor rows, Tensor? weights, Tensor slots, Tensor picks";
  library.define<route_op>("route(Tensor logits, int top_k, " + weighing +
                           ", Tensor? bias, int num_groups, int? top_groups, int group_score, Tensor? ids, "
                           "Tensor? mask, int ties)");
  library.define<route_backward_op>("route_backward(Tensor grad_weights, Tensor logits, Tensor ids, " +
                                    weighing + ")");
  library.define<plan_dispatch_op>("plan_dispatch(Tensor ids, int num_experts, int align)");
  library.define<dispatch_op>("dispatch(Tensor x, Tensor slots, Tensor picks)");
  library.define<combine_op>("combine(" + combined + ")");
  library.define<combine_backward_op>("combine_backward(Tensor grad_y, " + combined + ", bool for_weights)");
  library.define<update_bias_op>("update_bias(Tensor(a!) bias, Tensor counts, float rate)", "()");
}

}  // namespace moesaic::torch

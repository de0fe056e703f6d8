

#include "core/call.h"
#include "moesaic/routing.h"
#include "ops/routing/route_problem.h"

namespace moesaic {
namespace {

Gate gate_of(Call& call, const View& logits, int64_t top_k, const RouteOptions& options) {
  const int experts = call.experts_of(logits);
  call.check_range(top_k, "top_k", 1, smaller(experts, kMaxTopK));
  call.check_choice(options.score, "score", Score::SqrtSoftplus);

  return {call.rows(logits),
          logits.dtype,
          logits.shape.without_last().product(),
          experts,
          static_cast<int>(top_k),
          options.score,
          options.renormalize,
          call.finite_float(options.scale, "scale")};
}

void add_selection(Call& call, const RouteOptions& options, RouteProblem& problem) {
  const int experts = problem.gate.experts;
  call.check_choice(options.ties, "ties", RouteTies::Highest);
  call.check_choice(options.group_score, "group_score", GroupScore::Max);
  call.require(options.num_groups >= 1 && experts % options.num_groups == 0, "num_groups must divide the ",
               experts, " experts, got ", options.num_groups);
  call.require(options.top_groups || options.num_groups == 1, "top_groups is required with num_groups ",
               options.num_groups, ", got none");
  const int64_t top_groups = options.top_groups.value_or(1);
  const int64_t group_size = experts / options.num_groups;
  call.check_range(top_groups, "top_groups", 1, options.num_groups);
  call.require(problem.gate.top_k <= top_groups * group_size, "top_k must be at most the ",
               top_groups * group_size, " experts that top_groups leaves, got ", problem.gate.top_k);
  problem.groups = static_cast<int>(options.num_groups);
  problem.top_groups = static_cast<int>(top_groups);
  problem.group_by_max = options.group_score == GroupScore::Max;
  problem.highest_wins = options.ties == RouteTies::Highest;
  call.require(problem.group_by_max || problem.groups == 1 || group_size >= 2,
               "group_score top2 needs two experts a group, got num_groups ", problem.groups, " of one");
  if (options.bias) {
    call.check(*options.bias, "bias", Accepts::Floating, {experts});
    // On a GPU, widening it first would take a launch as long as the router's own.
    problem.bias_dtype = call.on_cuda() ? options.bias->dtype : DType::Float32;
    problem.bias = call.dense(*options.bias, problem.bias_dtype);
  }
}

}  // namespace

void route(const Context& context, const View& logits, int64_t top_k, const RouteOptions& options,
           const Output& weights, const Output& ids) {
  Call call(context, "route");
  RouteProblem problem{gate_of(call, logits, top_k, options)};
  const Dims shape = logits.shape.without_last().followed_by({top_k});
  if (options.ids) {
    call.check(*options.ids, "ids", Accepts::Integer, shape);
    call.check_values(*options.ids, "ids", -1, problem.gate.experts - 1);
    problem.given_ids = call.index_rows(*options.ids);
    problem.groups = 1;
  } else {
    add_selection(call, options, problem);
  }
  if (options.mask) {
    call.check_mask(*options.mask);
    call.check(*options.mask, "mask", Accepts::Real, logits.shape.without_last());
    problem.mask = call.values(*options.mask);
  }
  problem.weights = call.output<float>(weights, "weights", DType::Float32, shape);
  problem.ids = call.output<int32_t>(ids, "ids", DType::Int32, shape);
  call.run(problem);
}

void route_backward(const Context& context, const View& grad_weights, const View& logits, const View& ids,
                    const RouteOptions& options, const Output& grad_logits) {
  Call call(context, "route_backward");
  call.check_rank(ids, "ids", Accepts::Integer, 1);
  const Gate gate = gate_of(call, logits, ids.shape[-1], options);
  call.check(ids, "ids", DType::Int32, logits.shape.without_last().followed_by({gate.top_k}));
  call.check_values(ids, "ids", -1, gate.experts - 1);
  call.check(grad_weights, "grad_weights", Accepts::Floating, ids.shape);
  call.run(RouteBackwardProblem{gate, static_cast<const int32_t*>(call.dense(ids)),
                                call.dense_floats(grad_weights),
                                call.output(grad_logits, "grad_logits", logits.dtype, logits.shape)});
}

void update_bias(const Context& context, const View& bias, const View& counts, const PerToken& rate) {
  Call call(context, "update_bias");
  call.require(bias.dtype == DType::Float32,
               "bias must be float32, since small updates vanish in fewer bits, got ", bias.dtype);
  call.check_written(bias, "bias", DType::Float32, bias.shape);
  call.require(bias.shape.rank() == 1 && bias.shape[0] <= kMaxExperts,
               "bias must have shape [experts] with at most ", kMaxExperts, " experts, got ", bias.shape);
  call.require(bias.shape[0] <= 1 || bias.strides[0] != 0,
               "bias must not be an expanded tensor, got stride 0");
  call.check(counts, "counts", Accepts::Integer, bias.shape);
  call.check_values(counts, "counts", 0, INT64_MAX / larger<int64_t>(bias.shape[0], 1));
  const Setting step = call.setting(rate, "rate", Accepts::Real, {}, 0);
  call.finite_float(call.can_read_values() ? step.at(0) : step.scalar, "rate");
  call.run(UpdateBiasProblem{static_cast<float*>(bias.data), bias.strides[0],
                             call.values(call.indices(counts)), static_cast<int>(bias.shape[0]), step});
}

}  // namespace moesaic

#include "ops/mhc/arguments.h"

namespace moesaic {
namespace {

void add_cuda_plan(Call& call, MhcPreProblem& problem) {
  const gpu::DeviceInfo& device = gpu::device_info(call.context());
  problem.plan = plan_mhc_forward(problem.shape, problem.gates.rows, problem.collapses, device);
  if (problem.collapses) problem.collapse_warps = plan_mhc_collapse_warps(problem.shape, device);
  problem.partials = call.scratch<float>(problem.plan.partial_sums(problem.shape.tokens, problem.gates.rows));
  problem.exchange = call.scratch<uint64_t>(problem.plan.exchange_words());
  problem.arrivals = call.scratch<uint32_t>(problem.plan.counters());
}

void run_pre(Call& call, const Residual& residual, MhcPreProblem problem, const MhcPreOutputs& outputs) {
  const MhcShape& shape = problem.shape;
  const int n = shape.streams;
  if (problem.collapses)
    problem.layer_input =
        residual.hidden_output(outputs.layer_input, problem.gates.is_head() ? "hidden" : "layer_input");
  if (!problem.gates.is_head()) {
    problem.post = residual.float_output(outputs.post, "outputs.post", {n, 1});
    problem.comb = residual.float_output(outputs.comb, "outputs.comb", {n, n});
  }
  if (outputs.pre) problem.pre = residual.float_output(outputs.pre, "outputs.pre", {n});
  if (outputs.saved)
    problem.saved = residual.float_output(outputs.saved, "saved", {problem.gates.sums_width()});
  if (call.on_cuda()) add_cuda_plan(call, problem);
  if (shape.tokens > 0) call.run(problem);
}

MhcPreProblem pre_problem_of(Call& call, const Residual& input, const MhcWeights& weights,
                             const MhcOptions& options, bool head) {
  return {.shape = input.shape(),
          .residual = input.streams(),
          .gates = gates_of(call, input, weights, options, head, Pass::Forward)};
}

}  // namespace

void mhc_pre(const Context& context, const View& residual, const MhcWeights& weights,
             const MhcOptions& options, const MhcPreOutputs& outputs) {
  Call call(context, "mhc_pre");
  const Residual input(call, residual);
  run_pre(call, input, pre_problem_of(call, input, weights, options, false), outputs);
}

void mhc_head(const Context& context, const View& residual, const MhcWeights& weights,
              const MhcOptions& options, const Output& hidden, const Output& saved) {
  Call call(context, "mhc_head");
  const Residual input(call, residual);
  run_pre(call, input, pre_problem_of(call, input, weights, options, true),
          {.layer_input = hidden, .saved = saved});
}

void mhc_coefficients(const Context& context, const View& residual, const MhcWeights& weights,
                      const MhcOptions& options, const MhcCoefficients& outputs) {
  Call call(context, "mhc_coefficients");
  call.require(!weights.norm_weight, "norm_weight has no meaning without a layer input, got one");
  call.require(!options.pre, "pre has no meaning without a layer input, got one");
  call.require(static_cast<bool>(outputs.pre), "outputs.pre must be given a place to go, got none");
  const Residual input(call, residual);
  MhcPreProblem problem = pre_problem_of(call, input, weights, options, false);
  problem.collapses = false;
  run_pre(call, input, problem,
          {.post = outputs.post, .comb = outputs.comb, .pre = outputs.pre, .saved = outputs.saved});
}

void mhc_post(const Context& context, const MhcUpdate& update, const View& residual,
              const Output& new_residual) {
  Call call(context, "mhc_post");
  const Residual input(call, residual);
  MhcPostProblem problem = update_of(input, update);
  problem.new_residual = input.streams_output(new_residual, "new_residual");
  call.run(problem);
}

void mhc_post_pre(const Context& context, const MhcUpdate& update, const View& residual,
                  const MhcWeights& weights, const MhcOptions& options, const Output& new_residual,
                  const MhcPreOutputs& outputs) {
  Call call(context, "mhc_post_pre");
  const Residual input(call, residual);
  MhcPreProblem problem{.shape = input.shape(),
                        .mixes = true,
                        .update = update_of(input, update),
                        .gates = gates_of(call, input, weights, options, false, Pass::Forward)};
  problem.update.new_residual = input.streams_output(new_residual, "new_residual");
  problem.residual = Streams::dense(problem.update.new_residual, problem.shape);
  run_pre(call, input, problem, outputs);
}

void mhc_post_collapse(const Context& context, const MhcUpdate& update, const View& residual,
                       const MhcCollapse& collapse, const Output& new_residual, const Output& layer_input) {
  Call call(context, "mhc_post_collapse");
  const Residual input(call, residual);
  const MhcShape& shape = input.shape();
  MhcPostCollapseProblem problem{
      .update = update_of(input, update),
      .pre = input.floats(collapse.pre, "pre", {shape.streams}),
      .norm = norm_of(call, shape, collapse.norm_weight, collapse.norm_eps, Pass::Forward)};
  problem.update.new_residual = input.streams_output(new_residual, "new_residual");
  problem.layer_input = input.hidden_output(layer_input, "layer_input");
  if (shape.tokens == 0) return;
  if (call.on_cuda()) problem.plan = plan_mhc_post_collapse(shape, gpu::device_info(context));
  call.run(problem);
}

}  // namespace moesaic

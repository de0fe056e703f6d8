#include "ops/mhc/arguments.h"

namespace moesaic {
namespace {

void add_cuda_plan(Call& call, MhcPreProblem& problem) {
  problem.plan = plan_mhc_forward(problem.shape, problem.gates.rows, gpu::device_info(call.context()));
  problem.partials = call.scratch<float>(problem.plan.partial_sums(problem.shape.tokens, problem.gates.rows));
  problem.exchange = call.scratch<uint64_t>(problem.plan.exchange_words());
  problem.arrivals = call.scratch<uint32_t>(problem.plan.counters());
}

void run_pre(Call& call, const Residual& residual, MhcPreProblem problem, const MhcPreOutputs& outputs) {
  const MhcShape& shape = problem.shape;
  const int n = shape.streams;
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

}  // namespace

void mhc_pre(const Context& context, const View& residual, const MhcWeights& weights,
             const MhcOptions& options, const MhcPreOutputs& outputs) {
  Call call(context, "mhc_pre");
  const Residual input(call, residual);
  run_pre(call, input,
          {input.shape(), false, {}, input.streams(), gates_of(call, input, weights, options, false)},
          outputs);
}

void mhc_head(const Context& context, const View& residual, const MhcWeights& weights,
              const MhcOptions& options, const Output& hidden, const Output& saved) {
  Call call(context, "mhc_head");
  const Residual input(call, residual);
  run_pre(call, input,
          {input.shape(), false, {}, input.streams(), gates_of(call, input, weights, options, true)},
          {.layer_input = hidden, .saved = saved});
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
  MhcPreProblem problem{
      input.shape(), true, update_of(input, update), {}, gates_of(call, input, weights, options, false)};
  problem.update.new_residual = input.streams_output(new_residual, "new_residual");
  problem.residual = Streams::dense(problem.update.new_residual, problem.shape);
  run_pre(call, input, problem, outputs);
}

}  // namespace moesaic

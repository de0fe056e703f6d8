#include "core/column_sum.h"

#include "ops/mhc/arguments.h"

namespace moesaic {
namespace {

using Sums = std::vector<ColumnSumProblem>;

// All but `grad_residual`.
MhcPreBackwardProblem pre_backward_of(Call& call, const Residual& input, const Streams& projected,
                                      const MhcOutputGradients& incoming, const Gates& gates,
                                      const View& saved) {
  const MhcShape& shape = input.shape();
  const int n = shape.streams;
  MhcPreBackwardProblem problem{
      .shape = shape,
      .residual = projected,
      .gates = gates,
      .saved = input.floats(saved, "saved", {gates.sums_width()}),
      .grad_layer_input = input.hidden_rows(incoming.layer_input, "incoming.layer_input"),
      .grad_post = input.floats(incoming.post, "incoming.post", {n, 1}),
      .grad_comb = input.floats(incoming.comb, "incoming.comb", {n, n}),
      .grad_pre = input.floats(incoming.pre, "incoming.pre", {n}),
      .grad_through = incoming.residual ? input.streams(*incoming.residual, "incoming.residual") : Streams{}};
  problem.plan = call.on_cuda() ? plan_mhc_backward(shape, gpu::device_info(call.context()))
                                : plan_mhc_backward_on_cpu(shape);
  problem.terms = call.scratch<float>(shape.tokens * problem.terms_width());
  problem.gate_terms = call.scratch<float>(shape.tokens * problem.gate_terms_width());
  problem.fn_partials = call.scratch<float>(problem.plan.chunks * gates.rows * shape.offset(1, 0));
  return problem;
}

// Gives the problem its outputs but `grad_residual`, and returns the sums that finish them.
Sums add_weight_gradients(Call& call, const Residual& input, const MhcWeights& weights,
                          const MhcOptions& options, const MhcPreGradients& gradients,
                          MhcPreBackwardProblem& problem) {
  const MhcShape& shape = problem.shape;
  problem.grad_collapse = options.pre && gradients.pre
                              ? input.float_output(gradients.pre, "gradients.pre", {shape.streams})
                              : call.scratch<float>(shape.tokens * shape.streams);
  Sums sums;
  const auto sum_into = [&](const Output& output, const char* name, const View& like, const float* terms,
                            int64_t rows, int64_t stride) {
    sums.push_back({terms, 1, rows, stride, like.shape.product(),
                    call.output(output, name, DType::Float32, like.shape), DType::Float32});
  };
  sum_into(gradients.fn, "gradients.fn", weights.fn, problem.fn_partials, problem.plan.chunks,
           weights.fn.shape.product());
  const int64_t run = problem.plan.gate_run;
  const int64_t runs = ceil_div(shape.tokens, run);
  const float* scale_terms =
      problem.gate_terms == nullptr ? nullptr : problem.gate_terms + problem.gates.rows;
  sum_into(gradients.base, "gradients.base", weights.base, problem.gate_terms, runs,
           run * problem.gate_terms_width());
  sum_into(gradients.scale, "gradients.scale", weights.scale, scale_terms, runs,
           run * problem.gate_terms_width());
  problem.grad_collapsed_rows = problem.grad_layer_input;
  if (weights.norm_weight) {
    problem.grad_collapsed = call.scratch<char>(shape.tokens * shape.hidden * size_of(shape.dtype));
    problem.grad_collapsed_rows = {static_cast<const char*>(problem.grad_collapsed),
                                   int64_t{shape.hidden} * size_of(shape.dtype)};
    problem.norm_terms = call.scratch<float>(shape.tokens * shape.hidden);
    if (gradients.norm_weight)
      sum_into(gradients.norm_weight, "gradients.norm_weight", *weights.norm_weight, problem.norm_terms,
               shape.tokens, shape.hidden);
  }
  return sums;
}

// All but `grad`.
MhcPostBackwardProblem post_backward_of(const Residual& input, const MhcUpdate& update,
                                        const Output& grad_residual, const MhcUpdateGradients& gradients) {
  const int n = input.shape().streams;
  return {
      .forward = update_of(input, update),
      .grad_x = input.hidden_output(gradients.x, "update_gradients.x"),
      .grad_residual = input.streams_output(grad_residual, "the gradient of residual"),
      .grad_post = input.float_output(gradients.post, "update_gradients.post", post_tail(input, update.post)),
      .grad_comb = input.float_output(gradients.comb, "update_gradients.comb", {n, n})};
}

void fuse(Call& call, const MhcPostBackwardProblem& update, MhcPreBackwardProblem& problem, Sums& sums) {
  const int64_t spans = problem.plan.spans;
  const auto partials_of = [&](float* gradient, int per_token) {
    const int64_t width = problem.shape.tokens * per_token;
    auto* partials = call.scratch<float>(spans * width);
    sums.push_back({partials, 1, spans, width, width, gradient, DType::Float32});
    return partials;
  };
  problem.mixes = true;
  problem.grad_residual = update.grad_residual;
  problem.update = update;
  problem.update.grad_post = partials_of(update.grad_post, 4);
  problem.update.grad_comb = partials_of(update.grad_comb, 16);
}

}  // namespace

void mhc_pre_backward(const Context& context, const MhcOutputGradients& incoming, const View& residual,
                      const MhcWeights& weights, const MhcOptions& options, const View& saved,
                      const MhcPreGradients& gradients) {
  Call call(context, "mhc_pre_backward");
  const Residual input(call, residual);
  const Gates gates = gates_of(call, input, weights, options, weights.scale.shape.product() == 1);
  MhcPreBackwardProblem problem = pre_backward_of(call, input, input.streams(), incoming, gates, saved);
  problem.grad_residual = input.streams_output(gradients.residual, "gradients.residual");
  const Sums sums = add_weight_gradients(call, input, weights, options, gradients, problem);
  call.run(problem);
  for (const ColumnSumProblem& sum : sums) call.run(sum);
}

void mhc_post_backward(const Context& context, const View& grad_new_residual, const MhcUpdate& update,
                       const View& residual, const Output& grad_residual,
                       const MhcUpdateGradients& update_gradients) {
  Call call(context, "mhc_post_backward");
  const Residual input(call, residual);
  const Streams grad = input.streams(grad_new_residual, "grad_new_residual");
  MhcPostBackwardProblem problem = post_backward_of(input, update, grad_residual, update_gradients);
  problem.grad = grad;
  call.run(problem);
}

void mhc_post_pre_backward(const Context& context, const MhcOutputGradients& incoming,
                           const MhcUpdate& update, const View& residual, const View& new_residual,
                           const MhcWeights& weights, const MhcOptions& options, const View& saved,
                           const MhcPreGradients& gradients, const MhcUpdateGradients& update_gradients) {
  Call call(context, "mhc_post_pre_backward");
  const Residual input(call, residual);
  const MhcShape& shape = input.shape();
  const Gates gates = gates_of(call, input, weights, options, false);
  MhcPreBackwardProblem pre =
      pre_backward_of(call, input, input.streams(new_residual, "new_residual"), incoming, gates, saved);
  MhcPostBackwardProblem post = post_backward_of(input, update, gradients.residual, update_gradients);
  Sums sums = add_weight_gradients(call, input, weights, options, gradients, pre);
  if (pre.plan.tensor_cores) {
    fuse(call, post, pre, sums);
  } else {
    pre.grad_residual = call.scratch<char>(shape.offset(shape.tokens, 0) * size_of(shape.dtype));
    post.grad = Streams::dense(pre.grad_residual, shape);
  }
  call.run(pre);
  if (!pre.mixes) call.run(post);
  for (const ColumnSumProblem& sum : sums) call.run(sum);
}

}  // namespace moesaic

#include "core/column_sum.h"

#include "ops/mhc/arguments.h"

namespace moesaic {
namespace {

using Sums = std::vector<ColumnSumProblem>;

// Gives a problem with a norm its scratch memory, and the gradient of norm_weight its sum.
void add_norm(Call& call, const Output& grad_norm_weight, MhcCollapseBackwardProblem& problem, Sums& sums) {
  const MhcShape& shape = problem.shape;
  problem.norm_run =
      call.on_cuda() ? plan_mhc_norm_run(shape, gpu::device_info(call.context())) : kMhcNormRunOnCpu;
  const int64_t runs = ceil_div(shape.tokens, problem.norm_run);
  problem.norm_terms = call.scratch<float>(runs * shape.hidden);
  if (!grad_norm_weight) return;
  sums.push_back({problem.norm_terms, 1, runs, shape.hidden, shape.hidden,
                  call.output(grad_norm_weight, "gradients.norm_weight", DType::Float32, {shape.hidden}),
                  DType::Float32});
}

// All but `grad_residual` and what comes from the collapse.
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
      .grad_post = input.floats(incoming.post, "incoming.post", {n, 1}),
      .grad_comb = input.floats(incoming.comb, "incoming.comb", {n, n}),
      .grad_pre = input.floats(incoming.pre, "incoming.pre", {n}),
      .grad_through = incoming.residual ? input.streams(*incoming.residual, "incoming.residual") : Streams{}};
  problem.plan = call.on_cuda() ? plan_mhc_backward(shape, gpu::device_info(call.context()))
                                : plan_mhc_backward_on_cpu(shape);
  problem.terms = call.scratch<float>(shape.tokens * problem.terms_width());
  problem.gate_terms = call.scratch<float>(shape.tokens * problem.gate_terms_width());
  if (problem.plan.scales_terms)
    problem.term_peaks = call.scratch<float>(ceil_div(shape.tokens, problem.plan.gate_run) * gates.rows);
  problem.fn_partials = call.scratch<float>(problem.plan.chunks * gates.rows * shape.offset(1, 0));
  return problem;
}

// The sums over tokens that finish the gradients of fn, base and scale.
Sums weight_gradients_of(Call& call, const MhcWeights& weights, const MhcPreGradients& gradients,
                         const MhcPreBackwardProblem& problem) {
  const auto sum_into = [&](const Output& output, const char* name, const View& like, const float* terms,
                            int64_t rows, int64_t stride) {
    return ColumnSumProblem{terms,
                            1,
                            rows,
                            stride,
                            like.shape.product(),
                            call.output(output, name, DType::Float32, like.shape),
                            DType::Float32};
  };
  const int64_t runs = ceil_div(problem.shape.tokens, problem.plan.gate_run);
  const int64_t run_stride = int64_t{problem.plan.gate_run} * problem.gate_terms_width();
  const float* scale_terms =
      problem.gate_terms == nullptr ? nullptr : problem.gate_terms + problem.gates.rows;
  return {sum_into(gradients.fn, "gradients.fn", weights.fn, problem.fn_partials, problem.plan.chunks,
                   weights.fn.shape.product()),
          sum_into(gradients.base, "gradients.base", weights.base, problem.gate_terms, runs, run_stride),
          sum_into(gradients.scale, "gradients.scale", weights.scale, scale_terms, runs, run_stride)};
}

// The backward pass of the collapse in `pre`, if a gradient arrives at the layer input. `pre` gets its
// results.
std::optional<MhcCollapseBackwardProblem> collapse_backward_of(
    Call& call, const Residual& input, const MhcOutputGradients& incoming, const MhcWeights& weights,
    const MhcOptions& options, const MhcPreGradients& gradients, MhcPreBackwardProblem& pre, Sums& sums) {
  if (!incoming.layer_input) {
    call.require(!weights.norm_weight && !options.pre,
                 "incoming.layer_input must be given with norm_weight or pre, got none");
    return std::nullopt;
  }
  const MhcShape& shape = pre.shape;
  MhcCollapseBackwardProblem problem{
      .shape = shape,
      .residual = pre.residual,
      .gates = pre.gates,
      .saved = pre.saved,
      .grad_layer_input = input.hidden_rows(*incoming.layer_input, "incoming.layer_input"),
      .grad_weights = options.pre && gradients.pre
                          ? input.float_output(gradients.pre, "gradients.pre", {shape.streams})
                          : call.scratch<float>(shape.tokens * shape.streams)};
  if (weights.norm_weight) {
    add_norm(call, gradients.norm_weight, problem, sums);
    // The 16-bit kernel has read a token's columns before it writes them, so the first stream of its
    // output can hold them.
    const bool in_output = pre.plan.mma_16_bit;
    problem.grad_collapsed = in_output
                                 ? pre.grad_residual
                                 : call.scratch<char>(shape.tokens * shape.hidden * size_of(shape.dtype));
    problem.grad_collapsed_stride = in_output ? shape.offset(1, 0) : shape.hidden;
  }
  pre.grad_collapsed = problem.collapsed_gradient();
  pre.grad_collapse_weights = problem.grad_weights;
  return problem;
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
  const Gates gates =
      gates_of(call, input, weights, options, weights.scale.shape.product() == 1, Pass::Backward);
  MhcPreBackwardProblem problem = pre_backward_of(call, input, input.streams(), incoming, gates, saved);
  problem.grad_residual = input.streams_output(gradients.residual, "gradients.residual");
  Sums sums = weight_gradients_of(call, weights, gradients, problem);
  const auto collapse =
      collapse_backward_of(call, input, incoming, weights, options, gradients, problem, sums);
  if (collapse) call.run(*collapse);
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
  const Gates gates = gates_of(call, input, weights, options, false, Pass::Backward);
  MhcPreBackwardProblem pre =
      pre_backward_of(call, input, input.streams(new_residual, "new_residual"), incoming, gates, saved);
  MhcPostBackwardProblem post = post_backward_of(input, update, gradients.residual, update_gradients);
  Sums sums = weight_gradients_of(call, weights, gradients, pre);
  if (pre.plan.mma_16_bit) {
    fuse(call, post, pre, sums);
  } else {
    pre.grad_residual = call.scratch<char>(shape.offset(shape.tokens, 0) * size_of(shape.dtype));
    post.grad = Streams::dense(pre.grad_residual, shape);
  }
  const auto collapse = collapse_backward_of(call, input, incoming, weights, options, gradients, pre, sums);
  if (collapse) call.run(*collapse);
  call.run(pre);
  if (!pre.mixes) call.run(post);
  for (const ColumnSumProblem& sum : sums) call.run(sum);
}

void mhc_post_collapse_backward(const Context& context, const View& grad_new_residual,
                                const View& grad_layer_input, const MhcUpdate& update, const View& residual,
                                const View& new_residual, const MhcCollapse& collapse,
                                const Output& grad_residual, const MhcUpdateGradients& update_gradients,
                                const MhcCollapseGradients& collapse_gradients) {
  Call call(context, "mhc_post_collapse_backward");
  const Residual input(call, residual);
  const MhcShape& shape = input.shape();
  MhcPostBackwardProblem post = post_backward_of(input, update, grad_residual, update_gradients);
  post.grad = input.streams(grad_new_residual, "grad_new_residual");
  post.pre = input.floats(collapse.pre, "pre", {shape.streams});
  MhcCollapseBackwardProblem problem{
      .shape = shape,
      .residual = input.streams(new_residual, "new_residual"),
      .gates = {.norm = norm_of(call, shape, collapse.norm_weight, collapse.norm_eps, Pass::Backward),
                .given_pre = post.pre,
                .streams = shape.streams},
      .grad_layer_input = input.hidden_rows(grad_layer_input, "grad_layer_input"),
      .grad_weights = input.float_output(collapse_gradients.pre, "gradients.pre", {shape.streams}),
      .grad_collapsed = post.grad_x,
      .grad_collapsed_stride = shape.hidden};
  Sums sums;
  if (collapse.norm_weight) add_norm(call, collapse_gradients.norm_weight, problem, sums);
  post.grad_collapsed = problem.collapsed_gradient();
  call.run(problem);
  call.run(post);
  for (const ColumnSumProblem& sum : sums) call.run(sum);
}

}  // namespace moesaic

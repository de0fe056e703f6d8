#include "core/column_sum.h"
#include "cuda/device.h"
#include "mhc/arguments.h"

namespace moesaic {
namespace {

using Sums = std::vector<ColumnSumTask>;

// More chunks of tokens give the last step more blocks, and the gradient of fn more partial sums to add.
void cut_into_chunks(const Context& context, MhcPreBackwardTask& task) {
  const MhcShape& shape = task.shape;
  int64_t most = 1;
  int64_t shortest = 256;
  if (context.device.kind == Device::Kind::Cuda) {
    const cuda::DeviceInfo device = cuda::device_info(context);
    task.tuned = shape.is_tuned() && device.shared_bytes >= MhcPreBackwardTask::kTunedSharedBytes;
    most = 16;
    if (task.tuned) {
      // A multiprocessor holds one block. Memory is kept busy by most of them, in one wave or else in
      // several.
      const int64_t spans = ceil_div(shape.hidden, MhcPreBackwardTask::kTunedSpan);
      const bool one_wave = device.multiprocessors % spans < device.multiprocessors / 5;
      most = device.multiprocessors * (one_wave ? 1 : 4) / spans;
      shortest = 64;
    }
  }
  task.chunk_tokens =
      larger(round_up(ceil_div(shape.tokens, larger<int64_t>(most, 1)), MhcPreBackwardTask::kTile), shortest);
  task.chunks = ceil_div(shape.tokens, task.chunk_tokens);
}

// All but `grad_residual`.
MhcPreBackwardTask pre_backward_of(const Context& context, Call& call, const Residual& input,
                                   const Streams& projected, const MhcOutputGradients& incoming,
                                   const Gates& gates, const View& saved) {
  const MhcShape& shape = input.shape();
  const int n = shape.streams;
  MhcPreBackwardTask task{
      .shape = shape,
      .residual = projected,
      .gates = gates,
      .saved = input.floats(saved, "saved", {gates.sums_width()}),
      .grad_layer_input = input.hidden_rows(incoming.layer_input, "incoming.layer_input"),
      .grad_post = input.floats(incoming.post, "incoming.post", {n, 1}),
      .grad_comb = input.floats(incoming.comb, "incoming.comb", {n, n}),
      .grad_pre = input.floats(incoming.pre, "incoming.pre", {n}),
      .grad_through = incoming.residual ? input.streams(*incoming.residual, "incoming.residual") : Streams{}};
  cut_into_chunks(context, task);
  task.terms = call.scratch<float>(shape.tokens * task.terms_width());
  task.gate_terms = call.scratch<float>(shape.tokens * task.gate_terms_width());
  task.fn_partials = call.scratch<float>(task.chunks * gates.rows * shape.offset(1, 0));
  return task;
}

// Gives the task its outputs but `grad_residual`, and returns the sums that finish them.
Sums add_weight_gradients(Call& call, const Residual& input, const MhcWeights& weights,
                          const MhcOptions& options, const MhcPreGradients& gradients,
                          MhcPreBackwardTask& task) {
  const MhcShape& shape = task.shape;
  task.grad_collapse = options.pre ? input.float_output(gradients.pre, "gradients.pre", {shape.streams})
                                   : call.scratch<float>(shape.tokens * shape.streams);
  Sums sums;
  const auto sum_into = [&](const Output& output, const char* name, const View& like, const float* terms,
                            int64_t rows, int64_t stride) {
    sums.push_back({terms, 1, rows, stride, like.shape.product(),
                    call.output(output, name, DType::Float32, like.shape), DType::Float32});
  };
  sum_into(gradients.fn, "gradients.fn", weights.fn, task.fn_partials, task.chunks,
           weights.fn.shape.product());
  const int64_t run = call.on_cuda() ? MhcPreBackwardTask::kCudaGateRun : 1;
  const int64_t runs = ceil_div(shape.tokens, run);
  const float* scale_terms = task.gate_terms == nullptr ? nullptr : task.gate_terms + task.gates.rows;
  sum_into(gradients.base, "gradients.base", weights.base, task.gate_terms, runs,
           run * task.gate_terms_width());
  sum_into(gradients.scale, "gradients.scale", weights.scale, scale_terms, runs,
           run * task.gate_terms_width());
  task.grad_collapsed_rows = task.grad_layer_input;
  if (weights.norm_weight) {
    task.grad_collapsed = call.scratch<char>(shape.tokens * shape.hidden * size_of(shape.dtype));
    task.grad_collapsed_rows = {static_cast<const char*>(task.grad_collapsed),
                                int64_t{shape.hidden} * size_of(shape.dtype)};
    task.norm_terms = call.scratch<float>(shape.tokens * shape.hidden);
    sum_into(gradients.norm_weight, "gradients.norm_weight", *weights.norm_weight, task.norm_terms,
             shape.tokens, shape.hidden);
  }
  return sums;
}

// All but `grad`.
MhcPostBackwardTask post_backward_of(const Residual& input, const MhcUpdate& update,
                                     const Output& grad_residual, const MhcUpdateGradients& gradients) {
  const int n = input.shape().streams;
  return {
      .forward = update_of(input, update),
      .grad_x = input.hidden_output(gradients.x, "update_gradients.x"),
      .grad_residual = input.streams_output(grad_residual, "the gradient of residual"),
      .grad_post = input.float_output(gradients.post, "update_gradients.post", post_tail(input, update.post)),
      .grad_comb = input.float_output(gradients.comb, "update_gradients.comb", {n, n})};
}

void fuse(Call& call, const MhcPostBackwardTask& update, MhcPreBackwardTask& task, Sums& sums) {
  const int64_t spans = ceil_div(task.shape.hidden, MhcPreBackwardTask::kTunedSpan);
  const auto partials_of = [&](float* gradient, int per_token) {
    const int64_t width = task.shape.tokens * per_token;
    auto* partials = call.scratch<float>(spans * width);
    sums.push_back({partials, 1, spans, width, width, gradient, DType::Float32});
    return partials;
  };
  task.mixes = true;
  task.grad_residual = update.grad_residual;
  task.update = update;
  task.update.grad_post = partials_of(update.grad_post, 4);
  task.update.grad_comb = partials_of(update.grad_comb, 16);
}

}  // namespace

void mhc_pre_backward(const Context& context, const MhcOutputGradients& incoming, const View& residual,
                      const MhcWeights& weights, const MhcOptions& options, const View& saved,
                      const MhcPreGradients& gradients) {
  Call call(context, "mhc_pre_backward");
  const Residual input(call, residual);
  const Gates gates = gates_of(call, input, weights, options, weights.scale.shape.product() == 1);
  MhcPreBackwardTask task = pre_backward_of(context, call, input, input.streams(), incoming, gates, saved);
  task.grad_residual = input.streams_output(gradients.residual, "gradients.residual");
  const Sums sums = add_weight_gradients(call, input, weights, options, gradients, task);
  call.run(task);
  for (const ColumnSumTask& sum : sums) call.run(sum);
}

void mhc_post_backward(const Context& context, const View& grad_new_residual, const MhcUpdate& update,
                       const View& residual, const Output& grad_residual,
                       const MhcUpdateGradients& update_gradients) {
  Call call(context, "mhc_post_backward");
  const Residual input(call, residual);
  const Streams grad = input.streams(grad_new_residual, "grad_new_residual");
  MhcPostBackwardTask task = post_backward_of(input, update, grad_residual, update_gradients);
  task.grad = grad;
  call.run(task);
}

void mhc_post_pre_backward(const Context& context, const MhcOutputGradients& incoming,
                           const MhcUpdate& update, const View& residual, const View& new_residual,
                           const MhcWeights& weights, const MhcOptions& options, const View& saved,
                           const MhcPreGradients& gradients, const MhcUpdateGradients& update_gradients) {
  Call call(context, "mhc_post_pre_backward");
  const Residual input(call, residual);
  const MhcShape& shape = input.shape();
  const Gates gates = gates_of(call, input, weights, options, false);
  MhcPreBackwardTask pre = pre_backward_of(context, call, input, input.streams(new_residual, "new_residual"),
                                           incoming, gates, saved);
  MhcPostBackwardTask post = post_backward_of(input, update, gradients.residual, update_gradients);
  Sums sums = add_weight_gradients(call, input, weights, options, gradients, pre);
  if (pre.tuned) {
    fuse(call, post, pre, sums);
  } else {
    pre.grad_residual = call.scratch<char>(shape.offset(shape.tokens, 0) * size_of(shape.dtype));
    post.grad = Streams::dense(pre.grad_residual, shape);
  }
  call.run(pre);
  if (!pre.mixes) call.run(post);
  for (const ColumnSumTask& sum : sums) call.run(sum);
}

}  // namespace moesaic

#include "moesaic/mhc.h"

#include <cfloat>

#include "core/call.h"
#include "core/column_sum.h"
#include "mhc/tasks.h"

namespace moesaic {
namespace {

constexpr int kTunedSliceWidth = 256;  // the weights of that many columns fill a block's registers
constexpr int kGeneralSliceWidth = 2048;
// More chunks of tokens give the gradient of fn more blocks, and more partial sums to add.
constexpr int64_t kShortestChunk = 256;
constexpr int64_t kMostChunks = 16;

// A call's residual, which sets the shapes of everything else.
class Residual {
 public:
  Residual(Call& call, const View& residual) : call_(call), view_(residual) {
    call.check_rank(residual, "residual", Accepts::Floating, 2);
    call.check_range(residual.shape[-2], "the streams of residual", 1, kMaxStreams);
    call.check_range(residual.shape[-1], "the hidden size of residual", 1, INT32_MAX / kMostProjections);
    shape_ = {residual.dtype, per_token({}).product(), static_cast<int>(residual.shape[-2]),
              static_cast<int>(residual.shape[-1])};
  }

  const MhcShape& shape() const { return shape_; }
  Dims per_token(const Dims& tail) const { return view_.shape.without_last(2).followed_by(tail); }

  Streams streams() const { return streams(view_, "residual"); }
  Streams streams(const View& view, const char* name) const {
    call_.check(view, name, view_.dtype, view_.shape);
    const View readable = call_.readable(view, 2, alignment());
    return {Call::rows_of(readable, 2), readable.strides[-2]};
  }
  Rows hidden_rows(const View& view, const char* name) const {
    call_.check(view, name, view_.dtype, per_token({shape_.hidden}));
    return Call::rows_of(call_.readable(view, 1, alignment()));
  }
  const float* floats(const std::optional<View>& view, const char* name, const Dims& tail) const {
    if (!view) return nullptr;
    call_.check(*view, name, Accepts::Floating, per_token(tail));
    return call_.dense_floats(*view);
  }

  void* streams_output(const Output& output, const char* name) const {
    return aligned_output(output, name, view_.shape);
  }
  void* hidden_output(const Output& output, const char* name) const {
    return aligned_output(output, name, per_token({shape_.hidden}));
  }
  float* float_output(const Output& output, const char* name, const Dims& tail) const {
    return call_.output<float>(output, name, DType::Float32, per_token(tail));
  }

 private:
  int alignment() const { return call_.on_cuda() && shape_.has_whole_vectors() ? 16 : 1; }
  void* aligned_output(const Output& output, const char* name, const Dims& shape) const {
    void* data = call_.output(output, name, view_.dtype, shape);
    call_.require(is_aligned(data, alignment()), name,
                  " must be aligned to 16 bytes, got a pointer that is not");
    return data;
  }

  Call& call_;
  const View& view_;
  MhcShape shape_{};
};

Dims post_tail(const Residual& residual, const View& post) {
  const int n = residual.shape().streams;
  return post.shape.rank() == residual.per_token({n}).rank() ? Dims{n} : Dims{n, 1};
}

MhcPostTask update_of(const Residual& residual, const MhcUpdate& update) {
  const int n = residual.shape().streams;
  return {residual.shape(), residual.streams(), residual.hidden_rows(update.x, "x"),
          residual.floats(update.post, "post", post_tail(residual, update.post)),
          residual.floats(update.comb, "comb", {n, n})};
}

Gates gates_of(Call& call, const Residual& residual, const MhcWeights& weights, const MhcOptions& options,
               bool head) {
  const MhcShape& shape = residual.shape();
  const int n = shape.streams;
  const int rows = head ? n : n * (n + 2);
  const auto weight = [&](const View& view, const char* name, const Dims& dims) {
    call.check(view, name, Accepts::Floating, dims);
    return call.dense_floats(view);
  };
  const auto epsilon = [&](double value, const char* name) {
    call.require(value >= 0 && value <= FLT_MAX, name, " must be finite and 0 or more, got ", value);
    return static_cast<float>(value);
  };
  call.check_range(options.sinkhorn_iters, "sinkhorn_iters", 1, INT32_MAX);
  call.require(!head || !options.pre, "pre has no meaning for the head, got one");
  return {.fn = weight(weights.fn, "fn", {rows, shape.offset(1, 0)}),
          .scale = weight(weights.scale, "scale", {head ? 1 : 3}),
          .base = weight(weights.base, "base", {rows}),
          .norm_weight =
              weights.norm_weight ? weight(*weights.norm_weight, "norm_weight", {shape.hidden}) : nullptr,
          .given_pre = residual.floats(options.pre, "pre", {n}),
          .streams = n,
          .rows = rows,
          .inverse_size = 1 / static_cast<float>(shape.offset(1, 0)),
          .rms_eps = epsilon(options.rms_eps, "rms_eps"),
          .hc_eps = epsilon(options.hc_eps, "hc_eps"),
          .norm_eps = epsilon(options.norm_eps, "norm_eps"),
          .sinkhorn_iters = static_cast<int>(options.sinkhorn_iters)};
}

void run_pre(Call& call, const Residual& residual, MhcPreTask task, const MhcPreOutputs& outputs) {
  const MhcShape& shape = task.shape;
  const int n = shape.streams;
  task.layer_input =
      residual.hidden_output(outputs.layer_input, task.gates.is_head() ? "hidden" : "layer_input");
  if (!task.gates.is_head()) {
    task.post = residual.float_output(outputs.post, "outputs.post", {n, 1});
    task.comb = residual.float_output(outputs.comb, "outputs.comb", {n, n});
  }
  if (outputs.pre) task.pre = residual.float_output(outputs.pre, "outputs.pre", {n});
  if (outputs.saved) task.saved = residual.float_output(outputs.saved, "saved", {task.gates.sums_width()});
  if (call.on_cuda()) {
    task.slice_width = shape.is_tuned() ? kTunedSliceWidth : kGeneralSliceWidth;
    task.slices = static_cast<int>(ceil_div(shape.hidden, task.slice_width));
    task.partials = call.scratch<float>(shape.tokens * task.slices * task.gates.sums_width());
    task.arrivals = call.scratch<uint32_t>(ceil_div(shape.tokens, MhcPreTask::kTile));
  }
  if (shape.tokens > 0) call.run(task);
}

void add_backward_scratch(Call& call, bool normed, MhcPreBackwardTask& task) {
  const MhcShape& shape = task.shape;
  if (normed) {
    task.grad_collapsed = call.scratch<char>(shape.tokens * shape.hidden * size_of(shape.dtype));
    task.norm_terms = call.scratch<float>(shape.tokens * shape.hidden);
  }
  task.terms = call.scratch<float>(shape.tokens * task.terms_width());
  task.gate_terms = call.scratch<float>(shape.tokens * (task.gates.rows + 3));
  const int64_t most_chunks = call.on_cuda() ? kMostChunks : 1;
  task.chunk_tokens = larger(round_up(ceil_div(shape.tokens, most_chunks), 16), kShortestChunk);
  task.chunks = ceil_div(shape.tokens, task.chunk_tokens);
  task.fn_partials = call.scratch<float>(task.chunks * task.gates.rows * shape.offset(1, 0));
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
  MhcPostTask task = update_of(input, update);
  task.new_residual = input.streams_output(new_residual, "new_residual");
  call.run(task);
}

void mhc_post_pre(const Context& context, const MhcUpdate& update, const View& residual,
                  const MhcWeights& weights, const MhcOptions& options, const Output& new_residual,
                  const MhcPreOutputs& outputs) {
  Call call(context, "mhc_post_pre");
  const Residual input(call, residual);
  MhcPreTask task{
      input.shape(), true, update_of(input, update), {}, gates_of(call, input, weights, options, false)};
  task.update.new_residual = input.streams_output(new_residual, "new_residual");
  task.residual = Streams::dense(task.update.new_residual, task.shape);
  run_pre(call, input, task, outputs);
}

void mhc_pre_backward(const Context& context, const MhcOutputGradients& incoming, const View& residual,
                      const MhcWeights& weights, const MhcOptions& options, const View& saved,
                      const MhcPreGradients& gradients) {
  Call call(context, "mhc_pre_backward");
  const Residual input(call, residual);
  const int n = input.shape().streams;
  const int64_t tokens = input.shape().tokens;
  const Gates gates = gates_of(call, input, weights, options, weights.scale.shape.product() == 1);
  MhcPreBackwardTask task{
      .shape = input.shape(),
      .residual = input.streams(),
      .gates = gates,
      .saved = input.floats(saved, "saved", {gates.sums_width()}),
      .grad_layer_input = input.hidden_rows(incoming.layer_input, "incoming.layer_input"),
      .grad_post = input.floats(incoming.post, "incoming.post", {n, 1}),
      .grad_comb = input.floats(incoming.comb, "incoming.comb", {n, n}),
      .grad_pre = input.floats(incoming.pre, "incoming.pre", {n}),
      .grad_through = incoming.residual ? input.streams(*incoming.residual, "incoming.residual") : Streams{},
      .grad_residual = input.streams_output(gradients.residual, "gradients.residual"),
      .grad_collapse = options.pre ? input.float_output(gradients.pre, "gradients.pre", {n})
                                   : call.scratch<float>(tokens * n)};
  add_backward_scratch(call, weights.norm_weight.has_value(), task);

  std::vector<ColumnSumTask> sums;
  const auto sum_into = [&](const Output& output, const char* name, const View& like, const float* terms,
                            int64_t rows, int64_t stride) {
    sums.push_back({terms, 1, rows, stride, like.shape.product(),
                    call.output(output, name, DType::Float32, like.shape), DType::Float32});
  };
  const float* scale_terms = task.gate_terms == nullptr ? nullptr : task.gate_terms + gates.rows;
  sum_into(gradients.fn, "gradients.fn", weights.fn, task.fn_partials, task.chunks,
           weights.fn.shape.product());
  sum_into(gradients.base, "gradients.base", weights.base, task.gate_terms, tokens, gates.rows + 3);
  sum_into(gradients.scale, "gradients.scale", weights.scale, scale_terms, tokens, gates.rows + 3);
  if (weights.norm_weight)
    sum_into(gradients.norm_weight, "gradients.norm_weight", *weights.norm_weight, task.norm_terms, tokens,
             task.shape.hidden);
  call.run(task);
  for (const ColumnSumTask& sum : sums) call.run(sum);
}

void mhc_post_backward(const Context& context, const View& grad_new_residual, const MhcUpdate& update,
                       const View& residual, const MhcPostGradients& gradients) {
  Call call(context, "mhc_post_backward");
  const Residual input(call, residual);
  const int n = input.shape().streams;
  call.run(
      MhcPostBackwardTask{update_of(input, update), input.streams(grad_new_residual, "grad_new_residual"),
                          input.hidden_output(gradients.x, "gradients.x"),
                          input.streams_output(gradients.residual, "gradients.residual"),
                          input.float_output(gradients.post, "gradients.post", post_tail(input, update.post)),
                          input.float_output(gradients.comb, "gradients.comb", {n, n})});
}

}  // namespace moesaic

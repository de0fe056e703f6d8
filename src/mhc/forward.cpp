#include "mhc/arguments.h"

namespace moesaic {
namespace {

constexpr int kGeneralSliceWidth = 2048;

void add_slices(Call& call, MhcPreTask& task) {
  const MhcShape& shape = task.shape;
  task.slice_width = shape.is_tuned() ? MhcPreTask::kTunedSliceWidth : kGeneralSliceWidth;
  task.slices = static_cast<int>(ceil_div(shape.hidden, task.slice_width));
  const int64_t partials = shape.tokens * task.slices * task.gates.sums_width();
  const int64_t blocks =
      smaller<int64_t>(ceil_div(shape.tokens, MhcPreTask::kTile) * task.slices, MhcPreTask::kMostBlocks);
  const int64_t mail_words = shape.is_tuned() ? blocks * MhcPreTask::kMailWords : 0;
  task.mail = call.scratch<uint64_t>(larger(mail_words, ceil_div(partials, 2)));
  task.rolls = call.scratch<uint32_t>(MhcPreTask::kMostBlocks);
  task.partials = reinterpret_cast<float*>(task.mail);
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
  if (call.on_cuda()) add_slices(call, task);
  if (shape.tokens > 0) call.run(task);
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

}  // namespace moesaic

#include "moesaic/log_probs.h"

#include "torch/frame.h"

namespace moesaic::torch {
namespace {

// What the backward pass needs too.
struct Inputs {
  View logits;
  View targets;
  LogProbsOptions options;
  bool with_entropy;

  explicit Inputs(Frame& frame) : logits(frame.tensor()), targets(frame.tensor()) {
    options.kept = frame.optional_tensor();
    options.ties = frame.choice<FilterTies>();
    options.vocab_size = frame.optional_integer();
    const std::optional<int64_t> entropy = frame.optional_integer();
    with_entropy = entropy.has_value();
    options.entropy = static_cast<Entropy>(entropy.value_or(0));
  }

  LogProbsOutputs read_filters(Frame& frame) {
    for (PerToken* setting : {&options.top_k, &options.top_p, &options.min_p, &options.temperature}) {
      setting->scalar = frame.number();
      setting->tensor = frame.optional_tensor();
    }
    options.keep_target = frame.flag();
    options.ignore_index = frame.integer();
    return {frame.output(0), frame.output_if(with_entropy, 1), frame.output_if(frame.flag(), 2)};
  }
};

Shard read_shard(Frame& frame) {
  return {static_cast<int>(frame.integer()), static_cast<int>(frame.integer()), frame.optional_integer()};
}

void forward_op(Frame& frame) {
  Inputs in(frame);
  const LogProbsOutputs outputs = in.read_filters(frame);
  log_probs(frame.context(), in.logits, in.targets, in.options, outputs);
}

void stage_op(Frame& frame) {
  Inputs in(frame);
  const LogProbsOutputs outputs = in.read_filters(frame);
  const Shard shard = read_shard(frame);
  const LogProbsStage stage{static_cast<int>(frame.integer()), frame.integer(), frame.tensor(),
                            frame.optional_tensor()};
  const Collective next = log_probs_stage(frame.context(), in.logits, in.targets, in.options, shard, stage,
                                          frame.output(3), outputs);
  frame.return_second(static_cast<int64_t>(next));
}

void backward_op(Frame& frame) {
  const Inputs in(frame);
  const Shard shard = read_shard(frame);
  const View saved = frame.tensor();
  const View grad_log_probs = frame.tensor();
  const std::optional<View> grad_entropy = frame.optional_tensor();
  log_probs_backward(frame.context(), grad_log_probs, grad_entropy, in.logits, in.targets, in.options, shard,
                     saved, frame.output(0));
}

}  // namespace

void define_log_probs(Library& library) {
  const std::string inputs =
      "Tensor logits, Tensor targets, Tensor? kept, int ties, int? vocab_size, int? entropy";
  const std::string filters =
      ", float top_k, Tensor? top_ks, float top_p, Tensor? top_ps, float min_p, Tensor? min_ps, float "
      "temperature, "
      "Tensor? temperatures, bool keep_target, int ignore_index, bool save";
  const std::string shard = ", int rank, int ranks, int? vocab_start";
  library.define<forward_op>("log_probs(" + inputs + filters + ")");
  library.define<stage_op>("log_probs_stage(" + inputs + filters + shard +
                               ", int index, int first_token, Tensor(a!) state, Tensor? received)",
                           "(Tensor[], int)");
  library.define<backward_op>("log_probs_backward(" + inputs + shard +
                              ", Tensor saved, Tensor grad_log_probs, Tensor? grad_entropy)");
}

}  // namespace moesaic::torch

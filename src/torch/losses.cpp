#include "moesaic/losses.h"

#include "torch/frame.h"

namespace moesaic::torch {
namespace {

// The same ops serve both losses; the z-loss is the one without a top_k.
struct LossInputs {
  std::vector<View> logits;
  std::optional<int64_t> top_k;
  BalanceOptions options;

  explicit LossInputs(Frame& frame)
      : logits(frame.tensors()),
        top_k(frame.optional_integer()),
        options{frame.optional_tensor(), frame.choice<Score>(), frame.choice<LossScope>()} {}
};

void loss_op(Frame& frame) {
  const LossInputs in(frame);
  if (in.top_k)
    return balance_loss(frame.context(), in.logits, *in.top_k, in.options, frame.output(0), frame.output(1));
  z_loss(frame.context(), in.logits, in.options.mask, frame.output(0), frame.output(1));
}

void statistics_op(Frame& frame) {
  const LossInputs in(frame);
  if (in.top_k)
    return balance_loss_statistics(frame.context(), in.logits, *in.top_k, in.options, frame.output(0));
  z_loss_statistics(frame.context(), in.logits, in.options.mask, frame.output(0));
}

void finish_op(Frame& frame) {
  const View total = frame.tensor();
  const std::optional<View> own = frame.optional_tensor();
  finish_loss(frame.context(), total, own, frame.output(0), frame.output(1));
}

void backward_op(Frame& frame) {
  const LossInputs in(frame);
  const View grad_loss = frame.tensor();
  const View coefficients = frame.tensor();
  if (in.top_k)
    return balance_loss_backward(frame.context(), grad_loss, in.logits, in.options, coefficients,
                                 frame.output(0));
  z_loss_backward(frame.context(), grad_loss, in.logits, in.options.mask, coefficients, frame.output(0));
}

}  // namespace

void define_losses(Library& library) {
  const std::string inputs = "Tensor[] logits, int? top_k, Tensor? mask, int score, int scope";
  library.define<loss_op>("loss(" + inputs + ")");
  library.define<statistics_op>("loss_statistics(" + inputs + ")");
  library.define<finish_op>("finish_loss(Tensor total, Tensor? own)");
  library.define<backward_op>("loss_backward(" + inputs + ", Tensor grad_loss, Tensor coefficients)");
}

}  // namespace moesaic::torch

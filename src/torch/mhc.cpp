#include "moesaic/mhc.h"

#include "torch/frame.h"

namespace moesaic::torch {
namespace {

struct PreInputs {
  View residual;
  MhcWeights weights;
  MhcOptions options;

  explicit PreInputs(Frame& frame)
      : residual(frame.tensor()),
        weights{frame.tensor(), frame.tensor(), frame.tensor(), frame.optional_tensor()} {
    options.pre = frame.optional_tensor();
    options.rms_eps = frame.number();
    options.hc_eps = frame.number();
    options.sinkhorn_iters = frame.integer();
    options.norm_eps = frame.number();
  }
};

MhcUpdate read_update(Frame& frame) { return {frame.tensor(), frame.tensor(), frame.tensor()}; }

// Output 0 is left for the new residual.
MhcPreOutputs read_outputs(Frame& frame) {
  return {frame.output(1), frame.output(2), frame.output(3), frame.output_if(frame.flag(), 4),
          frame.output_if(frame.flag(), 5)};
}

void pre_op(Frame& frame) {
  const PreInputs in(frame);
  const MhcPreOutputs outputs = read_outputs(frame);
  mhc_pre(frame.context(), in.residual, in.weights, in.options, outputs);
}

void post_pre_op(Frame& frame) {
  const PreInputs in(frame);
  const MhcPreOutputs outputs = read_outputs(frame);
  const MhcUpdate update = read_update(frame);
  mhc_post_pre(frame.context(), update, in.residual, in.weights, in.options, frame.output(0), outputs);
}

void head_op(Frame& frame) {
  const PreInputs in(frame);
  const bool save = frame.flag();
  mhc_head(frame.context(), in.residual, in.weights, in.options, frame.output(0), frame.output_if(save, 1));
}

void post_op(Frame& frame) {
  const View residual = frame.tensor();
  const MhcUpdate update = read_update(frame);
  mhc_post(frame.context(), update, residual, frame.output(0));
}

MhcOutputGradients read_incoming(Frame& frame) {
  return {frame.tensor(), frame.optional_tensor(), frame.optional_tensor(), frame.optional_tensor(),
          frame.optional_tensor()};
}
MhcPreGradients pre_gradients(Frame& frame) {
  return {frame.output(0), frame.output(1), frame.output(2),
          frame.output(3), frame.output(4), frame.output(5)};
}
MhcUpdateGradients update_gradients(Frame& frame) {
  return {frame.output(6), frame.output(7), frame.output(8)};
}

void pre_backward_op(Frame& frame) {
  const PreInputs in(frame);
  const View saved = frame.tensor();
  const MhcOutputGradients incoming = read_incoming(frame);
  mhc_pre_backward(frame.context(), incoming, in.residual, in.weights, in.options, saved,
                   pre_gradients(frame));
}

void post_pre_backward_op(Frame& frame) {
  const PreInputs in(frame);
  const View saved = frame.tensor();
  const MhcOutputGradients incoming = read_incoming(frame);
  const MhcUpdate update = read_update(frame);
  const View new_residual = frame.tensor();
  mhc_post_pre_backward(frame.context(), incoming, update, in.residual, new_residual, in.weights, in.options,
                        saved, pre_gradients(frame), update_gradients(frame));
}

void post_backward_op(Frame& frame) {
  const View residual = frame.tensor();
  const MhcUpdate update = read_update(frame);
  const View grad = frame.tensor();
  mhc_post_backward(frame.context(), grad, update, residual, frame.output(0), update_gradients(frame));
}

}  // namespace

void define_mhc(Library& library) {
  const std::string inputs =
      "Tensor residual, Tensor fn, Tensor scale, Tensor base, Tensor? norm_weight, Tensor? pre, "
      "float rms_eps, float hc_eps, int sinkhorn_iters, float norm_eps";
  const std::string backward_inputs =
      inputs +
      ", Tensor saved, Tensor grad_layer_input, "
      "Tensor? grad_post, Tensor? grad_comb, Tensor? grad_pre, Tensor? grad_residual";
  const std::string update = "Tensor x, Tensor post, Tensor comb";
  library.define<pre_op>("mhc_pre(" + inputs + ", bool return_pre, bool save)");
  library.define<post_pre_op>("mhc_post_pre(" + inputs + ", bool return_pre, bool save, " + update + ")");
  library.define<head_op>("mhc_head(" + inputs + ", bool save)");
  library.define<post_op>("mhc_post(Tensor residual, " + update + ")");
  library.define<pre_backward_op>("mhc_pre_backward(" + backward_inputs + ")");
  library.define<post_pre_backward_op>("mhc_post_pre_backward(" + backward_inputs + ", " + update +
                                       ", Tensor new_residual)");
  library.define<post_backward_op>("mhc_post_backward(Tensor residual, " + update + ", Tensor grad)");
}

}  // namespace moesaic::torch

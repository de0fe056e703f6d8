#include "moesaic/quantize.h"

#include "torch/frame.h"

namespace moesaic::torch {
namespace {

struct SwigluInputs {
  View x;
  SwigluOptions activation;
  std::optional<View> counts;

  explicit SwigluInputs(Frame& frame)
      : x(frame.tensor()),
        activation{frame.optional_number(), frame.optional_tensor()},
        counts(frame.optional_tensor()) {}
};

template <bool kInto>
void quantize_op(Frame& frame) {
  const SwigluInputs in(frame);
  const bool fused = frame.flag();
  const QuantizeOptions options{
      frame.integer(), frame.choice<DType>(), frame.choice<ScaleLayout>(), frame.flag(),
      in.counts,       frame.number(),        frame.choice<Rounding>()};
  const Output q = kInto ? Output(frame.tensor()) : frame.output(0);
  const Output scales = kInto ? Output(frame.tensor()) : frame.output(1);
  if (fused) return swiglu_quantize(frame.context(), in.x, in.activation, options, q, scales);
  quantize(frame.context(), in.x, options, q, scales);
}

void swiglu_op(Frame& frame) {
  const SwigluInputs in(frame);
  swiglu(frame.context(), in.x, in.activation, in.counts, frame.output(0));
}

void swiglu_backward_op(Frame& frame) {
  const SwigluInputs in(frame);
  const View grad_y = frame.tensor();
  swiglu_backward(frame.context(), grad_y, in.x, in.activation, in.counts, frame.output(0),
                  frame.output_if(in.activation.weights.has_value(), 1));
}

void dequantize_op(Frame& frame) {
  const View q = frame.tensor();
  const View scales = frame.tensor();
  const int64_t group_size = frame.integer();
  const auto dtype = frame.choice<DType>();
  const std::optional<View> counts = frame.optional_tensor();
  dequantize(frame.context(), q, scales, group_size, dtype, counts, frame.output(0));
}

}  // namespace

void define_quantize(Library& library) {
  const std::string inputs = "Tensor x, float? limit, Tensor? weights, Tensor? counts";
  const std::string quantized =
      inputs +
      ", bool fused, int group_size, int dtype, int scale_layout, bool pow2, float eps, int rounding";
  library.define<quantize_op<false>>("quantize(" + quantized + ")");
  library.define<quantize_op<true>>("quantize_into(" + quantized + ", Tensor(a!) q, Tensor(b!) scales)",
                                    "()");
  library.define<swiglu_op>("swiglu(" + inputs + ")");
  library.define<swiglu_backward_op>("swiglu_backward(" + inputs + ", Tensor grad_y)");
  library.define<dequantize_op>(
      "dequantize(Tensor q, Tensor scales, int group_size, int dtype, Tensor? counts)");
}

}  // namespace moesaic::torch

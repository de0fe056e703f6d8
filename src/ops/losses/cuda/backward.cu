// The router losses, backward. A block takes one chunk of rows (rows.cuh) and a lane group one row, with the
// coefficients of its experts in registers. It recomputes the probabilities, so the forward pass saves
// nothing per row.
#include "ops/losses/cuda/rows.cuh"

namespace moesaic {
namespace {

using namespace gpu;

template <class Lanes, class Spec>
__global__ void __launch_bounds__(kMaxLossThreads<Lanes>)
    backward_kernel(const __grid_constant__ LossBackwardProblem problem, bool vectorized) {
  const LossInputs& inputs = problem.inputs;
  const RowOptions options = RowOptions::of<Lanes, Spec>(inputs, vectorized);
  const LossChunk& chunk = chunk_of_block(inputs);
  pdl_trigger_and_wait();
  const float grad_loss = *problem.grad_loss;
  typename Lanes::Floats slopes;
  Lanes::each([&](int j) {
    slopes[j] = problem.coefficients[options.z ? 0
                                               : chunk.segment * options.experts +
                                                     min(Lanes::expert(j), options.experts - 1)];
  });
  for_each_row<Lanes>(
      inputs, chunk, options, kMaxLossThreads<Lanes>,
      [&](int64_t token, float weight, const typename Lanes::Floats& logits) {
        typename Lanes::Floats grads;
        const float top = Lanes::top(logits);
        Lanes::score(options.score, logits, top, grads);
        float dot = 0;
        Lanes::each([&](int j) { dot = fmaf(grads[j], slopes[j], dot); });
        const float sum = Lanes::sum(grads);
        const float inverse = inverse_score_sum(options.score, sum);
        const float mean = options.z ? 0 : Lanes::sum(dot) * inverse;
        float gain = weight * grad_loss * inverse;
        if (options.z) gain *= 2 * (top + logf(sum));
        if (options.score != Score::Softmax)
          Lanes::each([&](int j) { grads[j] = raw_score_slope(options.score, logits[j], grads[j]); });
        Lanes::each([&](int j) { grads[j] = weight == 0 ? 0 : grads[j] * gain * (slopes[j] - mean); });
        if (token >= chunk.end) return;
        with_float_type(options.dtype, [&](auto type) {
          auto* row = static_cast<decltype(type)*>(problem.grad_logits) +
                      (problem.first_rows[chunk.layer] + token) * options.experts;
          Lanes::store(row, options.experts, options.vectorized, grads);
        });
      });
}

}  // namespace

template <>
void LossBackwardProblem::run<Backend::Cuda>(const Context& context) const {
  with_loss_specialization(inputs, is_aligned(grad_logits), false,
                           [&]<class Lanes, class Spec>(Lanes, Spec, bool vectorized) {
                             launch(context, backward_kernel<Lanes, Spec>,
                                    {inputs.chunks(), kMaxLossThreads<Lanes>}, *this, vectorized);
                           });
}

}  // namespace moesaic

// Recomputes the probabilities, so the forward pass saves nothing per row.
#include "losses/cuda/rows.cuh"

namespace moesaic {
namespace {

using namespace cuda;

template <class Team, class Known>
__global__ void __launch_bounds__(kLossThreads)
    backward_kernel(const __grid_constant__ LossBackwardTask task, bool whole) {
  await_inputs();
  const LossInputs& inputs = task.inputs;
  const RowOptions options = RowOptions::of<Team, Known>(inputs, whole);
  const LossChunk chunk = inputs.chunk(blockIdx.x);
  const float grad_loss = *task.grad_loss;
  typename Team::Floats slopes;
  Team::each([&](int j) {
    slopes[j] = task.coefficients[options.z ? 0
                                            : chunk.segment * options.experts +
                                                  min(Team::first() + j, options.experts - 1)];
  });
  for_each_row<Team>(
      inputs, chunk, options, [&](int64_t token, float weight, const typename Team::Floats& logits) {
        typename Team::Floats grads;
        const float top = Team::top(logits);
        Team::score(options.score, logits, top, grads);
        float dot = 0;
        Team::each([&](int j) { dot = fmaf(grads[j], slopes[j], dot); });
        const float sum = Team::sum(grads);
        const float inverse = inverse_score_sum(options.score, sum);
        const float mean = options.z ? 0 : Team::sum(dot) * inverse;
        float gain = weight * grad_loss * inverse;
        if (options.z) gain *= 2 * (top + logf(sum));
        if (options.score != Score::Softmax)
          Team::each([&](int j) { grads[j] = raw_score_slope(options.score, logits[j], grads[j]); });
        Team::each([&](int j) { grads[j] = weight == 0 ? 0 : grads[j] * gain * (slopes[j] - mean); });
        if (token >= chunk.end) return;
        with_float_type(options.dtype, [&](auto type) {
          auto* row = static_cast<decltype(type)*>(task.grad_logits) +
                      (chunk.layer.first_row + token) * options.experts;
          Team::store(row, options.experts, options.whole, grads);
        });
      });
}

}  // namespace

template <>
void LossBackwardTask::run<Backend::Cuda>(const Context& context) const {
  with_loss_build(inputs, is_aligned(grad_logits), [&](auto team, auto known, bool whole) {
    launch(context, backward_kernel<decltype(team), decltype(known)>, {inputs.chunks(), kLossThreads}, *this,
           whole);
  });
}

}  // namespace moesaic

// Recomputes the probabilities, so the forward pass saves nothing per row.
#include "losses/cuda/rows.cuh"

namespace moesaic {
namespace {

using namespace cuda;

template <class Team>
__global__ void __launch_bounds__(kLossThreads)
    backward_kernel(const __grid_constant__ LossBackwardTask task, bool whole) {
  await_inputs();
  const LossInputs& inputs = task.inputs;
  const LossChunk chunk = inputs.chunk(blockIdx.x);
  const float grad_loss = *task.grad_loss;
  typename Team::Floats slopes;
  Team::each([&](int j) {
    slopes[j] = task.coefficients[inputs.z ? 0
                                           : chunk.segment * inputs.experts +
                                                 min(Team::first() + j, inputs.experts - 1)];
  });
  for_each_row<Team>(
      inputs, chunk, whole, [&](int64_t token, float weight, const typename Team::Floats& logits) {
        typename Team::Floats grads;
        const float top = Team::top(logits);
        Team::score(inputs.score, logits, top, grads);
        float dot = 0;
        Team::each([&](int j) { dot = fmaf(grads[j], slopes[j], dot); });
        const float sum = Team::sum(grads);
        const float inverse = inputs.inverse_sum(sum);
        const float mean = inputs.z ? 0 : Team::sum(dot) * inverse;
        float gain = weight * grad_loss * inverse;
        if (inputs.z) gain *= 2 * (top + logf(sum));
        if (inputs.score != Score::Softmax)
          Team::each([&](int j) { grads[j] = raw_score_slope(inputs.score, logits[j], grads[j]); });
        Team::each([&](int j) { grads[j] = weight == 0 ? 0 : grads[j] * gain * (slopes[j] - mean); });
        if (token >= chunk.end) return;
        with_float_type(inputs.dtype, [&](auto type) {
          auto* row = static_cast<decltype(type)*>(task.grad_logits) +
                      (chunk.layer.first_row + token) * inputs.experts;
          Team::store(row, inputs.experts, whole, grads);
        });
      });
}

}  // namespace

template <>
void LossBackwardTask::run<Backend::Cuda>(const Context& context) const {
  with_expert_team(inputs.experts, [&](auto team) {
    using Team = decltype(team);
    launch(context, backward_kernel<Team>, {inputs.chunks(), kLossThreads}, *this,
           all_whole<Team>(inputs) && is_aligned(grad_logits));
  });
}

}  // namespace moesaic

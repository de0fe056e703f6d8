#include "losses/cuda/rows.cuh"

namespace moesaic {
namespace {

using namespace cuda;

template <class Team>
__device__ __forceinline__ void count_picks(int top_k, DType dtype, const typename Team::Floats& logits,
                                            float weight, typename Team::Floats& picks) {
  typename Team::Keys keys;
  Team::each([&](int j) { keys[j] = Team::tagged(ordered_key(logits[j]), j, Team::kIndexMask); });
  uint32_t bound = 0;
#pragma unroll 4
  for (int r = 0; r < top_k; ++r) bound = Team::next_below(keys, bound);
  // Only float32 loses bits to the tag, and only the last pick against the first loser matters.
  if (dtype == DType::Float32 &&
      __any_sync(kAllLanes, Team::may_tie(bound, Team::next_below(keys, bound)) && weight != 0)) {
    Team::each([&](int j) { keys[j] = expert_key(logits[j]); });
#pragma unroll 1
    for (int r = 0; r < top_k; ++r) Team::pop_best(keys, Team::kIndexMask);
    Team::each([&](int j) { keys[j] = keys[j] == 0; });
    bound = 1;
  }
  Team::each([&](int j) {
    if (keys[j] >= bound) picks[j] += weight;
  });
}

// Adds one value per expert over the block's teams: by shuffles within a warp, then warp after warp.
template <class Team>
__device__ __forceinline__ void sum_over_teams(typename Team::Floats& values, int experts, float* output) {
  constexpr int kWarps = kLossThreads / kWarp;
  constexpr int kPerPass = smaller(Team::kPerLane, 32);  // bounds the shared memory of the widest rows
  __shared__ float of_warp[kWarps][kPerPass * Team::kLanes];
#pragma unroll 1
  for (int base = 0; base < Team::kPerLane; base += kPerPass) {
    __syncthreads();
#pragma unroll
    for (int j = 0; j < kPerPass; ++j) {
      float value = values[kPerPass == Team::kPerLane ? j : base + j];
#pragma unroll
      for (int distance = Team::kLanes; distance < kWarp; distance *= 2)
        value += __shfl_xor_sync(kAllLanes, value, distance);
      if (lane_id() < Team::kLanes) of_warp[threadIdx.x / kWarp][lane_id() * kPerPass + j] = value;
    }
    __syncthreads();
    for (int i = threadIdx.x; i < kPerPass * Team::kLanes; i += kLossThreads) {
      float sum = 0;
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp) sum += of_warp[warp][i];
      const int expert = i / kPerPass * Team::kPerLane + base + i % kPerPass;
      if (expert < experts) output[expert] = sum;
    }
  }
}

template <class Team, class Known>
__global__ void __launch_bounds__(kLossThreads)
    partials_kernel(const __grid_constant__ LossPartialsTask task, bool whole) {
  await_inputs();
  const LossInputs& inputs = task.inputs;
  const RowOptions options = RowOptions::of<Team, Known>(inputs, whole);
  typename Team::Floats probabilities = {};
  typename Team::Floats picks = {};
  float squares = 0;
  float rows = 0;
  for_each_row<Team>(
      inputs, inputs.chunk(blockIdx.x), options,
      [&](int64_t, float weight, const typename Team::Floats& logits) {
        if (Team::kLanes == kWarp && weight == 0) return;
        rows += weight;
        typename Team::Floats scores;
        const float top = Team::top(logits);
        Team::score(options.score, logits, top, scores);
        const float sum = Team::sum(scores);
        if (options.z) {
          const float logsumexp = top + logf(sum);
          squares = fmaf(weight * logsumexp, logsumexp, squares);
          return;
        }
        const float share = weight * inverse_score_sum(options.score, sum);
        Team::each([&](int j) { probabilities[j] = fmaf(scores[j], share, probabilities[j]); });
        count_picks<Team>(inputs.top_k, options.dtype, logits, weight, picks);
      });

  float* sums = task.partials + int64_t{blockIdx.x} * inputs.sums_width();
  rows = reduce_block(Team::lane() == 0 ? rows : 0, Sum{});
  if (threadIdx.x == 0) sums[inputs.sums_width() - 1] = rows;
  if (options.z) {
    squares = reduce_block(Team::lane() == 0 ? squares : 0, Sum{});
    if (threadIdx.x == 0) sums[0] = squares;
    return;
  }
  sum_over_teams<Team>(probabilities, options.experts, sums);
  sum_over_teams<Team>(picks, options.experts, sums + options.experts);
}

__global__ void __launch_bounds__(kMostThreads) finish_kernel(const __grid_constant__ LossFinishTask task) {
  await_inputs();
  int live = 0;
  for (int64_t segment = threadIdx.x; segment < task.segments; segment += blockDim.x)
    live += task.weight(segment) != 0;
  live = reduce_block(live, Sum{});
  double sum = 0;
  for (int64_t i = threadIdx.x; i < task.segments * task.columns(); i += blockDim.x) {
    sum += task.term(i / task.columns(), static_cast<int>(i % task.columns()), live);
  }
  sum = reduce_block(sum, Sum{});
  if (threadIdx.x == 0) *task.loss = static_cast<float>(sum);
}

}  // namespace

template <>
void LossPartialsTask::run<Backend::Cuda>(const Context& context) const {
  with_loss_build(inputs, true, [&](auto team, auto known, bool whole) {
    launch(context, partials_kernel<decltype(team), decltype(known)>, {inputs.chunks(), kLossThreads}, *this,
           whole);
  });
}

template <>
void LossFinishTask::run<Backend::Cuda>(const Context& context) const {
  launch(context, finish_kernel, {1, threads_for(segments * columns())}, *this);
}

}  // namespace moesaic

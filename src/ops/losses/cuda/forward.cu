// The router losses, forward. A block takes one chunk of rows (rows.cuh), and all its warps have the same
// role. Each lane adds its experts' probabilities and picks up in registers. At the end the warps add theirs
// through shared memory, a float for each warp and expert, into the chunk's row of partial sums. A column sum
// follows, and then `finish_kernel` turns the sums into the loss.
#include "ops/losses/cuda/rows.cuh"

namespace moesaic {
namespace {

using namespace gpu;

template <class Lanes>
__device__ __forceinline__ void count_picks(int top_k, DType dtype, const typename Lanes::Floats& logits,
                                            float weight, typename Lanes::Floats& picks) {
  typename Lanes::Keys keys;
  Lanes::each([&](int j) { keys[j] = Lanes::tagged(ordered_key(logits[j]), j, Lanes::kIndexMask); });
  uint32_t bound = 0;
#pragma unroll 4
  for (int r = 0; r < top_k; ++r) bound = Lanes::next_below(keys, bound);
  // Only float32 loses bits to the tag, and only the last pick against the first loser matters.
  if (dtype == DType::Float32 &&
      __any_sync(kAllLanes, Lanes::may_tie(bound, Lanes::next_below(keys, bound)) && weight != 0)) {
    Lanes::each([&](int j) { keys[j] = ranking_key(logits[j]); });
#pragma unroll 1
    for (int r = 0; r < top_k; ++r) Lanes::pop_best(keys, Lanes::kIndexMask);
    Lanes::each([&](int j) { keys[j] = keys[j] == 0; });
    bound = 1;
  }
  Lanes::each([&](int j) {
    if (keys[j] >= bound) picks[j] += weight;
  });
}

// Returns whether all ids are in range.
template <class Lanes>
__device__ __forceinline__ bool count_given_picks(const LossPartialsProblem& problem, int layer,
                                                  int64_t token, float weight,
                                                  typename Lanes::Floats& picks) {
  bool in_range = true;
  for (int r = 0; r < problem.inputs.top_k; ++r) {
    const int64_t id = problem.id(layer, token, r);
    in_range &= id >= -1 && id < problem.inputs.experts;
    Lanes::each([&](int j) {
      if (Lanes::expert(j) == static_cast<int>(id)) picks[j] += weight;
    });
  }
  return in_range;
}

// Adds one value per expert over the block's lane groups: by shuffles within a warp, then warp after warp.
template <class Lanes>
__device__ __forceinline__ void sum_over_lane_groups(typename Lanes::Floats& values, int experts,
                                                     float* output) {
  if constexpr (Lanes::kFillsBlock) {
    Lanes::store(output, experts, false, values);
  } else {
    constexpr int kWarps = kLossThreads<Lanes> / kWarp;
    __shared__ float of_warp[kWarps][Lanes::kCapacity];
    __syncthreads();
    Lanes::each([&](int j) {
      float value = values[j];
#pragma unroll
      for (int distance = Lanes::kLanes; distance < kWarp; distance *= 2)
        value += __shfl_xor_sync(kAllLanes, value, distance);
      if (lane_id() < Lanes::kLanes) of_warp[threadIdx.x / kWarp][Lanes::expert(j)] = value;
    });
    __syncthreads();
    for (int expert = threadIdx.x; expert < experts; expert += kLossThreads<Lanes>) {
      float sum = 0;
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp) sum += of_warp[warp][expert];
      output[expert] = sum;
    }
  }
}

template <class Lanes, class Spec>
__global__ void __launch_bounds__(kLossThreads<Lanes>)
    partials_kernel(const __grid_constant__ LossPartialsProblem problem, bool vectorized) {
  pdl_trigger_and_wait();
  const LossInputs& inputs = problem.inputs;
  const RowOptions options = RowOptions::of<Lanes, Spec>(inputs, vectorized);
  const LossChunk chunk = inputs.chunk(blockIdx.x);
  if (threadIdx.x == 0) problem.note_segment(blockIdx.x, chunk);
  typename Lanes::Floats probabilities = {};
  typename Lanes::Floats picks = {};
  float squares = 0;
  float rows = 0;
  for_each_row<Lanes>(
      inputs, chunk, options, [&](int64_t token, float weight, const typename Lanes::Floats& logits) {
        if (Lanes::kLanes >= kWarp && weight == 0) return;
        rows += weight;
        typename Lanes::Floats scores;
        const float top = Lanes::top(logits);
        Lanes::score(options.score, logits, top, scores);
        const float sum = Lanes::sum(scores);
        if (options.z) {
          const float logsumexp = top + logf(sum);
          squares = fmaf(weight * logsumexp, logsumexp, squares);
          return;
        }
        const float share = weight * inverse_score_sum(options.score, sum);
        Lanes::each([&](int j) { probabilities[j] = fmaf(scores[j], share, probabilities[j]); });
        if (Spec::kSpecialized || !problem.has_ids)
          return count_picks<Lanes>(inputs.top_k, options.dtype, logits, weight, picks);
        if (weight != 0 && !count_given_picks<Lanes>(problem, chunk.layer, token, weight, picks)) rows = kNaN;
      });

  float* sums = problem.sums(blockIdx.x);
  rows = reduce_block(Lanes::lane() == 0 ? rows : 0, Sum{});
  if (threadIdx.x == 0) sums[inputs.sums_width() - 1] = rows;
  if (options.z) {
    squares = reduce_block(Lanes::lane() == 0 ? squares : 0, Sum{});
    if (threadIdx.x == 0) sums[0] = squares;
    return;
  }
  sum_over_lane_groups<Lanes>(probabilities, options.experts, sums);
  sum_over_lane_groups<Lanes>(picks, options.experts, sums + options.experts);
}

__global__ void __launch_bounds__(kMaxThreads)
    finish_kernel(const __grid_constant__ LossFinishProblem problem) {
  pdl_trigger_and_wait();
  int live = 0;
  for (int64_t segment = threadIdx.x; segment < problem.segments; segment += blockDim.x)
    live += problem.weight(segment) != 0;
  live = reduce_block(live, Sum{});
  double sum = 0;
  for (int64_t i = threadIdx.x; i < problem.segments * problem.columns(); i += blockDim.x) {
    sum += problem.term(i / problem.columns(), static_cast<int>(i % problem.columns()), live);
  }
  sum = reduce_block(sum, Sum{});
  if (threadIdx.x == 0) *problem.loss = static_cast<float>(sum);
}

}  // namespace

template <>
void LossPartialsProblem::run<Backend::Cuda>(const Context& context) const {
  with_loss_specialization(inputs, true, has_ids, [&]<class Lanes, class Spec>(Lanes, Spec, bool vectorized) {
    launch(context, partials_kernel<Lanes, Spec>, {inputs.chunks(), kLossThreads<Lanes>}, *this, vectorized);
  });
}

template <>
void LossFinishProblem::run<Backend::Cuda>(const Context& context) const {
  launch(context, finish_kernel, {1, threads_for(segments * columns())}, *this);
}

}  // namespace moesaic

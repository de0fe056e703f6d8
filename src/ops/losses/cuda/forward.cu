// The router losses, forward. A block takes one chunk of rows (rows.cuh), and all its warps have the same
// role. Each lane adds its experts' probabilities and picks up in registers. At the end the warps add theirs
// through shared memory, a float for each warp and expert, into the chunk's row of partial sums. A column sum
// follows if a segment has several chunks, and then finish.cu turns the sums into the loss.
#include "ops/losses/cuda/rows.cuh"

namespace moesaic {
namespace {

using namespace gpu;

// Where a row is short work, the plan may shrink the block. Elsewhere a constant size saves more.
template <class Lanes, bool kZ>
constexpr bool kSizedByPlan = !kZ && Lanes::kPerLane <= 8;

template <class Lanes, bool kZ = false>
__device__ __forceinline__ int block_threads() {
  return kSizedByPlan<Lanes, kZ> ? blockDim.x : kMaxLossThreads<Lanes>;
}

// Adds `weight` to the picks of the row's top k. Returns its best tagged key.
template <class Lanes>
__device__ __forceinline__ uint32_t count_picks(int top_k, DType dtype, const typename Lanes::Floats& logits,
                                                float weight, typename Lanes::Floats& picks) {
  typename Lanes::Keys keys;
  Lanes::each([&](int j) { keys[j] = Lanes::tagged(ordered_key(logits[j]), j, Lanes::kIndexMask); });
  const uint32_t best = Lanes::next_below(keys, 0);
  uint32_t bound = best;
  // The kernel is bound by integer instructions, of which a loop's own would be a sixth at the usual k.
  if (top_k == 8 && Lanes::kPerLane <= 8) {
#pragma unroll
    for (int r = 1; r < 8; ++r) bound = Lanes::next_below(keys, bound);
  } else {
#pragma unroll(Lanes::kPerLane <= 16 ? 4 : 1)
    for (int r = 1; r < top_k; ++r) bound = Lanes::next_below(keys, bound);
  }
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
  return best;
}

// Counts the given ids of this lane group's rows. Returns whether all are in range.
template <class Lanes>
__device__ __forceinline__ bool count_given_picks(const LossPartialsProblem& problem, const LossChunk& chunk,
                                                  typename Lanes::Floats& picks) {
  bool in_range = true;
  for (int64_t token = chunk.begin + threadIdx.x / Lanes::kLanes; token < chunk.end;
       token += block_threads<Lanes>() / Lanes::kLanes) {
    const float weight = problem.inputs.weight(token);
#pragma unroll 2
    for (int r = 0; r < problem.inputs.top_k && weight != 0; ++r) {
      const int64_t id = problem.id(chunk.layer, token, r);
      in_range &= id >= -1 && id < problem.inputs.experts;
      Lanes::each([&](int j) {
        if (Lanes::expert(j) == static_cast<int>(id)) picks[j] += weight;
      });
    }
  }
  return in_range;
}

// Adds one value per expert over the block's lane groups: by shuffles within a warp, then warp after warp.
template <class Lanes>
__device__ __forceinline__ void sum_over_lane_groups(const LossPartialsProblem& problem,
                                                     typename Lanes::Floats& values, int experts,
                                                     int first_column) {
  const auto store = [&](int expert, float sum) {
    problem.store_sum(blockIdx.x, first_column + expert, sum);
  };
  if constexpr (Lanes::kFillsBlock) {
    Lanes::each([&](int j) {
      if (Lanes::expert(j) < experts) store(Lanes::expert(j), values[j]);
    });
  } else {
    constexpr int kWarps = kMaxLossThreads<Lanes> / kWarp;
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
    for (int expert = threadIdx.x; expert < experts; expert += block_threads<Lanes>()) {
      float sum = 0;
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp)
        sum += warp * kWarp < block_threads<Lanes>() ? of_warp[warp][expert] : 0;
      store(expert, sum);
    }
  }
}

// Rows of 896 experts just fit the registers of two blocks to a multiprocessor, if the compiler is told.
template <class Lanes>
constexpr int kMinBlocks = Lanes::kPerLane == 28 ? 2 : 0;

template <class Lanes, class Spec, bool kZ>
__global__ void __launch_bounds__(kMaxLossThreads<Lanes>, kMinBlocks<Lanes>)
    partials_kernel(const __grid_constant__ LossPartialsProblem problem, bool vectorized) {
  const LossInputs& inputs = problem.inputs;
  RowOptions options = RowOptions::of<Lanes, Spec>(inputs, vectorized);
  options.z = kZ;
  if (kZ) options.score = Score::Softmax;
  const LossChunk& chunk = chunk_of_block(inputs);
  pdl_trigger_and_wait();
  if (threadIdx.x == 0) problem.note_segment(blockIdx.x, chunk);
  typename Lanes::Floats probabilities = {};
  typename Lanes::Floats picks = {};
  float squares = 0;
  float rows = 0;
  for_each_row<Lanes>(
      inputs, chunk, options, block_threads<Lanes, kZ>(),
      [&](int64_t, float weight, const typename Lanes::Floats& logits) {
        if (Lanes::kLanes >= kWarp && weight == 0) return;
        rows += weight;
        float top = 0;
        if constexpr (Spec::kSpecialized) {
          // The tag takes nothing from a bfloat16 logit, so the best key still holds the largest.
          const uint32_t best = count_picks<Lanes>(inputs.top_k, options.dtype, logits, weight, picks);
          top = __uint_as_float(__float_as_uint(key_value(best)) & 0xffff0000U);
        } else {
          top = Lanes::top(logits);
        }
        typename Lanes::Floats scores;
        Lanes::score(options.score, logits, top, scores);
        const float sum = Lanes::sum(scores);
        if (options.z) {
          const float logsumexp = top + logf(sum);
          squares = fmaf(weight * logsumexp, logsumexp, squares);
          return;
        }
        const float share = weight * inverse_score_sum(options.score, sum);
        Lanes::each([&](int j) { probabilities[j] = fmaf(scores[j], share, probabilities[j]); });
        if (!Spec::kSpecialized && !problem.has_ids)
          count_picks<Lanes>(inputs.top_k, options.dtype, logits, weight, picks);
      });
  if (!Spec::kSpecialized && !kZ && problem.has_ids && !count_given_picks<Lanes>(problem, chunk, picks))
    rows = kNaN;

  rows = reduce_block(Lanes::lane() == 0 ? rows : 0, Sum{});
  if (threadIdx.x == 0) problem.store_sum(blockIdx.x, inputs.sums_width() - 1, rows);
  if (options.z) {
    squares = reduce_block(Lanes::lane() == 0 ? squares : 0, Sum{});
    if (threadIdx.x == 0) problem.store_sum(blockIdx.x, 0, squares);
    return;
  }
  sum_over_lane_groups<Lanes>(problem, probabilities, options.experts, 0);
  sum_over_lane_groups<Lanes>(problem, picks, options.experts, options.experts);
}

template <class Lanes, class Spec, bool kZ>
void launch_partials(const Context& context, const LossPartialsProblem& problem, bool vectorized) {
  const int threads = kSizedByPlan<Lanes, kZ> ? problem.inputs.plan.threads : kMaxLossThreads<Lanes>;
  launch(context, partials_kernel<Lanes, Spec, kZ>, {problem.inputs.chunks(), threads}, problem, vectorized);
}

// The balance loss holds four values for each expert, so two warps of 32 a lane leave too few warps resident.
template <class Lanes>
using BalanceLanes = std::conditional_t<Lanes::kLayout == LaneLayout{64, 32}, ExpertLanes<128, 16>, Lanes>;

}  // namespace

template <>
void LossPartialsProblem::run<Backend::Cuda>(const Context& context) const {
  with_loss_specialization(inputs, true, has_ids, [&]<class Lanes, class Spec>(Lanes, Spec, bool vectorized) {
    inputs.z ? launch_partials<Lanes, GenericRows, true>(context, *this, vectorized)
             : launch_partials<BalanceLanes<Lanes>, Spec, false>(context, *this, vectorized);
  });
}

}  // namespace moesaic

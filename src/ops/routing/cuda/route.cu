// The router: a lane group takes one token from its logits to its weights, in registers.
//
//   1. Load the row, and score it if experts do not rank by logit.
//   2. Drop the experts of the weak groups (groups.cuh).
//   3. Select the top k by k maxima of tagged keys (shared/cuda/expert_row.cuh). Pick r stays in lane r.
//   4. Each lane reloads the logit of its pick, and the lanes normalise the weights among themselves.
//
// All warps have the same role. Shared memory serves only step 2 for irregular groups, and the maxima of a
// lane group that is wider than a warp.
#include "cuda/runtime/launch.cuh"
#include "ops/routing/cuda/groups.cuh"
#include "ops/routing/plan.h"

namespace moesaic {
namespace {

using namespace gpu;

// The picks that one lane holds. With more picks than lanes, a lane has several slots. Every warp of a wide
// lane group holds all picks.
template <class Lanes>
struct Picks {
  static constexpr int kLanes = Lanes::kWarpLanes;
  static constexpr int kSlots = smaller(Lanes::kPerLane, kMaxTopK / kLanes);
  int ids[kSlots];
  bool invalid;  // whether the token's weights must be NaN

  // Calls `body(slot)` for the slots that some lane uses.
  template <class Body>
  static __device__ __forceinline__ void each(int top_k, const Body& body) {
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      if (slot > 0 && slot * kLanes >= top_k) break;
      body(slot);
    }
  }
  static __device__ __forceinline__ int lane() { return threadIdx.x % kLanes; }
  static __device__ __forceinline__ int rank(int slot) { return slot * kLanes + lane(); }
  static __device__ __forceinline__ int count_in(int slot, int top_k) {
    return min(kLanes, top_k - slot * kLanes);
  }
};

template <class Lanes>
__device__ __forceinline__ Picks<Lanes> given_picks(const RouteProblem& problem, int64_t token) {
  Picks<Lanes> picks;
  uint32_t bad = 0;
  picks.each(problem.gate.top_k, [&](int slot) {
    picks.ids[slot] = problem.given_id(token, min(picks.rank(slot), problem.gate.top_k - 1));
    bad |= picks.ids[slot] == kBadIndex;
  });
  picks.invalid = reduce_lanes<Picks<Lanes>::kLanes>(bad, Max{}) != 0;
  return picks;
}

// What k maxima of tagged keys found.
struct Maxima {
  uint32_t last;  // the k-th tagged key
  bool near_tie;  // whether one of this lane's picks agrees above the tag with the pick before, or with NaN
};

template <class Lanes, int kUnroll>
__device__ __forceinline__ Maxima take_maxima(const typename Lanes::Keys& tagged, int top_k, uint32_t flip,
                                              Picks<Lanes>& picks) {
  Maxima found{0, false};
  picks.each(top_k, [&](int slot) {
    const int rounds = picks.count_in(slot, top_k);
    const uint32_t before_slot = slot == 0 ? kNaNKey : found.last;
    uint32_t own = 0;
#pragma unroll kUnroll
    for (int r = 0; r < rounds; ++r) {
      found.last = Lanes::next_below(tagged, found.last);
      if (r == picks.lane()) own = found.last;
    }
    const uint32_t neighbour = __shfl_up_sync(kAllLanes, own, 1);
    found.near_tie |=
        picks.lane() < rounds && Lanes::may_tie(own, picks.lane() == 0 ? before_slot : neighbour);
    picks.ids[slot] = (own & Lanes::kIndexMask) ^ flip;
  });
  return found;
}

// Selects again after a near tie, on the whole keys. `floor` is a key that all picks reach.
template <class Lanes>
__device__ __forceinline__ void break_ties(typename Lanes::Keys& keys, uint32_t floor, int top_k,
                                           uint32_t flip, Picks<Lanes>& picks) {
  // The largest distance between keys that leaves room for a tag.
  constexpr uint32_t kSpan = ~0U / (Lanes::kIndexMask + 1);
  const uint32_t best = Lanes::next_below(keys, 0);
  picks.invalid = best == kNaNKey;
  // The picks usually lie that close to the floor, and then their distances from it can be tagged exactly.
  if (__all_sync(kAllLanes, best - floor < kSpan && floor > 0)) {
    Lanes::each([&](int j) {
      keys[j] = (max(keys[j], floor - 1) - (floor - 1)) * (Lanes::kIndexMask + 1) + (Lanes::expert(j) ^ flip);
    });
    take_maxima<Lanes, 1>(keys, top_k, flip, picks);
    return;
  }
  picks.each(top_k, [&](int slot) {
#pragma unroll 1
    for (int r = 0; r < picks.count_in(slot, top_k); ++r) {
      const int winner = Lanes::pop_best(keys, flip);
      if (r == picks.lane()) picks.ids[slot] = winner;
    }
  });
}

// Whether the tag takes only zeros from these floats, as it does from 16-bit logits, widened or not.
template <class Lanes>
__device__ __forceinline__ bool have_room_for_tags(const typename Lanes::Keys& keys) {
  uint32_t low_bits = 0;
  Lanes::each([&](int j) { low_bits |= keys[j] == 0 ? 0 : __float_as_uint(key_value(keys[j])); });
  return (low_bits & Lanes::kIndexMask) == 0;
}

template <class Lanes, int kUnroll>
__device__ __forceinline__ Picks<Lanes> select(const RouteProblem& problem, typename Lanes::Keys& keys,
                                               bool lane_competes) {
  const int top_k = problem.gate.top_k;
  const uint32_t flip = problem.highest_wins ? 0 : Lanes::kIndexMask;
  typename Lanes::Keys tagged;
  const uint32_t kept_bits = lane_competes ? ~0U : 0;
  Lanes::each([&](int j) { tagged[j] = Lanes::tagged(keys[j] & kept_bits, j, flip); });
  Picks<Lanes> picks;
  picks.invalid = false;
  const Maxima found = take_maxima<Lanes, kUnroll>(tagged, top_k, flip, picks);
  // The tag overwrites only zeros of 16-bit logits. So only NaN needs the slow path, and it would be pick 0.
  const bool doubtful =
      problem.ranks_by_logit() && problem.gate.dtype != DType::Float32
          ? found.near_tie && picks.lane() == 0
          : Lanes::may_tie(found.last, Lanes::next_below(tagged, found.last)) || found.near_tie;
  if (__builtin_expect(!__any_sync(kAllLanes, doubtful), true)) return picks;
  if (!Lanes::kFillsBlock && problem.ranks_by_logit() &&
      __all_sync(kAllLanes, have_room_for_tags<Lanes>(keys)))
    return picks;
  Lanes::each([&](int j) { keys[j] &= kept_bits; });
  break_ties<Lanes>(keys, found.last & ~Lanes::kIndexMask, top_k, flip, picks);
  return picks;
}

template <class Lanes>
__device__ __forceinline__ void weigh(const RouteProblem& problem, int64_t token, const char* row,
                                      Picks<Lanes> picks, bool live, float row_top, float row_sum) {
  using WarpLanes = ExpertLanes<Lanes::kWarpLanes, Lanes::kPerLane>;
  const Gate& gate = problem.gate;
  float values[picks.kSlots];
  float top = -kInfinity;
  picks.each(gate.top_k, [&](int slot) {
    if (!live || picks.rank(slot) >= gate.top_k) picks.ids[slot] = -1;
    values[slot] = picks.ids[slot] < 0 ? -kInfinity : load_float(row, gate.dtype, picks.ids[slot]);
    top = fmaxf(top, values[slot]);
  });
  if (gate.score == Score::Softmax) top = gate.renormalize ? WarpLanes::max(top) : row_top;
  float sum = 0;
  picks.each(gate.top_k, [&](int slot) { sum += values[slot] = raw_score(gate.score, values[slot], top); });
  if (gate.renormalize) sum = reduce_lanes(sum, Sum{}, min(gate.top_k, picks.kLanes));
  const float inverse = gate.inverse_denominator(sum, row_sum);
  const float scale = picks.invalid ? kNaN : gate.scale;
  picks.each(gate.top_k, [&](int slot) {
    if (token >= gate.tokens || picks.rank(slot) >= gate.top_k) return;
    const int64_t at = token * gate.top_k + picks.rank(slot);
    problem.ids[at] = picks.ids[slot];
    problem.weights[at] = picks.ids[slot] == -1 ? 0 : values[slot] * inverse * scale;
  });
}

// Most models pick 8 by softmax or sigmoid, so dense rows are specialized for those too.
struct AnyTopK {
  static constexpr int kTopK = 0;
};
template <Score kKind>
struct Top8 {
  static constexpr int kTopK = 8;
  static constexpr Score kScore = kKind;
};

// minBlocksPerMultiprocessor of __launch_bounds__; 0 leaves it unset.
template <class Lanes, class Choice>
constexpr int min_blocks() {
#if __CUDA_ARCH__ == 900
  // As many blocks as fit without a spill, because occupancy decides how many waves 8192 tokens take.
  if (std::is_same_v<Choice, Top8<Score::Sigmoid>> && Lanes::kPerLane <= 8)
    return Lanes::kPerLane <= 5 ? 16 : 12;
#endif
  // Left alone, the compiler spends registers on loads in flight that other warps would hide as well.
  if (Lanes::kPerLane >= 24)
    return (Lanes::kPerLane == 24 ? 640 : 512) / RoutePlan::threads_for(Lanes::kLayout);
  return 0;
}

// Overwrites what the specialization knows, so that the compiler folds the tests of it.
template <class Lanes, class Spec, class Choice>
__device__ __forceinline__ void specialize(RouteProblem& problem, RoutePlan& plan) {
  if constexpr (Spec::kSpecialized) {
    problem.gate.dtype = Spec::kDType;
    problem.gate.experts = Lanes::kCapacity;
    problem.gate.logits.inner_sizes[0] = 0;
    problem.given_ids.rows.data = nullptr;
    problem.mask.rows.data = nullptr;
    plan.vectorized = true;
    __builtin_assume(problem.gate.top_k <= kWarp);
  }
  if constexpr (Choice::kTopK > 0) {
    problem.gate.top_k = Choice::kTopK;
    problem.gate.score = Choice::kScore;
  }
}

// Steps 2 and 3, from the values by which experts rank.
template <class Lanes, class Spec, class Choice>
__device__ __forceinline__ Picks<Lanes> best_picks(const RouteProblem& problem, const RoutePlan& plan,
                                                   const typename Lanes::Floats& values) {
  typename Lanes::Keys keys;
  Lanes::each([&](int j) { keys[j] = ranking_key(values[j]); });
  if (problem.gate.experts < Lanes::kCapacity)
    Lanes::each([&](int j) { keys[j] = Lanes::expert(j) < problem.gate.experts ? keys[j] : 0; });
  bool survives = true;
  if (problem.groups > 1) {
    const bool on_lanes = !Lanes::kInterleaved && plan.lanes_per_group > 0;
    if (Spec::kSpecialized && problem.groups == 8) {
      // As constants, the usual 8 groups unroll the loops of own_group_survives.
      survives = own_group_survives<Lanes>(problem, 8, Lanes::kLanes / 8, best_two<Lanes>(keys));
    } else if (Spec::kSpecialized || (on_lanes && __popc(plan.lanes_per_group) == 1)) {
      survives =
          own_group_survives<Lanes>(problem, problem.groups, plan.lanes_per_group, best_two<Lanes>(keys));
    } else if (on_lanes) {
      survives = own_uneven_group_survives<Lanes>(problem, plan, best_two<Lanes>(keys));
    } else {
      drop_weak_groups<Lanes>(problem, plan, keys);
    }
  }
  return select<Lanes, larger(Choice::kTopK, Lanes::kInterleaved ? 1 : 4)>(problem, keys, survives);
}

template <class Lanes, class Spec, class Choice = AnyTopK>
__global__ void __launch_bounds__(RoutePlan::threads_for(Lanes::kLayout), min_blocks<Lanes, Choice>())
    route_kernel(const __grid_constant__ RouteProblem given, RoutePlan plan) {
  constexpr int kTokens = RoutePlan::threads_for(Lanes::kLayout) / Lanes::kLanes;
  RouteProblem problem = given;
  specialize<Lanes, Spec, Choice>(problem, plan);
  const Gate& gate = problem.gate;
  const int64_t token = int64_t{blockIdx.x} * kTokens + threadIdx.x / Lanes::kLanes;
  // Lane groups past the end repeat the last token, because a shuffle needs the whole warp.
  const int64_t source = min(token, gate.tokens - 1);
  const char* row = gate.logits.at(source);
  pdl_trigger_and_wait();

  typename Lanes::Floats values;
  typename Lanes::Floats bias;

  // Loaded early, the bias arrives with the logits. Wide rows have no registers to spare for that, and
  // widening a 16-bit one would wait for it.
  constexpr bool kEarlyBias = !Lanes::kInterleaved;
  if (kEarlyBias && problem.bias != nullptr && problem.bias_dtype == DType::Float32)
    Lanes::load(static_cast<const float*>(problem.bias), gate.experts, plan.vectorized, 0, bias);
  Lanes::load_logits(row, gate.dtype, gate.experts, plan.vectorized, values);
  bool live = true;
  bool bad_mask = false;
  if (problem.mask) {
    const double weight = problem.mask.number_or(source, 1.0);
    live = weight != 0;
    bad_mask = !is_mask_weight(weight);
  }

  float top = 0;
  float sum = 1;
  if (gate.needs_row_softmax() || !problem.ranks_by_logit()) {
    typename Lanes::Floats scores;
    if (gate.score == Score::Softmax) top = Lanes::top(values);
    Lanes::score(gate.score, values, top, scores);
    if (gate.score == Score::Softmax) sum = Lanes::sum(scores);
    const float inverse = Math<float>::reciprocal(sum);
    if (problem.bias != nullptr) {
      if (!kEarlyBias || __builtin_expect(problem.bias_dtype != DType::Float32, false))
        Lanes::load_logits(problem.bias, problem.bias_dtype, gate.experts, plan.vectorized, bias);
      Lanes::each([&](int j) { values[j] = fmaf(scores[j], inverse, bias[j]); });
    } else if (problem.groups > 1) {
      Lanes::each([&](int j) { values[j] = scores[j] * inverse; });
    }
  }

  Picks<Lanes> picks = problem.given_ids ? given_picks<Lanes>(problem, source)
                                         : best_picks<Lanes, Spec, Choice>(problem, plan, values);
  picks.invalid |= bad_mask;
  if (Lanes::lane() < kWarp) weigh<Lanes>(problem, token, row, picks, live, top, sum);
}

template <class Lanes, class Spec>
auto dense_kernel(const Gate& gate) {
  if (gate.top_k == 8 && gate.score == Score::Softmax) return route_kernel<Lanes, Spec, Top8<Score::Softmax>>;
  if (gate.top_k == 8 && gate.score == Score::Sigmoid) return route_kernel<Lanes, Spec, Top8<Score::Sigmoid>>;
  return route_kernel<Lanes, Spec>;
}

}  // namespace

template <>
void RouteProblem::run<Backend::Cuda>(const Context& context) const {
  const RoutePlan plan = plan_route(*this);
  with_expert_lanes(plan.layout, [&]<class Lanes>(Lanes) {
    auto kernel = route_kernel<Lanes, GenericRows>;
    if constexpr (Lanes::kLayout.has_dense_specialization()) {
      if (plan.dense && gate.dtype == DType::Float32)
        kernel = dense_kernel<Lanes, DenseRows<DType::Float32>>(gate);
      if (plan.dense && gate.dtype == DType::BFloat16)
        kernel = dense_kernel<Lanes, DenseRows<DType::BFloat16>>(gate);
    }
    launch(context, kernel,
           {ceil_div(gate.tokens, plan.threads / Lanes::kLanes), plan.threads,
            static_cast<size_t>(plan.shared_bytes)},
           *this, plan);
  });
}

}  // namespace moesaic

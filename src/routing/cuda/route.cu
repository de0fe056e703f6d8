// A team of lanes per token: score, drop weak groups, select, weigh. Pick r ends up in lane r % kLanes.
#include "cuda/expert_row.cuh"
#include "cuda/launch.cuh"
#include "routing/route_tasks.h"

namespace moesaic {
namespace {

using namespace cuda;

constexpr int kThreads = 128;

struct RouteShape {
  bool whole;           // see ExpertTeam::load
  int lanes_per_group;  // 0 if groups do not fall on a power of two of lanes
};

// The picks that one lane holds.
template <class Team>
struct Picks {
  static constexpr int kSlots = smaller(Team::kPerLane, kMaxTopK / Team::kLanes);
  int ids[kSlots];

  // Calls `body(slot)` for the slots that some lane uses.
  template <class Body>
  static __device__ __forceinline__ void each(int top_k, const Body& body) {
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      if (slot > 0 && slot * Team::kLanes >= top_k) break;
      body(slot);
    }
  }
  static __device__ __forceinline__ int rank(int slot) { return slot * Team::kLanes + Team::lane(); }
};

// Groups that span whole lanes never leave the registers.
template <class Team>
__device__ __forceinline__ bool lane_group_survives(const RouteTask& task, int groups, int lanes,
                                                    const typename Team::Keys& keys) {
  uint32_t best = 0;
  uint32_t second = 0;
  Team::each([&](int j) {
    if (j % 2 == 1) return;
    const uint32_t next = j + 1 < Team::kPerLane ? keys[j + 1] : 0;
    second = max(max(second, min(keys[j], next)), min(best, max(keys[j], next)));
    best = max(best, max(keys[j], next));
  });
  for (int distance = 1; distance < lanes; distance *= 2) {
    const uint32_t other = __shfl_xor_sync(kAllLanes, best, distance);
    second = max(min(best, other), max(second, __shfl_xor_sync(kAllLanes, second, distance)));
    best = max(best, other);
  }
  // The lanes of a group share out the comparisons with the other groups.
  const uint32_t key = task.group_key(best, second);
  const int place = Team::lane() & (lanes - 1);
  const uint32_t own_lanes = ((1U << lanes) - 1) << (lane_id() - place);
  int rank = 0;
  for (int first = 0; first < groups; first += lanes) {
    const int rival = (first + place) * lanes;
    const uint32_t rival_key = __shfl_sync(kAllLanes, key, rival, Team::kLanes);
    const bool loses = (first + place < groups) & task.beats(rival_key, rival, key, Team::lane() - place);
    rank += __popc(__ballot_sync(kAllLanes, loses) & own_lanes);
  }
  return rank < task.top_groups;
}

// Any other grouping goes through shared memory: a key and a flag for each expert.
template <class Team>
__device__ __forceinline__ void drop_weak_groups(const RouteTask& task, typename Team::Keys& keys) {
  extern __shared__ uint32_t memory[];
  const int team_start = threadIdx.x / Team::kLanes * Team::kCapacity;
  uint32_t* row = memory + team_start;
  bool* survives = reinterpret_cast<bool*>(memory + kThreads * Team::kPerLane) + team_start;
  const int size = task.gate.experts / task.groups;
  __syncwarp();
  Team::each([&](int j) { row[Team::first() + j] = keys[j]; });
  __syncwarp();
#pragma unroll 1
  for (int g = Team::lane(); g < task.groups; g += Team::kLanes)
    row[g * size] = task.group_key(row + g * size, size);
  __syncwarp();
#pragma unroll 1
  for (int g = Team::lane(); g < task.groups; g += Team::kLanes) {
    int rank = 0;
#pragma unroll 1
    for (int other = 0; other < task.groups; ++other)
      rank += task.beats(row[other * size], other, row[g * size], g);
#pragma unroll 1
    for (int i = 0; i < size; ++i) survives[g * size + i] = rank < task.top_groups;
  }
  __syncwarp();
  Team::each([&](int j) {
    keys[j] = Team::first() + j < task.gate.experts && survives[Team::first() + j] ? keys[j] : 0;
  });
}

template <class Team, int kUnroll>
__device__ __forceinline__ Picks<Team> select(const RouteTask& task, typename Team::Keys& keys,
                                              bool lane_competes) {
  const int top_k = task.gate.top_k;
  const uint32_t flip = task.highest_wins ? 0 : Team::kIndexMask;
  typename Team::Keys tagged;
  const uint32_t kept_bits = lane_competes ? ~0U : 0;
  Team::each([&](int j) { tagged[j] = Team::tagged(keys[j] & kept_bits, j, flip); });
  Picks<Team> picks;
  uint32_t bound = 0;
  bool near_tie = false;
  picks.each(top_k, [&](int slot) {
    const int rounds = min(Team::kLanes, top_k - slot * Team::kLanes);
    const uint32_t before_slot = bound;
    uint32_t own = 0;
#pragma unroll kUnroll
    for (int r = 0; r < rounds; ++r) {
      bound = Team::next_below(tagged, bound);
      if (r == Team::lane()) own = bound;
    }
    const uint32_t neighbour = __shfl_up_sync(kAllLanes, own, 1);
    near_tie |= Team::lane() < rounds && Team::may_tie(own, Team::lane() == 0 ? before_slot : neighbour);
    picks.ids[slot] = (own & Team::kIndexMask) ^ flip;
  });
  // The keys of 16-bit logits lose nothing to the tag, short of NaN meeting the padding.
  const bool lossless = task.ranks_by_logit() && task.gate.dtype != DType::Float32;
  const bool doubtful = lossless ? bound <= Team::kIndexMask
                                 : Team::may_tie(bound, Team::next_below(tagged, bound)) || near_tie;
  if (!__any_sync(kAllLanes, doubtful)) return picks;

  Team::each([&](int j) { keys[j] &= kept_bits; });
  picks.each(top_k, [&](int slot) {
#pragma unroll 1
    for (int r = 0; r < min(Team::kLanes, top_k - slot * Team::kLanes); ++r) {
      const int winner = Team::pop_best(keys, flip);
      if (r == Team::lane()) picks.ids[slot] = winner;
    }
  });
  return picks;
}

template <class Team>
__device__ __forceinline__ void weigh(const RouteTask& task, int64_t token, const char* row,
                                      Picks<Team> picks, bool live, float row_top, float row_sum) {
  const Gate& gate = task.gate;
  float values[picks.kSlots];
  float top = -kInfinity;
  picks.each(gate.top_k, [&](int slot) {
    if (!live || picks.rank(slot) >= gate.top_k) picks.ids[slot] = -1;
    values[slot] = picks.ids[slot] < 0 ? -kInfinity : load_float(row, gate.dtype, picks.ids[slot]);
    top = fmaxf(top, values[slot]);
  });
  if (gate.score == Score::Softmax) top = gate.renormalize ? Team::max(top) : row_top;
  float sum = 0;
  picks.each(gate.top_k, [&](int slot) { sum += values[slot] = raw_score(gate.score, values[slot], top); });
  if (gate.renormalize) sum = reduce_lanes(sum, Sum{}, min(gate.top_k, Team::kLanes));
  const float inverse = gate.inverse_denominator(sum, row_sum);
  picks.each(gate.top_k, [&](int slot) {
    if (token >= gate.tokens || picks.rank(slot) >= gate.top_k) return;
    const int64_t at = token * gate.top_k + picks.rank(slot);
    task.ids[at] = picks.ids[slot];
    task.weights[at] = picks.ids[slot] < 0 ? 0 : values[slot] * inverse * gate.scale;
  });
}

// Most models pick 8 by softmax or sigmoid, which usual rows have builds for too.
struct AnyChoice {
  static constexpr int kTopK = 0;
};
template <Score kKind>
struct EightBy {
  static constexpr int kTopK = 8;
  static constexpr Score kScore = kKind;
};

// Blocks to a multiprocessor, or 0 for no demand. With a full one, 8192 tokens of DeepSeek-V3 take one wave.
template <class Team, class Choice>
constexpr int kFewestBlocks =
#if __CUDA_ARCH__ == 900
    std::is_same_v<Choice, EightBy<Score::Sigmoid>>&& Team::kPerLane <= 8 ? 16 :
#endif
                                                                          0;

template <class Team, class Known, class Choice = AnyChoice>
__global__ void __launch_bounds__(kThreads, kFewestBlocks<Team, Choice>)
    route_kernel(const __grid_constant__ RouteTask given, const RouteShape given_shape) {
  RouteTask task = given;
  RouteShape shape = given_shape;
  if constexpr (Known::kKnown) {
    task.gate.dtype = Known::kDType;
    task.gate.experts = Team::kCapacity;
    task.gate.logits.inner_sizes[0] = 0;
    task.given_ids.rows.data = nullptr;
    task.mask.rows.data = nullptr;
    shape.whole = true;
    __builtin_assume(task.gate.top_k <= kWarp);
  }
  if constexpr (Choice::kTopK > 0) {
    task.gate.top_k = Choice::kTopK;
    task.gate.score = Choice::kScore;
  }
  const Gate& gate = task.gate;
  const int64_t token = int64_t{blockIdx.x} * (kThreads / Team::kLanes) + threadIdx.x / Team::kLanes;
  const int64_t source = min(token, gate.tokens - 1);  // spare teams keep their warp's shuffles whole
  const char* row = gate.logits.at(source);
  await_inputs();

  typename Team::Floats values;
  typename Team::Floats bias;
  if (task.bias != nullptr) Team::load(task.bias, gate.experts, shape.whole, 0, bias);
  Team::load_logits(row, gate.dtype, gate.experts, shape.whole, values);
  const bool live = !task.mask || task.mask.number_or(source, 1.0) != 0;

  float top = 0;
  float sum = 1;
  if (gate.needs_row_softmax() || !task.ranks_by_logit()) {
    typename Team::Floats scores;
    if (gate.score == Score::Softmax) top = Team::top(values);
    Team::score(gate.score, values, top, scores);
    if (gate.score == Score::Softmax) sum = Team::sum(scores);
    const float inverse = Math<float>::reciprocal(sum);
    if (task.bias != nullptr) {
      Team::each([&](int j) { values[j] = fmaf(scores[j], inverse, bias[j]); });
    } else if (task.groups > 1) {
      Team::each([&](int j) { values[j] = scores[j] * inverse; });
    }
  }

  Picks<Team> picks;
  if (task.given_ids) {
    picks.each(gate.top_k, [&](int slot) {
      picks.ids[slot] = task.given_id(source, min(picks.rank(slot), gate.top_k - 1));
    });
  } else {
    typename Team::Keys keys;
    Team::each([&](int j) { keys[j] = expert_key(values[j]); });
    if (gate.experts < Team::kCapacity)
      Team::each([&](int j) { keys[j] = Team::first() + j < gate.experts ? keys[j] : 0; });
    bool survives = true;
    if (shape.lanes_per_group > 0) {
      // As constants, the usual 8 groups unroll both of its loops.
      survives = Known::kKnown && task.groups == 8
                     ? lane_group_survives<Team>(task, 8, Team::kLanes / 8, keys)
                     : lane_group_survives<Team>(task, task.groups, shape.lanes_per_group, keys);
    } else if (!Known::kKnown && task.groups > 1) {
      drop_weak_groups<Team>(task, keys);
    }
    picks = select<Team, larger(Choice::kTopK, 4)>(task, keys, survives);
  }
  weigh<Team>(task, token, row, picks, live, top, sum);
}

template <class Team, class Known>
auto usual_kernel(const Gate& gate) {
  if (gate.top_k == 8 && gate.score == Score::Softmax)
    return route_kernel<Team, Known, EightBy<Score::Softmax>>;
  if (gate.top_k == 8 && gate.score == Score::Sigmoid)
    return route_kernel<Team, Known, EightBy<Score::Sigmoid>>;
  return route_kernel<Team, Known>;
}

__global__ void update_bias_kernel(const __grid_constant__ UpdateBiasTask task) {
  await_inputs();
  int64_t total = 0;
  for (int expert = threadIdx.x; expert < task.experts; expert += blockDim.x)
    total += task.counts.index(expert);
  total = reduce_block(total, Sum{});
  for (int expert = threadIdx.x; expert < task.experts; expert += blockDim.x) task.update(expert, total);
}

}  // namespace

template <>
void RouteTask::run<Backend::Cuda>(const Context& context) const {
  with_expert_team(gate.experts, [&](auto team) {
    using Team = decltype(team);
    const unsigned group_size = gate.experts / groups;
    const bool on_lanes =
        groups > 1 && group_size % Team::kPerLane == 0 && std::has_single_bit(group_size / Team::kPerLane);
    const RouteShape shape{Team::is_whole(gate.logits, gate.dtype, gate.experts),
                           on_lanes ? static_cast<int>(group_size / Team::kPerLane) : 0};
    const size_t shared_bytes =
        groups > 1 && !on_lanes ? kThreads * Team::kPerLane * (sizeof(uint32_t) + 1) : 0;
    auto kernel = route_kernel<Team, AnyRows>;
    if constexpr (kHasUsualBuild<Team>) {
      const bool usual = shape.whole && gate.experts == Team::kCapacity && gate.logits.is_flat() &&
                         !given_ids && !mask && gate.top_k <= kWarp && shared_bytes == 0;
      if (usual && gate.dtype == DType::Float32) kernel = usual_kernel<Team, UsualRows<DType::Float32>>(gate);
      if (usual && gate.dtype == DType::BFloat16)
        kernel = usual_kernel<Team, UsualRows<DType::BFloat16>>(gate);
    }
    launch(context, kernel, {ceil_div(gate.tokens, kThreads / Team::kLanes), kThreads, shared_bytes}, *this,
           shape);
  });
}

template <>
void UpdateBiasTask::run<Backend::Cuda>(const Context& context) const {
  launch(context, update_bias_kernel, {1, 256}, *this);
}

}  // namespace moesaic

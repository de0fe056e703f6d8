// Group-limited routing: only the experts of the best expert groups may win. "Group" here always means an
// expert group. Each is ranked by a power of two of lanes, which find its two best keys and then count the
// groups that beat it, so nothing is sorted.
#pragma once

#include "ops/routing/plan.h"
#include "ops/routing/route_problem.h"
#include "shared/cuda/expert_row.cuh"

namespace moesaic::gpu {

struct BestTwo {
  uint32_t best = 0;
  uint32_t second = 0;

  // `high` must not be below `low`.
  __device__ __forceinline__ void add(uint32_t high, uint32_t low = 0) {
    second = max(max(second, low), min(best, high));
    best = max(best, high);
  }
};

template <class Lanes>
__device__ __forceinline__ BestTwo best_two(const typename Lanes::Keys& keys) {
  BestTwo two;
  Lanes::each([&](int j) {
    if (j % 2 == 1) return;
    const uint32_t next = j + 1 < Lanes::kPerLane ? keys[j + 1] : 0;
    two.add(max(keys[j], next), min(keys[j], next));
  });
  return two;
}

// Whether this lane's group is among the best. Each of its `lanes` lanes brings the best of a part of it.
template <class Lanes>
__device__ __forceinline__ bool own_group_survives(const RouteProblem& problem, int groups, int lanes,
                                                   BestTwo two) {
  for (int distance = 1; distance < lanes; distance *= 2)
    two.add(__shfl_xor_sync(kAllLanes, two.best, distance), __shfl_xor_sync(kAllLanes, two.second, distance));
  // Each lane of a group compares it with a different rival, and a ballot counts the defeats.
  const uint32_t key = problem.group_key(two.best, two.second);
  const int lane = threadIdx.x % Lanes::kWarpLanes;
  const int place = lane & (lanes - 1);
  const uint32_t own_lanes = ((1U << lanes) - 1) << (lane_id() - place);
  int rank = 0;
  for (int first = 0; first < groups; first += lanes) {
    const int rival = (first + place) * lanes;
    const uint32_t rival_key = __shfl_sync(kAllLanes, key, rival, Lanes::kWarpLanes);
    const bool loses = (first + place < groups) & problem.beats(rival_key, rival, key, lane - place);
    rank += __popc(__ballot_sync(kAllLanes, loses) & own_lanes);
  }
  return rank < problem.top_groups;
}

// For groups whose experts do not lie on a power of two of lanes. 2^group_shift lanes are assigned to each
// group, and gather its keys from where they are.
template <class Lanes>
struct GroupVote {
  const RouteProblem& problem;
  const RoutePlan& plan;
  int lanes = 1 << plan.group_shift;
  int lane = threadIdx.x % Lanes::kWarpLanes;
  int group = lane >> plan.group_shift;
  int place = lane & (lanes - 1);

  // A bit for each lane: whether the group that it is assigned to survives.
  __device__ __forceinline__ uint32_t survivors(BestTwo two) const {
    return __ballot_sync(kAllLanes, own_group_survives<Lanes>(problem, problem.groups, lanes, two)) >>
           (lane_id() - lane);
  }
  // It does not matter what this says of the padding past the last expert, whose keys are 0 already.
  __device__ __forceinline__ bool survives(uint32_t survivors, int expert) const {
    return (__funnelshift_r(survivors, 0, plan.group_of(expert) << plan.group_shift) & 1) != 0;
  }
};

// For groups that lie on whole lanes, but not on a power of two of them.
template <class Lanes>
__device__ __forceinline__ bool own_uneven_group_survives(const RouteProblem& problem, const RoutePlan& plan,
                                                          BestTwo own) {
  const GroupVote<Lanes> vote{problem, plan};
  BestTwo two;
#pragma unroll 1
  for (int first = 0; first < plan.lanes_per_group; first += vote.lanes) {
    const int source = vote.group * plan.lanes_per_group + first + vote.place;
    const uint32_t best = __shfl_sync(kAllLanes, own.best, source, Lanes::kWarpLanes);
    const uint32_t second = __shfl_sync(kAllLanes, own.second, source, Lanes::kWarpLanes);
    if (first + vote.place < plan.lanes_per_group) two.add(best, second);
  }
  return vote.survives(vote.survivors(two), Lanes::expert(0));
}

// With more groups than lanes, each lane ranks whole groups. A group's key replaces its first expert's.
template <class Lanes>
__device__ __forceinline__ void flag_survivors(const RouteProblem& problem, int size, uint32_t* row,
                                               bool* survives) {
#pragma unroll 1
  for (int g = Lanes::lane(); g < problem.groups; g += Lanes::kLanes)
    row[g * size] = problem.group_key(row + g * size, size);
  Lanes::sync();
#pragma unroll 1
  for (int g = Lanes::lane(); g < problem.groups; g += Lanes::kLanes) {
    int rank = 0;
#pragma unroll 1
    for (int other = 0; other < problem.groups; ++other)
      rank += problem.beats(row[other * size], other, row[g * size], g);
    survives[g] = rank < problem.top_groups;
  }
  Lanes::sync();
}

// For groups that do not fall on lanes. It sets the keys of the losing groups to 0. Dynamic shared memory
// holds a key for every expert of the block's tokens, and after those a flag for each.
template <class Lanes>
__device__ __forceinline__ void drop_weak_groups(const RouteProblem& problem, const RoutePlan& plan,
                                                 typename Lanes::Keys& keys) {
  extern __shared__ uint4 memory[];
  const int row_start = threadIdx.x / Lanes::kLanes * Lanes::kCapacity;
  uint32_t* row = reinterpret_cast<uint32_t*>(memory) + row_start;
  Lanes::each([&](int j) { row[Lanes::expert(j)] = keys[j]; });
  Lanes::sync();
  if (problem.groups <= Lanes::kWarpLanes) {
    const GroupVote<Lanes> vote{problem, plan};
    BestTwo two;
#pragma unroll 4
    for (int i = vote.place; i < plan.group_size && vote.group < problem.groups; i += vote.lanes)
      two.add(row[vote.group * plan.group_size + i]);
    const uint32_t survivors = vote.survivors(two);
    Lanes::each([&](int j) { keys[j] = vote.survives(survivors, Lanes::expert(j)) ? keys[j] : 0; });
    return;
  }
  bool* survives =
      reinterpret_cast<bool*>(reinterpret_cast<uint32_t*>(memory) + blockDim.x * Lanes::kPerLane) + row_start;
  flag_survivors<Lanes>(problem, plan.group_size, row, survives);
  Lanes::each(
      [&](int j) { keys[j] = keys[j] != 0 && survives[plan.group_of(Lanes::expert(j))] ? keys[j] : 0; });
}

}  // namespace moesaic::gpu

// Group-limited routing: only the experts of the best groups may win. A group's rank is the number of groups
// that beat it, so nothing is sorted.
#pragma once

#include "ops/routing/route_problem.h"
#include "shared/cuda/expert_row.cuh"

namespace moesaic::gpu {

// For groups that each lie on `lanes` whole lanes, a power of two. It needs no shared memory, and returns
// whether this lane's group is among the best.
template <class Lanes>
__device__ __forceinline__ bool own_group_survives(const RouteProblem& problem, int groups, int lanes,
                                                   const typename Lanes::Keys& keys) {
  uint32_t best = 0;
  uint32_t second = 0;
  Lanes::each([&](int j) {
    if (j % 2 == 1) return;
    const uint32_t next = j + 1 < Lanes::kPerLane ? keys[j + 1] : 0;
    second = max(max(second, min(keys[j], next)), min(best, max(keys[j], next)));
    best = max(best, max(keys[j], next));
  });
  for (int distance = 1; distance < lanes; distance *= 2) {
    const uint32_t other = __shfl_xor_sync(kAllLanes, best, distance);
    second = max(min(best, other), max(second, __shfl_xor_sync(kAllLanes, second, distance)));
    best = max(best, other);
  }
  // Each lane of a group compares it with a different rival, and a ballot counts the defeats.
  const uint32_t key = problem.group_key(best, second);
  const int place = Lanes::lane() & (lanes - 1);
  const uint32_t own_lanes = ((1U << lanes) - 1) << (lane_id() - place);
  int rank = 0;
  for (int first = 0; first < groups; first += lanes) {
    const int rival = (first + place) * lanes;
    const uint32_t rival_key = __shfl_sync(kAllLanes, key, rival, Lanes::kLanes);
    const bool loses = (first + place < groups) & problem.beats(rival_key, rival, key, Lanes::lane() - place);
    rank += __popc(__ballot_sync(kAllLanes, loses) & own_lanes);
  }
  return rank < problem.top_groups;
}

// For any other groups. It sets the keys of the losing groups to 0. Dynamic shared memory holds a key for
// every expert of the block's tokens, and after those a flag for each.
template <class Lanes>
__device__ __forceinline__ void drop_weak_groups(const RouteProblem& problem, typename Lanes::Keys& keys) {
  extern __shared__ uint32_t memory[];
  const int row_start = threadIdx.x / Lanes::kLanes * Lanes::kCapacity;
  uint32_t* row = memory + row_start;
  bool* survives = reinterpret_cast<bool*>(memory + blockDim.x * Lanes::kPerLane) + row_start;
  const int size = problem.gate.experts / problem.groups;
  Lanes::each([&](int j) { row[Lanes::expert(j)] = keys[j]; });
  Lanes::sync();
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
#pragma unroll 1
    for (int i = 0; i < size; ++i) survives[g * size + i] = rank < problem.top_groups;
  }
  Lanes::sync();
  Lanes::each([&](int j) {
    keys[j] = Lanes::expert(j) < problem.gate.experts && survives[Lanes::expert(j)] ? keys[j] : 0;
  });
}

}  // namespace moesaic::gpu

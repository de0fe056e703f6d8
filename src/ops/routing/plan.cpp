#include "ops/routing/plan.h"

#include <cmath>

#include "ops/routing/route_problem.h"

namespace moesaic {
namespace {

void plan_groups(const RouteProblem& problem, RoutePlan& plan) {
  const LaneLayout layout = plan.layout;
  plan.group_size = problem.gate.experts / problem.groups;
  plan.group_reciprocal = static_cast<uint32_t>(ceil_div(int64_t{1} << 31, plan.group_size));
  while (problem.groups << (plan.group_shift + 1) <= smaller(layout.lanes, 32)) ++plan.group_shift;
  if (!layout.is_interleaved() && plan.group_size % layout.per_lane == 0) {
    plan.lanes_per_group = plan.group_size / layout.per_lane;
  } else {
    plan.shared_bytes = plan.threads * layout.per_lane * static_cast<int>(sizeof(uint32_t) + sizeof(bool));
  }
}

}  // namespace

RoutePlan plan_route(const RouteProblem& problem) {
  const Gate& gate = problem.gate;
  const LaneLayout layout = lane_layout_for(gate.experts);
  RoutePlan plan{layout, RoutePlan::threads_for(layout),
                 layout.is_vectorizable(gate.logits, gate.dtype, gate.experts)};
  if (problem.groups > 1) plan_groups(problem, plan);
  plan.dense = layout.has_dense_specialization() && plan.vectorized && gate.experts == layout.capacity() &&
               gate.dtype != DType::Float16 && gate.logits.is_flat() && !problem.given_ids && !problem.mask &&
               gate.top_k <= layout.lanes && plan.shared_bytes == 0;
  return plan;
}

SortPlan plan_sort(int64_t picks, int64_t experts, const gpu::DeviceInfo& device) {
  constexpr int64_t kMaxChunks = 128;
  constexpr int64_t kStaticSharedBytes = 1024;
  constexpr int64_t kCountersPerPick = 32;  // that a block adds up in the time it takes to place one
  const bool many_fit =
      SortPlan::shared_bytes(SortPlan::kManyWarps, experts) + kStaticSharedBytes <= device.shared_bytes;
  const int warps = picks > SortPlan::kFewWarps * 32 && many_fit ? SortPlan::kManyWarps : SortPlan::kFewWarps;
  const int64_t round = int64_t{warps} * 32;
  // Every block adds up the counters of all chunks. With this many, that takes as long as placing its picks.
  const auto balanced = static_cast<int64_t>(std::sqrt(kCountersPerPick * picks / experts)) + 1;
  // Up to two rounds of one block take less time than a second launch.
  const int64_t chunks =
      picks <= 2 * round ? 1 : smaller(ceil_div(picks, round), smaller(kMaxChunks, balanced));
  const int64_t chunk_size = larger(round_up(ceil_div(picks, chunks), round), round);
  return {warps, larger<int64_t>(ceil_div(picks, chunk_size), 1), chunk_size};
}

}  // namespace moesaic

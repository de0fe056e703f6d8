#include "ops/routing/plan.h"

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

SortPlan plan_sort(int64_t picks, int64_t experts) {
  // Every block adds up the counts of all chunks, so wide rows of them get fewer chunks.
  constexpr int64_t kMaxCounters = 1 << 17;
  constexpr int64_t kMaxChunks = 128;
  // A block has a byte of shared memory for each warp and expert.
  const int warps =
      picks > SortPlan::kFewWarps * 32 && experts <= 1024 ? SortPlan::kManyWarps : SortPlan::kFewWarps;
  const int64_t round = int64_t{warps} * 32;
  // Up to two rounds of one block take less time than a second launch.
  const int64_t chunks =
      picks <= 2 * round ? 1 : smaller(ceil_div(picks, round), smaller(kMaxChunks, kMaxCounters / experts));
  const int64_t chunk_size = larger(round_up(ceil_div(picks, chunks), round), round);
  return {warps, larger<int64_t>(ceil_div(picks, chunk_size), 1), chunk_size};
}

}  // namespace moesaic

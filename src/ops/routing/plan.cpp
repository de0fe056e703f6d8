#include "ops/routing/plan.h"

#include <bit>

#include "ops/routing/route_problem.h"

namespace moesaic {

RoutePlan plan_route(const RouteProblem& problem) {
  const Gate& gate = problem.gate;
  const LaneLayout layout = lane_layout_for(gate.experts);
  RoutePlan plan{layout, RoutePlan::threads_for(layout),
                 layout.is_vectorizable(gate.logits, gate.dtype, gate.experts)};
  const unsigned group_size = gate.experts / problem.groups;
  const bool on_lanes = !layout.is_interleaved() && group_size % layout.per_lane == 0 &&
                        std::has_single_bit(group_size / layout.per_lane);
  if (problem.groups > 1 && on_lanes) plan.lanes_per_group = static_cast<int>(group_size / layout.per_lane);
  if (problem.groups > 1 && !on_lanes)
    plan.shared_bytes = plan.threads * layout.per_lane * static_cast<int>(sizeof(uint32_t) + sizeof(bool));
  plan.dense = layout.has_dense_specialization() && plan.vectorized && gate.experts == layout.capacity() &&
               gate.dtype != DType::Float16 && gate.logits.is_flat() && !problem.given_ids && !problem.mask &&
               gate.top_k <= layout.lanes && plan.shared_bytes == 0;
  return plan;
}

// Shorter chunks count faster side by side; fewer keep the scan over them short.
SortPlan plan_sort(int64_t picks) {
  constexpr int64_t kMinChunkSize = 512;
  constexpr int64_t kMaxChunks = 128;
  const auto chunks = clamped<int64_t>(ceil_div(picks, kMinChunkSize), 1, kMaxChunks);
  return {chunks, ceil_div(picks, chunks)};
}

}  // namespace moesaic

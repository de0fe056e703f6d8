// Which routing kernels run on a GPU, and on what grid.
#pragma once

#include "shared/lane_layout.h"

namespace moesaic {

struct RouteProblem;

struct RoutePlan {
  LaneLayout layout;
  int threads;
  bool vectorized;
  bool dense;           // whether the dense specialization applies
  int lanes_per_group;  // 0 unless each expert group lies on a power of two of lanes
  int shared_bytes;     // for the expert groups that do not

  static constexpr int threads_for(LaneLayout layout) { return layout.lanes > 32 ? layout.lanes : 128; }
};

RoutePlan plan_route(const RouteProblem& problem);

// The counting sort takes the picks in runs, a block to each.
struct SortPlan {
  int64_t chunks;
  int64_t chunk_size;
};

SortPlan plan_sort(int64_t picks);

// The warps that look for unused rows and fill them. There may be many such rows and few tokens.
inline int64_t plan_fill_warps(int64_t rows) { return smaller<int64_t>(rows, 4096); }

}  // namespace moesaic

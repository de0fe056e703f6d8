// Which routing kernels run on a GPU, and on what grid.
#pragma once

#include "cuda/runtime/device.h"
#include "shared/lane_layout.h"

namespace moesaic {

struct RouteProblem;

struct RoutePlan {
  LaneLayout layout;
  int threads;
  bool vectorized;
  bool dense;           // whether the dense specialization applies
  int lanes_per_group;  // 0 unless each expert group lies on whole lanes
  int shared_bytes;     // for the expert groups that do not
  int group_size;
  uint32_t group_reciprocal;  // 2^31 / group_size, rounded up
  int group_shift;            // there is room for 2^group_shift lanes to stand for each group

  MOESAIC_HOST_DEVICE int group_of(int expert) const {
    return static_cast<int>(uint64_t{2U * expert} * group_reciprocal >> 32);
  }

  static constexpr int threads_for(LaneLayout layout) { return layout.lanes > 32 ? layout.lanes : 128; }
};

RoutePlan plan_route(const RouteProblem& problem);

// The counting sort takes the picks in chunks, a block to each. A single chunk needs no counting kernel.
struct SortPlan {
  static constexpr int kFewWarps = 8;
  static constexpr int kManyWarps = 32;

  int warps;
  int64_t chunks;
  int64_t chunk_size;

  int64_t counters(int64_t experts) const { return chunks > 1 ? chunks * experts : 0; }
  // For each expert, a block has a byte for each warp and two counts.
  static constexpr int64_t shared_bytes(int warps, int64_t experts) { return experts * (warps + 8); }
};

SortPlan plan_sort(int64_t picks, int64_t experts, const gpu::DeviceInfo& device);

// The warps that look for unused rows and fill them. There may be many such rows and few tokens.
inline int64_t plan_fill_warps(int64_t rows) { return smaller<int64_t>(rows, 4096); }

}  // namespace moesaic

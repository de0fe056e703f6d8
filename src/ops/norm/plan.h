// How RMSNorm divides its rows.
#pragma once

#include "core/portable.h"
#include "moesaic/core.h"

namespace moesaic {

// On CUDA, the threads of a block form groups, and a group takes one row at a time. The size of a group,
// which sets the order of a row's sums, depends on the width alone.
struct NormPlan {
  static constexpr int kVector = 8;       // consecutive values that a thread takes
  static constexpr int kHeldVectors = 2;  // that it keeps in registers
  static constexpr int kMaxThreads = 512;

  int group_threads;  // a power of two up to a warp, or whole warps
  int groups;
  int reciprocal;  // of `group_threads`, times 2^20 and rounded up

  MOESAIC_HOST_DEVICE int threads() const { return groups * group_threads; }
  MOESAIC_HOST_DEVICE int group_of(int thread) const { return thread * reciprocal >> 20; }
};

NormPlan plan_norm(int64_t width);
NormPlan plan_norm_backward(int64_t width);

// The number of partial sums of the weight's gradient. On CUDA each is a block's.
int64_t plan_norm_chunks(const Context& context, int64_t tokens, int64_t width);

}  // namespace moesaic

// A stable counting sort: rank the picks within chunks, scan the chunks' counts, then place.
#include "cuda/launch.cuh"
#include "cuda/reduce.cuh"
#include "routing/dispatch_tasks.h"

namespace moesaic {
namespace {

using namespace cuda;

constexpr int kThreads = 256;
constexpr int kScanThreads = 1024;

// A block per chunk. All its warps fetch and find equal ids; they update the counts in turn, to keep the
// order.
__global__ void __launch_bounds__(kThreads) rank_kernel(const __grid_constant__ PlanTask task) {
  __shared__ int32_t seen[kMaxExperts];
  for (int e = threadIdx.x; e < task.experts; e += kThreads) seen[e] = 0;
  await_inputs();
  for (int64_t row = global_thread(); row < task.rows; row += int64_t{gridDim.x} * kThreads)
    task.picks[row] = -1;
  const int64_t end = min((blockIdx.x + 1) * task.chunk_size, task.pick_count);
  for (int64_t first = blockIdx.x * task.chunk_size; first < end; first += kThreads) {
    const int64_t pick = first + threadIdx.x;
    const int expert = pick < end ? task.expert_of(pick) : -1;
    const uint32_t peers = __match_any_sync(kAllLanes, expert);
    const int earlier = __popc(peers & ((1U << lane_id()) - 1));
    int32_t before = 0;
    for (int turn = 0; turn < kThreads / kWarp; ++turn) {
      __syncthreads();
      if (turn != threadIdx.x / kWarp || expert < 0 || earlier > 0) continue;
      before = seen[expert];
      seen[expert] = before + __popc(peers);
    }
    before = __shfl_sync(kAllLanes, before, __ffs(peers) - 1);
    if (pick < end) task.slots[pick] = expert < 0 ? -1 : before + earlier;
  }
  __syncthreads();
  for (int e = threadIdx.x; e < task.experts; e += kThreads)
    task.chunk_counts[blockIdx.x * task.experts + e] = seen[e];
}

// Turns each chunk's counts into the number of picks before it, and fills counts and offsets.
__global__ void __launch_bounds__(kScanThreads) scan_kernel(const __grid_constant__ PlanTask task) {
  constexpr int kBatch = 16;  // loads in flight
  await_inputs();
  int32_t start = 0;
  for (int first = 0; first < task.experts; first += kScanThreads) {
    const int e = first + threadIdx.x;
    int32_t count = 0;
    for (int chunk = 0; e < task.experts && chunk < task.chunks; chunk += kBatch) {
      int32_t* column = task.chunk_counts + chunk * task.experts + e;
      int32_t own[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) own[i] = chunk + i < task.chunks ? column[i * task.experts] : 0;
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (chunk + i < task.chunks) column[i * task.experts] = count;
        count += own[i];
      }
    }
    const auto rows = block_exclusive_sum(static_cast<int32_t>(round_up(count, task.align)));
    if (e < task.experts) {
      task.counts[e] = count;
      task.offsets[e] = start + rows.before;
    }
    start += rows.total;
  }
  if (threadIdx.x == 0) task.offsets[task.experts] = start;
}

__global__ void __launch_bounds__(kThreads) place_kernel(const __grid_constant__ PlanTask task) {
  await_inputs();
  const int64_t pick = global_thread();
  const int expert = pick < task.pick_count ? task.expert_of(pick) : -1;
  if (expert < 0) return;
  const int32_t slot = task.offsets[expert] +
                       task.chunk_counts[pick / task.chunk_size * task.experts + expert] + task.slots[pick];
  task.slots[pick] = slot;
  task.picks[slot] = static_cast<int32_t>(pick);
}

}  // namespace

template <>
void PlanTask::run<Backend::Cuda>(const Context& context) const {
  launch(context, rank_kernel, {chunks, kThreads}, *this);
  launch(context, scan_kernel, {1, kScanThreads}, *this);
  launch(context, place_kernel, {ceil_div(pick_count, kThreads), kThreads}, *this);
}

}  // namespace moesaic

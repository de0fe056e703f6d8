// plan_dispatch: a stable counting sort in three kernels. The first ranks each pick among those of its expert
// within its chunk, with a counter for each expert in shared memory. The second scans the chunks' counts. The
// third adds the two to the expert's offset.
#include "cuda/reduce.cuh"
#include "cuda/runtime/launch.cuh"
#include "ops/routing/dispatch_problem.h"

namespace moesaic {
namespace {

using namespace gpu;

constexpr int kThreads = 256;
constexpr int kScanThreads = 1024;

// A block per chunk. All its warps fetch and find equal ids; they update the counts in turn, to keep the
// order.
__global__ void __launch_bounds__(kThreads) rank_kernel(const __grid_constant__ SortProblem problem) {
  __shared__ int32_t seen[kMaxExperts];
  for (int e = threadIdx.x; e < problem.experts; e += kThreads) seen[e] = 0;
  pdl_trigger_and_wait();
  for (int64_t row = global_thread(); row < problem.rows; row += int64_t{gridDim.x} * kThreads)
    problem.picks[row] = -1;
  const int64_t end = min((blockIdx.x + 1) * problem.plan.chunk_size, problem.pick_count);
  for (int64_t first = blockIdx.x * problem.plan.chunk_size; first < end; first += kThreads) {
    const int64_t pick = first + threadIdx.x;
    const int expert = pick < end ? problem.expert_of(pick) : -1;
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
    if (pick < end) problem.slots[pick] = expert < 0 ? expert : before + earlier;
  }
  __syncthreads();
  for (int e = threadIdx.x; e < problem.experts; e += kThreads)
    problem.chunk_counts[blockIdx.x * problem.experts + e] = seen[e];
}

// Turns each chunk's counts into the number of picks before it, and fills counts and offsets.
__global__ void __launch_bounds__(kScanThreads) scan_kernel(const __grid_constant__ SortProblem problem) {
  constexpr int kBatch = 16;  // loads in flight
  pdl_trigger_and_wait();
  int32_t start = 0;
  for (int first = 0; first < problem.experts; first += kScanThreads) {
    const int e = first + threadIdx.x;
    int32_t count = 0;
    for (int chunk = 0; e < problem.experts && chunk < problem.plan.chunks; chunk += kBatch) {
      int32_t* column = problem.chunk_counts + chunk * problem.experts + e;
      int32_t own[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        own[i] = chunk + i < problem.plan.chunks ? column[i * problem.experts] : 0;
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (chunk + i < problem.plan.chunks) column[i * problem.experts] = count;
        count += own[i];
      }
    }
    const auto rows = block_exclusive_sum(static_cast<int32_t>(round_up(count, problem.align)));
    if (e < problem.experts) {
      problem.counts[e] = count;
      problem.offsets[e] = start + rows.before;
    }
    start += rows.total;
  }
  if (threadIdx.x == 0) problem.offsets[problem.experts] = start;
}

__global__ void __launch_bounds__(kThreads) place_kernel(const __grid_constant__ SortProblem problem) {
  pdl_trigger_and_wait();
  const int64_t pick = global_thread();
  const int expert = pick < problem.pick_count ? problem.expert_of(pick) : -1;
  if (expert < 0) return;
  const int32_t slot = problem.offsets[expert] +
                       problem.chunk_counts[pick / problem.plan.chunk_size * problem.experts + expert] +
                       problem.slots[pick];
  problem.slots[pick] = slot;
  problem.picks[slot] = static_cast<int32_t>(pick);
}

}  // namespace

template <>
void SortProblem::run<Backend::Cuda>(const Context& context) const {
  launch(context, rank_kernel, {plan.chunks, kThreads}, *this);
  launch(context, scan_kernel, {1, kScanThreads}, *this);
  launch(context, place_kernel, {ceil_div(pick_count, kThreads), kThreads}, *this);
}

}  // namespace moesaic

// The projection as a kernel of its own, which leaves each slice's sums for the collapse.
#include "mhc/cuda/projector.cuh"

namespace moesaic::cuda {
namespace {

constexpr int kRing = 3;

template <bool kMixes>
struct Memory {
  TokenSlot<kMixes> ring[kRing][kTile];
  WarpSums sums;
};

// For few tokens, fetching the weights is the longest step, and this part of it overlaps the kernel before.
__device__ __forceinline__ void prefetch_weights(const MhcPreTask& task, int slice, int first_row, int rows) {
  constexpr int kLinesPerStream = kSlice * sizeof(float) / 128;
  const int column = slice * kSlice + lane_id() % kLinesPerStream * 32;
  if (threadIdx.x < 2) prefetch_to_l2(threadIdx.x == 0 ? task.gates.scale : task.gates.base);
  if (column >= task.shape.hidden) return;
  for (int row = first_row + threadIdx.x / kWarp; row < min(first_row + rows, task.gates.rows); row += kTile)
    prefetch_to_l2(task.gates.fn + task.shape.offset(row, lane_id() / kLinesPerStream) + column);
}

// The rows of fn are cut into `parts`, of kGroups groups each. The first part writes the mixed streams.
template <bool kMixes, int kGroups>
__global__ void __launch_bounds__(kProjectorThreads, 1)
    projection_kernel(const __grid_constant__ MhcPreTask task, int parts) {
  extern __shared__ uint4 shared[];
  auto& memory = *reinterpret_cast<Memory<kMixes>*>(shared);
  const Share share(task, blockIdx.x / parts, gridDim.x / parts);
  const int first_group = blockIdx.x % parts * kGroups;
  Projector<kMixes, kGroups> projector(task, share.slice, first_group);
  const int warp = projector.warp();
  const auto fetch = [&](int i) {
    if (i < share.tiles)
      Sources<kMixes>(task, projector, share.token(i, warp)).fetch(memory.ring[i % kRing][warp]);
    commit_copies();
  };
  // The collapse is not released early: its blocks would crowd onto the multiprocessors that this grid leaves
  // free.
  const Sources<kMixes> first(task, projector, share.token(0, warp));
  first.each(memory.ring[0][warp], [](void*, const void* global, bool) { prefetch_to_l2(global); });
  if (share.team == 0) prefetch_weights(task, share.slice, first_group * 8, kGroups * 8);
  await_previous_kernel();

  first.fetch(memory.ring[0][warp]);
  commit_copies();
  for (int i = 1; i < kRing; ++i) fetch(i);
  projector.load_weights();
  for (int i = 0; i < share.tiles; ++i) {
    const int64_t token = share.token(i, warp);
    await_copies<kRing - 1>();
    projector.mix_own(memory.ring[i % kRing], token);
    const float sum = projector.project(memory.ring[i % kRing], memory.sums);
    float* partials = task.partials + (token * task.slices + share.slice) * task.gates.sums_width();
    if (projector.has_sum() && token < task.shape.tokens) partials[min(lane_id(), task.gates.rows)] = sum;
    fetch(i + kRing);
  }
}

template <bool kMixes>
void launch_projection(const Context& context, const MhcPreTask& task) {
  const int multiprocessors = device_info(context).multiprocessors;
  const int64_t teams =
      clamped<int64_t>(multiprocessors / task.slices, 1, ceil_div(task.shape.tokens, kTile));
  // While there is room, three blocks share the fetching of a slice's weights, and each mixes it anew.
  const int groups = static_cast<int>(ceil_div(task.gates.rows, 8));
  const int parts = teams * task.slices * groups <= multiprocessors ? groups : 1;
  launch(context, parts == groups ? projection_kernel<kMixes, 1> : projection_kernel<kMixes, 3>,
         {teams * task.slices * parts, kProjectorThreads, sizeof(Memory<kMixes>)}, task, parts);
}

}  // namespace

void launch_tuned_projection(const Context& context, const MhcPreTask& task) {
  task.mixes ? launch_projection<true>(context, task) : launch_projection<false>(context, task);
}

}  // namespace moesaic::cuda

// The projection on the tensor cores as a kernel of its own, which leaves each slice's sums for the collapse.
// It serves few tokens, and cards without the single pass.
//
// All 8 warps have the role that projector.cuh describes, and each fetches its own token with cp.async.
// Shared memory holds kStages tiles and the warps' sums.
#include "cuda/runtime/spread.cuh"
#include "ops/mhc/cuda/projector.cuh"

namespace moesaic::gpu {
namespace {

constexpr int kStages = 3;

template <class T, bool kMixes>
struct Memory {
  TokenBuffer<T, kMixes> stages[kStages][kTile];
  WarpSums sums;
};

// For few tokens, fetching the weights is the longest step, and this part of it overlaps the kernel before.
__device__ __forceinline__ void prefetch_weights(const MhcPreProblem& problem, int slice, int first_row,
                                                 int rows) {
  constexpr int kLinesPerStream = kSlice * sizeof(float) / 128;
  const int column = slice * kSlice + lane_id() % kLinesPerStream * 32;
  if (threadIdx.x < 2) prefetch_to_l2(threadIdx.x == 0 ? problem.gates.scale.data : problem.gates.base.data);
  if (column >= problem.shape.hidden) return;
  if (problem.gates.norm && threadIdx.x < kLinesPerStream)
    prefetch_to_l2(address_of(problem.gates.norm.weight, column));
  for (int row = first_row + threadIdx.x / kWarp; row < min(first_row + rows, problem.gates.rows);
       row += kTile)
    prefetch_to_l2(address_of(problem.gates.fn,
                              (row * 4 + lane_id() / kLinesPerStream) * problem.shape.hidden + column));
}

// The rows of fn are cut into `parts`, of kRowTiles times 8 each. The first part writes the mixed streams.
template <class T, bool kMixes, int kRowTiles>
__global__ void __launch_bounds__(kProjectorThreads, 1)
    projection_kernel(const __grid_constant__ MhcPreProblem problem, int parts) {
  extern __shared__ uint4 shared[];
  auto& memory = *reinterpret_cast<Memory<T, kMixes>*>(shared);
  const BlockSchedule work(problem, blockIdx.x / parts, gridDim.x / parts);
  const int first_row_tile = blockIdx.x % parts * kRowTiles;
  Projector<T, kMixes, kRowTiles> projector(problem, work.slice, first_row_tile);
  const int warp = projector.warp();
  const auto fetch = [&](int i) {
    if (i < work.tiles)
      Sources<T, kMixes>(problem, projector, work.token(i, warp)).fetch(memory.stages[i % kStages][warp]);
    cp_async_commit();
  };
  const Sources<T, kMixes> first(problem, projector, work.token(0, warp));
  first.each(memory.stages[0][warp], [](void*, const void* global, bool) { prefetch_to_l2(global); });
  if (work.group == 0) prefetch_weights(problem, work.slice, first_row_tile * 8, kRowTiles * 8);
  pdl_wait();
  // The trigger hides the launch of the collapse. Long before the end, its blocks would crowd onto the
  // multiprocessors that this grid leaves free.
  if (work.tiles == 1) pdl_trigger();

  first.fetch(memory.stages[0][warp]);
  cp_async_commit();
  for (int i = 1; i < kStages; ++i) fetch(i);
  projector.load_weights();
  for (int i = 0; i < work.tiles; ++i) {
    const int64_t token = work.token(i, warp);
    cp_async_wait<kStages - 1>();
    projector.mix_own(memory.stages[i % kStages], token);
    if (i == work.tiles - 1) pdl_trigger();
    const float sum = projector.project(memory.stages[i % kStages], memory.sums);
    float* partials =
        problem.partials + (token * problem.plan.slices + work.slice) * problem.gates.sums_width();
    if (projector.has_sum() && token < problem.shape.tokens)
      partials[min(lane_id(), problem.gates.rows)] = sum;
    fetch(i + kStages);
  }
}

template <class T, bool kMixes>
void launch_projection(const Context& context, const MhcPreProblem& problem) {
  const MhcForwardPlan& plan = problem.plan;
  const bool one_row_tile = plan.row_parts * 8 >= problem.gates.rows;
  const size_t bytes = larger(sizeof(Memory<T, kMixes>), shared_bytes_to_run_alone(context));
  launch(context, one_row_tile ? projection_kernel<T, kMixes, 1> : projection_kernel<T, kMixes, 3>,
         {plan.groups * plan.slices * plan.row_parts, kProjectorThreads, bytes}, problem, plan.row_parts);
}

}  // namespace

void launch_mma_projection(const Context& context, const MhcPreProblem& problem) {
  with_16_bit_type(problem.shape, [&](auto type) {
    using T = decltype(type);
    problem.mixes ? launch_projection<T, true>(context, problem)
                  : launch_projection<T, false>(context, problem);
  });
}

}  // namespace moesaic::gpu

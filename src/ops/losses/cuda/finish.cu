// From the sums of each segment to the loss and its coefficients, in float64 and in a fixed order.
//
// Usually one block does it all. With a segment for each sequence there may be millions of terms. Then one
// kernel counts the live segments, a grid of blocks adds the terms with a warp to a segment, and a last
// kernel adds the blocks' sums. Shared memory serves only the sums over a block.
#include "cuda/reduce.cuh"
#include "cuda/runtime/launch.cuh"
#include "ops/losses/problem.h"

namespace moesaic {
namespace {

using namespace gpu;

__device__ int count_live_segments(const LossFinishProblem& problem) {
  int live = 0;
#pragma unroll 8
  for (int64_t segment = threadIdx.x; segment < problem.segments; segment += blockDim.x)
    live += problem.weight(segment) != 0;
  return reduce_block(live, Sum{});
}

__global__ void __launch_bounds__(kMaxThreads)
    finish_kernel(const __grid_constant__ LossFinishProblem problem) {
  pdl_trigger_and_wait();
  const int live = count_live_segments(problem);
  double sum = 0;
  for (int i = threadIdx.x; i < problem.segments * problem.columns(); i += blockDim.x)
    sum += problem.term(i / problem.columns(), i % problem.columns(), live);
  sum = reduce_block(sum, Sum{});
  if (threadIdx.x == 0) *problem.loss = static_cast<float>(sum);
}

__global__ void __launch_bounds__(kMaxThreads)
    live_kernel(const __grid_constant__ LossFinishProblem problem) {
  pdl_trigger_and_wait();
  const int live = count_live_segments(problem);
  if (threadIdx.x == 0) problem.scratch[problem.plan.blocks] = live;
}

__global__ void __launch_bounds__(FinishPlan::kThreads)
    terms_kernel(const __grid_constant__ LossFinishProblem problem) {
  pdl_trigger_and_wait();
  const auto live = static_cast<int64_t>(problem.scratch[problem.plan.blocks]);
  double sum = 0;
  for (int64_t segment = global_thread() / kWarp; segment < problem.segments;
       segment += gridDim.x * (blockDim.x / kWarp)) {
    for (int column = lane_id(); column < problem.columns(); column += kWarp)
      sum += problem.term(segment, column, live);
  }
  sum = reduce_block(sum, Sum{});
  if (threadIdx.x == 0) problem.scratch[blockIdx.x] = sum;
}

__global__ void __launch_bounds__(FinishPlan::kMaxBlocks)
    total_kernel(const __grid_constant__ LossFinishProblem problem) {
  pdl_trigger_and_wait();
  const double sum =
      reduce_block(threadIdx.x < problem.plan.blocks ? problem.scratch[threadIdx.x] : 0, Sum{});
  if (threadIdx.x == 0) *problem.loss = static_cast<float>(sum);
}

}  // namespace

template <>
void LossFinishProblem::run<Backend::Cuda>(const Context& context) const {
  if (plan.blocks == 0) return launch(context, finish_kernel, {1, threads_for(segments * columns())}, *this);
  launch(context, live_kernel, {1, threads_for(segments)}, *this);
  launch(context, terms_kernel, {plan.blocks, FinishPlan::kThreads}, *this);
  launch(context, total_kernel, {1, threads_for(plan.blocks)}, *this);
}

}  // namespace moesaic

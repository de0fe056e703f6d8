#include "ops/mhc/plan.h"

namespace moesaic {
namespace {

bool suits_single_pass(const MhcShape& shape, int slices, const gpu::DeviceInfo& device) {
  // A residual under this size stays in L2 anyway, and two kernels end sooner than an exchange between
  // blocks.
  constexpr int64_t kMinBytes = 8 << 20;
  // In a smaller split-K group, each block must reduce more tokens of a tile than it can answer in time.
  constexpr int kMinSlices = 8;
  // A lane of the reducer warp stands for a slice.
  constexpr int kMaxSlices = 32;
  return device.wgmma && shape.offset(shape.tokens, 0) * size_of(shape.dtype) > kMinBytes &&
         slices >= kMinSlices && slices <= smaller(kMaxSlices, device.multiprocessors);
}

MhcBackwardPlan with_chunks(MhcBackwardPlan plan, int64_t tokens, int64_t max_chunks, int64_t min_tokens) {
  plan.chunk_tokens =
      larger(round_up(ceil_div(tokens, larger<int64_t>(max_chunks, 1)), MhcBackwardPlan::kTile), min_tokens);
  plan.chunks = ceil_div(tokens, plan.chunk_tokens);
  return plan;
}

}  // namespace

MhcForwardPlan plan_mhc_forward(const MhcShape& shape, int rows, const gpu::DeviceInfo& device) {
  using Plan = MhcForwardPlan;
  constexpr int kSimtSliceWidth = 2048;
  const int slice_width = uses_tensor_cores(shape) ? Plan::kMmaSliceWidth : kSimtSliceWidth;
  const auto slices = static_cast<int>(ceil_div(shape.hidden, slice_width));
  if (!uses_tensor_cores(shape)) return {Plan::Kernel::Simt, slice_width, slices};
  const auto groups = static_cast<int>(
      clamped<int64_t>(device.multiprocessors / slices, 1, ceil_div(shape.tokens, Plan::kTile)));
  if (suits_single_pass(shape, slices, device))
    return {Plan::Kernel::SinglePass, slice_width, slices, groups, 1};
  // With few tokens, fetching fn takes longest. While there is room, several blocks share that, 8 rows each.
  const auto row_tiles = static_cast<int>(ceil_div(rows, 8));
  return {Plan::Kernel::Mma, slice_width, slices, groups,
          groups * slices * row_tiles <= device.multiprocessors ? row_tiles : 1};
}

// More chunks give the last step more blocks, and the gradient of fn more partial sums to add.
MhcBackwardPlan plan_mhc_backward(const MhcShape& shape, const gpu::DeviceInfo& device) {
  const MhcBackwardPlan plan{
      .tensor_cores = uses_tensor_cores(shape) && device.shared_bytes >= MhcBackwardPlan::kMmaSharedBytes,
      .gate_run = MhcBackwardPlan::kCudaGateRun,
      .spans = ceil_div(shape.hidden, MhcBackwardPlan::kMmaSpan)};
  if (!plan.tensor_cores) return with_chunks(plan, shape.tokens, 16, 256);
  // A multiprocessor holds one block. If one wave would leave a fifth of them idle, four waves even that out.
  const int waves = device.multiprocessors % plan.spans < device.multiprocessors / 5 ? 1 : 4;
  return with_chunks(plan, shape.tokens, device.multiprocessors * waves / plan.spans, 64);
}

MhcBackwardPlan plan_mhc_backward_on_cpu(const MhcShape& shape) {
  return with_chunks({.gate_run = 1}, shape.tokens, 1, 1);
}

}  // namespace moesaic

#include "ops/mhc/plan.h"

#include <bit>
#include <optional>

namespace moesaic {
namespace {

bool suits_single_pass(const MhcShape& shape, int slices, const gpu::DeviceInfo& device) {
  // A residual under this size stays in L2 anyway, and two kernels end sooner than an exchange between
  // blocks.
  constexpr int64_t kMinBytes = 8 << 20;
  // In a smaller split-K group, each block must reduce more tokens of a tile than it can answer in time.
  constexpr int kMinSlices = 3;
  // A lane of the reducer warp stands for a slice.
  constexpr int kMaxSlices = 32;
  return device.wgmma && shape.offset(shape.tokens, 0) * size_of(shape.dtype) > kMinBytes &&
         slices >= kMinSlices && slices <= smaller(kMaxSlices, device.multiprocessors);
}

int slices_of(const MhcShape& shape) {
  return static_cast<int>(ceil_div(shape.hidden, MhcForwardPlan::kSliceWidth));
}

// The fewest warps that cover a row in as few turns as `most` would. Past 32 slices, the order of the norm's
// sum needs a number that divides 32 (cuda/layer_input.cuh).
int warps_for_row(int slices, int most) {
  if (slices > 32) return static_cast<int>(std::bit_floor(static_cast<unsigned>(most)));
  return static_cast<int>(ceil_div(slices, ceil_div(slices, most)));
}

MhcBackwardPlan with_chunks(MhcBackwardPlan plan, int64_t tokens, int64_t max_chunks, int64_t min_tokens) {
  plan.chunk_tokens =
      larger(round_up(ceil_div(tokens, larger<int64_t>(max_chunks, 1)), MhcBackwardPlan::kTile), min_tokens);
  plan.chunks = plan.long_chunks = ceil_div(tokens, plan.chunk_tokens);
  return plan;
}

// Cuts each multiprocessor's share into three units. A wave of long chunks, of two units, comes first, and
// short ones go to whichever multiprocessor is free. So if another kernel holds a few, the long chunks that
// had to wait end a third late, where equal chunks would take twice the time.
std::optional<MhcBackwardPlan> with_tapered_chunks(MhcBackwardPlan plan, int64_t tokens,
                                                   int multiprocessors) {
  constexpr int64_t kMinUnitTokens = 512;  // the second wave then costs about 2%
  const int64_t room = 3 * int64_t{multiprocessors};
  const int64_t units = room / plan.spans;
  if (room % plan.spans > room / 10 || units == 0 || tokens < units * kMinUnitTokens) return {};
  plan.short_chunk_tokens = round_up(ceil_div(tokens, units), MhcBackwardPlan::kTile);
  plan.chunk_tokens = 2 * plan.short_chunk_tokens;
  plan.long_chunks = multiprocessors / plan.spans;
  plan.chunks = ceil_div(tokens, plan.short_chunk_tokens) - plan.long_chunks;
  return plan;
}

}  // namespace

MhcForwardPlan plan_mhc_forward(const MhcShape& shape, int rows, bool collapses,
                                const gpu::DeviceInfo& device) {
  using Plan = MhcForwardPlan;
  const int slices = slices_of(shape);
  const auto row_tiles = static_cast<int>(ceil_div(rows, 8));
  if (!uses_16_bit_mma(shape)) {
    const bool few = shape.tokens <= 16 ||
                     ceil_div(shape.tokens, 16) * slices * row_tiles <= 4 * int64_t{device.multiprocessors};
    return {.kernel = Plan::Kernel::Tf32,
            .slices = slices,
            .row_parts = few || !shape.has_whole_vectors()
                             ? row_tiles
                             : static_cast<int>(ceil_div(row_tiles, Plan::kTf32MaxRowTiles)),
            .few_tokens = few};
  }
  const auto groups = static_cast<int>(
      clamped<int64_t>(device.multiprocessors / slices, 1, ceil_div(shape.tokens, Plan::kTile)));
  if (collapses && suits_single_pass(shape, slices, device))
    return {Plan::Kernel::SinglePass, slices, groups, 1};
  // With few tokens, fetching fn takes longest. While there is room, several blocks share that, 8 rows each.
  return {Plan::Kernel::Mma, slices, groups,
          groups * slices * row_tiles <= device.multiprocessors ? row_tiles : 1};
}

int plan_mhc_collapse_warps(const MhcShape& shape, const gpu::DeviceInfo& device) {
  const int limit = max_collapse_warps(specialized_streams(shape));
  // With many tokens, a multiprocessor should hold several blocks, so that some load while others wait.
  const int64_t blocks = clamped<int64_t>(ceil_div(2 * shape.tokens, device.multiprocessors), 1, 4);
  const int most = smaller(limit, (limit + 1) / static_cast<int>(blocks));
  return larger(warps_for_row(slices_of(shape), most), kMinCollapseWarps);
}

MhcPostCollapsePlan plan_mhc_post_collapse(const MhcShape& shape, const gpu::DeviceInfo& device) {
  constexpr int kMaxCluster = 8;
  const int slices = slices_of(shape);
  // One multiprocessor takes a microsecond to mix a token, so idle ones share it while each gets 4 slices or
  // more.
  int cluster = 1;
  while (device.clusters && cluster < kMaxCluster && 2 * cluster * shape.tokens <= device.multiprocessors &&
         2 * cluster * 4 <= slices)
    cluster *= 2;
  const int most = shape.tokens <= 2 * int64_t{device.multiprocessors} ? MhcPostCollapsePlan::kMaxWarps : 5;
  return {cluster, static_cast<int>(ceil_div(warps_for_row(slices, smaller(most * cluster, 32)), cluster))};
}

// More chunks give the last step more blocks, and the gradient of fn more partial sums to add.
MhcBackwardPlan plan_mhc_backward(const MhcShape& shape, const gpu::DeviceInfo& device) {
  const bool mma_16_bit = uses_16_bit_mma(shape) && device.shared_bytes >= MhcBackwardPlan::kMmaSharedBytes;
  const MhcBackwardPlan plan{.mma_16_bit = mma_16_bit,
                             .scales_terms = mma_16_bit && shape.dtype == DType::Float16,
                             .gate_run = MhcBackwardPlan::kCudaGateRun,
                             .spans = ceil_div(shape.hidden, MhcBackwardPlan::kMmaSpan)};
  if (!plan.mma_16_bit) {
    const int64_t for_16_blocks_each = 16 * int64_t{device.multiprocessors} / (shape.streams * plan.spans);
    return with_chunks(plan, shape.tokens, smaller<int64_t>(for_16_blocks_each, 16), 256);
  }
  if (const auto tapered = with_tapered_chunks(plan, shape.tokens, device.multiprocessors)) return *tapered;
  // A multiprocessor holds one block. If one wave would leave a fifth of them idle, four waves even that out.
  const int waves = device.multiprocessors % plan.spans < device.multiprocessors / 5 ? 1 : 4;
  return with_chunks(plan, shape.tokens, device.multiprocessors * waves / plan.spans, 64);
}

MhcBackwardPlan plan_mhc_backward_on_cpu(const MhcShape& shape) {
  return with_chunks({.gate_run = 1}, shape.tokens, 1, 1);
}

int64_t plan_mhc_norm_run(const MhcShape& shape, const gpu::DeviceInfo& device) {
  return clamped<int64_t>(ceil_div(shape.tokens, int64_t{kMhcNormBlocks} * device.multiprocessors), 1,
                          kMhcMaxNormRun);
}

}  // namespace moesaic

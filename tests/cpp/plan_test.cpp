// The plans of the kernels, which need no GPU.
#include <gtest/gtest.h>

#include "ops/gemm/plan.h"
#include "ops/mhc/plan.h"
#include "ops/routing/plan.h"
#include "ops/vocab/plan.h"
#include "ops/vocab/problem.h"

namespace moesaic {
namespace {

constexpr gpu::DeviceInfo kHopper{132, 227 << 10, true, true, true};
constexpr gpu::DeviceInfo kBlackwell{148, 227 << 10, true, true, false};
constexpr gpu::DeviceInfo kAda{128, 99 << 10};

using Kernel = MhcForwardPlan::Kernel;

TEST(MhcPlan, TheSplitIgnoresTheTokenCount) {
  for (const DType dtype : {DType::BFloat16, DType::Float16, DType::Float32}) {
    for (const int hidden : {72, 2052, 4096, 7168, 16384}) {
      const MhcForwardPlan one = plan_mhc_forward({dtype, 1, 4, hidden}, 24, true, kHopper);
      for (const int64_t tokens : {2, 17, 523, 8192, 1 << 20}) {
        const MhcForwardPlan many = plan_mhc_forward({dtype, tokens, 4, hidden}, 24, true, kHopper);
        EXPECT_EQ(many.slices, one.slices);
        EXPECT_EQ(many.kernel == Kernel::Tf32, one.kernel == Kernel::Tf32);
      }
    }
  }
}

TEST(MhcPlan, TheSinglePassNeedsSm90aAndAResidentGrid) {
  const MhcShape shape{DType::BFloat16, 8192, 4, 7168};
  const MhcForwardPlan plan = plan_mhc_forward(shape, 24, true, kHopper);
  EXPECT_EQ(plan.kernel, Kernel::SinglePass);
  EXPECT_LE(plan.groups * plan.slices, kHopper.multiprocessors);
  EXPECT_EQ(plan_mhc_forward(shape, 24, true, kBlackwell).kernel, Kernel::Mma);
  EXPECT_EQ(plan_mhc_forward(shape, 24, true, kAda).kernel, Kernel::Mma);
  EXPECT_EQ(plan_mhc_forward(shape, 24, false, kHopper).kernel, Kernel::Mma);
  gpu::DeviceInfo partition = kHopper;
  partition.multiprocessors = plan.slices - 1;
  EXPECT_EQ(plan_mhc_forward(shape, 24, true, partition).kernel, Kernel::Mma);
}

TEST(MhcPlan, CollapsesFitTheCardAndKeepTheOrderOfTheNorm) {
  for (int hidden = 8; hidden < 40000; hidden += 248) {
    for (const int64_t tokens : {1, 16, 48, 200, 8192}) {
      for (const gpu::DeviceInfo& device : {kHopper, kAda}) {
        const MhcShape shape{DType::BFloat16, tokens, 4, hidden};
        const int collapsers = plan_mhc_collapse_warps(shape, device);
        const MhcPostCollapsePlan post = plan_mhc_post_collapse(shape, device);
        ASSERT_LE(collapsers, max_collapse_warps(4));
        ASSERT_LE(post.warps, MhcPostCollapsePlan::kMaxWarps);
        ASSERT_TRUE(device.clusters || post.cluster == 1);
        for (const int warps : {collapsers, post.cluster * post.warps})
          ASSERT_TRUE(hidden > 32 * 256 ? 32 % warps == 0 : warps <= 32) << hidden << " " << tokens;
      }
    }
  }
}

TEST(MhcPlan, BackwardFitsTheSharedMemoryAndCoversEveryToken) {
  for (const int64_t tokens : {1, 63, 6151, 8191, 126721}) {
    for (int hidden = 8; hidden <= 32768; hidden += 120) {
      for (const gpu::DeviceInfo& device : {kHopper, kAda}) {
        const MhcBackwardPlan plan = plan_mhc_backward({DType::BFloat16, tokens, 4, hidden}, device);
        ASSERT_EQ(plan.mma_16_bit, device.shared_bytes > kAda.shared_bytes);
        ASSERT_GE(plan.chunk_begin(plan.chunks), tokens) << hidden;
        ASSERT_LT(plan.chunk_begin(plan.chunks - 1), tokens) << hidden;
      }
    }
  }
}

TEST(MhcPlan, BackwardEndsWithShortChunks) {
  const MhcBackwardPlan plan = plan_mhc_backward({DType::BFloat16, 8192, 4, 4096}, kHopper);
  EXPECT_LE(plan.long_chunks * plan.spans, kHopper.multiprocessors);
  EXPECT_GT(plan.chunks, plan.long_chunks);
  EXPECT_LT(plan.short_chunk_tokens, plan.chunk_tokens);
}

TEST(SortPlan, FitsTheSharedMemoryAndCoversEveryPick) {
  for (const gpu::DeviceInfo& device : {kHopper, kAda}) {
    for (const int64_t picks : {0, 1, 257, 2049, 131073, 1 << 30}) {
      for (int experts = 1; experts <= kMaxExperts; ++experts) {
        const SortPlan plan = plan_sort(picks, experts, device);
        ASSERT_LT(SortPlan::shared_bytes(plan.warps, experts), device.shared_bytes);
        ASSERT_GE(plan.chunks * plan.chunk_size, picks);
      }
    }
  }
}

TEST(LogProbsPlan, OnlyCardsWithClustersSplitARow) {
  for (const double top_p : {0.9, 1.0}) {
    const LogProbsProblem problem{.vocabulary = {.format = {DType::BFloat16}, .tokens = 1, .columns = 151936},
                                  .top_p = {.scalar = top_p},
                                  .temperature = {.scalar = 1}};
    EXPECT_GT(plan_log_probs(problem, kHopper).cluster, 1);
    EXPECT_EQ(plan_log_probs(problem, kAda).cluster, 1);
  }
}

TEST(LogProbsPlan, TheUnfilteredKernelHoldsTheWholeRow) {
  for (const gpu::DeviceInfo& device : {kHopper, kAda}) {
    for (const int64_t tokens : {1, 16, 4096}) {
      for (int columns = 1; columns <= kMaxVocabulary; columns += columns / 8 + 1) {
        const LogProbsProblem problem{
            .vocabulary = {.format = {DType::Float32}, .tokens = tokens, .columns = columns},
            .top_p = {.scalar = 1},
            .temperature = {.scalar = 1}};
        const LogProbsPlan plan = plan_log_probs(problem, device);
        const bool unfiltered = plan.kernel == LogProbsPlan::Kernel::Unfiltered;
        EXPECT_TRUE(unfiltered || columns > 16384);
        if (!unfiltered) continue;
        EXPECT_GE(plan.cluster * plan.vectors, columns / 4);
        EXPECT_LT(16 * plan.shared_vectors(), device.shared_bytes);
      }
    }
  }
}

TEST(SamplePlan, TheUnfilteredKernelGivesEachWarpWholeVectors) {
  for (const gpu::DeviceInfo& device : {kHopper, kAda}) {
    for (const int64_t tokens : {1, 16, 4096}) {
      for (int columns = 1; columns <= kMaxVocabulary; columns += columns / 8 + 1) {
        SampleProblem problem{
            .filter = {.vocabulary = {.format = {DType::Float32}, .tokens = tokens, .columns = columns},
                       .top_p = {.scalar = 1},
                       .temperature = {.scalar = 1}}};
        const LogProbsPlan plan = plan_sample(problem, device);
        const bool unfiltered = plan.kernel == LogProbsPlan::Kernel::Unfiltered;
        EXPECT_TRUE(unfiltered || columns > 16384);
        if (!unfiltered) continue;
        EXPECT_GE(plan.cluster * plan.vectors, larger(columns / 4, 1));
        EXPECT_EQ(plan.vectors % plan.threads, 0);
        EXPECT_LT(16 * plan.shared_vectors(), device.shared_bytes);
        problem.max_kept = 1;
        EXPECT_NE(plan_sample(problem, device).kernel, LogProbsPlan::Kernel::Unfiltered);
      }
    }
  }
}

TEST(CpuGemmPlan, TilesStayWideWhereThreadsGetEquallyMany) {
  EXPECT_EQ(tile_columns(1024, 1, 1, false), 512);
  EXPECT_EQ(tile_columns(1024, 1, 2, true), 512);
  EXPECT_EQ(tile_columns(1024, 1, 4, true), 256);
  EXPECT_EQ(tile_columns(1024, 2, 2, false), 256);
  EXPECT_EQ(tile_columns(1, 3, 64, true), kGemmTile);
}

TEST(RoutePlan, EveryExpertCountFitsInRegisters) {
  for (int experts = 1; experts <= kMaxExperts; ++experts) {
    const LaneLayout layout = lane_layout_for(experts);
    ASSERT_GE(layout.capacity(), experts);
    ASSERT_LE(layout.per_lane, 32);
  }
}

}  // namespace
}  // namespace moesaic

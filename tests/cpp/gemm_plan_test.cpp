// The CUDA plans of the matrix products, which need no GPU.
#include <gtest/gtest.h>

#include "ops/gemm/cuda_plan.h"

namespace moesaic::gpu {
namespace {

constexpr DeviceInfo kHopper{132, 227 << 10, true, true, true};
constexpr DeviceInfo kBlackwell{148, 227 << 10, true, true, false};
constexpr DType kCodes = DType::Float8E4M3;
constexpr int64_t kRowCounts[] = {1, 2, 7, 16, 17, 64, 65, 100, 129, 200, 523, 2048, 8191, 1 << 20};

using Kernel = ProductPlan::Kernel;

// No plan reads memory, so the operands need none.
GemmProblem problem_of(DType dtype, int64_t rows, int64_t n, int64_t k, int64_t experts = 1) {
  static const int32_t offsets = 0;
  const int64_t stride = k * size_of(dtype);
  RowGroups groups{rows, experts};
  if (experts > 1) groups.offsets = {{.data = reinterpret_cast<const char*>(&offsets)}, DType::Int32};
  return {.groups = groups,
          .x = {{.stride = stride}, dtype, k},
          .weight = {nullptr, dtype, n, k, true, stride, n * stride},
          .y = {nullptr, dtype == kCodes ? DType::BFloat16 : dtype}};
}

template <class Check>
void for_each_product(const Check& check) {
  for (const DType dtype : {DType::BFloat16, DType::Float16, DType::Float32, kCodes}) {
    for (const int64_t experts : {1, 8, 128}) {
      for (const auto& [n, k] :
           {std::pair{16, 128}, {130, 2048}, {1536, 2048}, {7168, 4096}, {151936, 2048}}) {
        for (const int64_t rows : kRowCounts) check(product_of(problem_of(dtype, rows, n, k, experts)));
      }
    }
  }
}

TEST(GemmPlan, TheArithmeticDependsOnTheDtypeAndTheCardAlone) {
  for_each_product([](const Product& product) {
    const bool is_wide = product.a.matrix.dtype == DType::Float32;
    ASSERT_EQ(plan_product(product, kHopper).kernel, is_wide ? Kernel::Fp32 : Kernel::Wgmma);
    ASSERT_EQ(plan_product(product, kBlackwell).kernel, is_wide ? Kernel::Fp32 : Kernel::Mma);
  });
}

TEST(GemmPlan, StagesFitTheCardAndTilesFitTheStages) {
  for_each_product([](const Product& product) {
    const ProductPlan plan = plan_product(product, kHopper);
    if (plan.kernel != Kernel::Wgmma) return;
    const WgmmaPipeline& pipeline = plan.pipeline;
    ASSERT_GE(pipeline.stages, 3);
    ASSERT_LE(pipeline.stages, kMaxStages);
    ASSERT_LE(pipeline.shared_bytes + static_shared_bytes(pipeline.shape.consumers), kHopper.shared_bytes);
    ASSERT_EQ(pipeline.layer_bytes % 1024, 0);
    ASSERT_LE(round_up(plan.tiling.n_step, plan.tiling.granule), pipeline.b_capacity);
    ASSERT_LE(pipeline.b_capacity, pipeline.shape.max_n);
    ASSERT_GE(int64_t{plan.tiling.m_tiles} * plan.tiling.m_step, product.m);
    ASSERT_LE(plan.blocks, kHopper.multiprocessors);
    ASSERT_TRUE(plan.tiling.multicast == Multicast::None || plan.blocks % 2 == 0);
  });
}

TEST(GemmPlan, BoxesCoverEveryTileAndStayInItsStage) {
  for_each_product([](const Product& product) {
    const ProductPlan plan = plan_product(product, kHopper);
    if (plan.kernel != Kernel::Wgmma) return;
    for (int n = 1; n <= smaller<int64_t>(plan.pipeline.b_capacity, product.groups.given.rows); ++n) {
      const Boxes boxes = plan.pipeline.boxes_for(n);
      ASSERT_GE(boxes.rows, n);
      ASSERT_LE(boxes.rows, plan.pipeline.b_capacity);
      // Each box starts on a whole period of the swizzle.
      ASSERT_TRUE(boxes.tall_rows == boxes.rows || boxes.tall_rows % 8 == 0);
    }
  });
}

TEST(GemmPlan, AGatheredOperandIsNotMulticast) {
  const int32_t picks = 0;
  for (const DType dtype : {DType::BFloat16, kCodes}) {
    for (const int64_t rows : kRowCounts) {
      GemmProblem problem = problem_of(dtype, rows, 1536, 2048, 8);
      problem.x.picks = &picks;
      const ProductPlan plan = plan_product(product_of(problem), kHopper);
      EXPECT_NE(plan.tiling.multicast, Multicast::B);
      EXPECT_EQ(plan.pipeline.shape.layers, 1);
      EXPECT_TRUE(plan.pipeline.b_capacity == 16 || plan.pipeline.b_capacity % 32 == 0);
    }
  }
}

}  // namespace
}  // namespace moesaic::gpu

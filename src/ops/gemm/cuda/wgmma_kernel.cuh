// Hopper's product: a persistent, warp-specialized kernel on TMA and wgmma.
//
// As a rule a is wgmma's 64-row operand, and b its other one, whose width is any multiple of 16. So an
// expert's rows are padded by 8 on average, and the same code streams the weights past a single token.
// wgmma_quantized.cuh has the exception.
//
// The first warpgroup is the producer. It finds the block's tiles and fills a ring of stages, each with one
// or three steps of 128 bytes of k, behind full and empty barriers. One or two consumer warpgroups multiply
// and store, as WgmmaShape describes. With many rows, a cluster of two blocks loads the operand that their
// tiles share by multicast.
//
// Dynamic shared memory holds the stages, as WgmmaPipeline lays them out. The barriers, the tiles' places and
// each consumer's staging buffer are static.
#pragma once

#include "cuda/runtime/launch.cuh"
#include "cuda/sm90/registers.cuh"
#include "ops/gemm/cuda/launchers.h"
#include "ops/gemm/cuda/wgmma_consumer.cuh"
#include "ops/gemm/cuda/wgmma_producer.cuh"
#include "ops/gemm/cuda/wgmma_quantized.cuh"

namespace moesaic::gpu {

template <class V>
__device__ __forceinline__ void prepare_pipeline(const WgmmaArguments& arguments, StageBarriers& barriers,
                                                 TileQueue& queue) {
  if (threadIdx.x < arguments.pipeline.stages) {
    barriers.full[threadIdx.x].initialize(Producer<V>::arrivals(arguments.product));
    barriers.empty[threadIdx.x].initialize(V::kReaders *
                                           StageRing::releases_of_warp<V::kScaled>(arguments.cluster_size()));
    if (threadIdx.x == 0) queue.initialize(Producer<V>::loading_warps(arguments.product));
    fence_mbarrier_init();
  }
  if (threadIdx.x == kWarp && !arguments.product.a.is_gathered()) prefetch_tensor_map(arguments.a_map);
  if (threadIdx.x == kWarp && !arguments.product.b.is_gathered()) {
    prefetch_tensor_map(arguments.b_map);
    if (!V::kSumsRows) prefetch_tensor_map(arguments.short_b_map);
  }
  __syncthreads();
  if (arguments.cluster_size() == 1) return;
  cluster_arrive_relaxed();
  cluster_wait();
}

// A block's shared memory must outlast the arrivals of the other block of its pair.
__device__ __forceinline__ void leave_together(const WgmmaArguments& arguments) {
  if (arguments.cluster_size() == 1) return;
  cluster_sync();
}

template <class V>
__global__ void __launch_bounds__(V::kThreads, V::kConsumers == 1 ? 2 : 1)
    wgmma_kernel(const __grid_constant__ WgmmaArguments arguments) {
  extern __shared__ __align__(1024) char wgmma_stages[];
  __shared__ StageBarriers barriers;
  __shared__ TileQueue queue;
  __shared__ Turns turns;
  __shared__ EpilogueStaging staging[V::kConsumers];
  static_assert(sizeof(barriers) + sizeof(queue) + sizeof(turns) + sizeof(staging) <=
                static_shared_bytes(V::kConsumers));
  prepare_pipeline<V>(arguments, barriers, queue);
  const StageRing ring(arguments.pipeline, barriers, wgmma_stages);
  const int consumer = warp_id() / 4 - 1;
  if (consumer < 0) {
    shrink_registers<56>();
    Producer<V>(arguments, queue).run(ring);
    leave_together(arguments);
  } else {
    grow_registers<V::kConsumers == 1 ? 200 : 224>();
    pdl_wait();
    const int index = V::kConsumers == 1 ? 0 : consumer;
    if constexpr (V::kScaled && V::kConsumers == 2) {
      QuantizedConsumer<V>(arguments, ring, index).run(staging[index]);
    } else {
      Consumer<V>(arguments, ring, turns, index).run(staging[index]);
    }
    leave_together(arguments);
  }
}

inline MatrixStack stack_of(const Factor& factor, int64_t rows, int64_t matrices = 1) {
  const RowMatrix& matrix = factor.matrix;
  return {matrix.rows.data,   matrix.dtype, matrix.width,       rows,
          matrix.rows.stride, matrices,     factor.group_stride};
}

inline WgmmaArguments wgmma_arguments(const Context& context, const Product& product,
                                      const ProductPlan& plan) {
  const Factor& a = product.a;
  const Factor& b = product.b;
  const WgmmaPipeline& pipeline = plan.pipeline;
  const int64_t rows = product.groups.given.rows;
  WgmmaArguments arguments{{},
                           {},
                           {},
                           product,
                           plan.tiling,
                           pipeline,
                           Divisor(larger(a.matrix.top_k, b.matrix.top_k)),
                           plan.is_dynamic};
  if (product.sums_rows) {
    if (!a.is_gathered()) arguments.a_map = ragged_tensor_map(context, stack_of(a, rows), kSliceRows);
    if (!b.is_gathered()) arguments.b_map = ragged_tensor_map(context, stack_of(b, rows), kSliceRows);
    return arguments;
  }
  arguments.a_map =
      tensor_map(context, stack_of(a, a.k_major ? product.m : product.fixed, product.group_count()),
                 pipeline.slice_rows);
  if (b.is_gathered()) return arguments;
  arguments.b_map = tensor_map(context, stack_of(b, rows), pipeline.tall_box);
  arguments.short_b_map = tensor_map(context, stack_of(b, rows), pipeline.short_box);
  return arguments;
}

template <class V>
void launch_variant(const Context& context, const Product& product, const ProductPlan& plan) {
  const Launch shape{plan.blocks, V::kThreads, static_cast<size_t>(plan.pipeline.shared_bytes),
                     plan.tiling.multicast == Multicast::None ? 1 : 2};
  if (plan.is_dynamic) fill_bytes(context, product.next_tile, sizeof(uint32_t), 0);
  launch(context, wgmma_kernel<V>, shape, wgmma_arguments(context, product, plan));
}

template <DType kDType, bool kAKMajor, const WgmmaShape&... kShapes>
void launch_one_of(const Context& context, const Product& product, const ProductPlan& plan) {
  ((plan.pipeline.shape == kShapes
        ? launch_variant<WgmmaVariant<kDType, kShapes, kAKMajor>>(context, product, plan)
        : void()),
   ...);
}

// The variants that are compiled. wgmma reads e4m3 only if it is K-major.
template <DType kDType>
void launch_wgmma(const Context& context, const Product& product, const ProductPlan& plan) {
  if constexpr (kDType == DType::Float8E4M3) {
    launch_one_of<kDType, true, kNarrowQuantizedShape, kFewRowsShape, kQuantizedShape>(context, product,
                                                                                       plan);
  } else if (product.sums_rows) {
    launch_variant<WgmmaVariant<kDType, kPingPongShape, false, false>>(context, product, plan);
  } else if (product.a.k_major) {
    launch_one_of<kDType, true, kNarrowShape, kFewRowsShape, kPingPongShape, kCooperativeShape>(
        context, product, plan);
  } else {
    launch_one_of<kDType, false, kFewRowsShape, kPingPongShape, kCooperativeShape>(context, product, plan);
  }
}

}  // namespace moesaic::gpu

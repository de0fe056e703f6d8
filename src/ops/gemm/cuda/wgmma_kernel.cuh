// Hopper's product: a persistent, warp-specialized kernel on TMA and wgmma.
//
// The weights are wgmma's 64-row operand, and a group's rows are its other one, whose width is any multiple
// of 16. So an expert is padded by 8 rows on average, and the same code streams the weights past a single
// token.
//
// The first warpgroup is the producer. It finds the block's tiles and fills a ring of stages, each with 128
// bytes of k, behind full and empty barriers. One or two consumer warpgroups multiply and store, as
// WgmmaShape describes. With many rows, a cluster of two blocks loads the operand that their tiles share by
// multicast.
//
// Dynamic shared memory holds the stages, as WgmmaPipeline lays them out. The barriers, the tiles' places and
// each consumer's staging buffer are static.
#pragma once

#include "cuda/runtime/launch.cuh"
#include "cuda/sm90/registers.cuh"
#include "ops/gemm/cuda/launchers.h"
#include "ops/gemm/cuda/wgmma_consumer.cuh"
#include "ops/gemm/cuda/wgmma_producer.cuh"

namespace moesaic::gpu {

template <class V>
__device__ __forceinline__ void prepare_pipeline(const WgmmaArguments& arguments, StageBarriers& barriers,
                                                 TileQueue& queue) {
  if (threadIdx.x < arguments.pipeline.stages) {
    barriers.full[threadIdx.x].initialize(Producer<V>::arrivals(arguments.product));
    barriers.empty[threadIdx.x].initialize(Consumer<V>::kReaders * arguments.cluster_size());
    if (threadIdx.x < TileQueue::kSlots)
      queue.initialize(threadIdx.x, Producer<V>::loading_warps(arguments.product));
    fence_mbarrier_init();
  }
  if (threadIdx.x == kWarp && !arguments.product.a.is_gathered()) prefetch_tensor_map(arguments.a_map);
  if (threadIdx.x == kWarp && !arguments.product.b.is_gathered()) prefetch_tensor_map(arguments.b_map);
  __syncthreads();
  if (arguments.cluster_size() == 1) return;
  cluster_arrive_relaxed();
  cluster_wait();
}

// A block's shared memory must outlast the arrivals of the other block of its pair.
__device__ __forceinline__ void leave_together(const WgmmaArguments& arguments) {
  if (arguments.cluster_size() == 1) return;
  cluster_arrive_relaxed();
  cluster_wait();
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
    Consumer<V>(arguments, ring, turns, index).run(staging[index]);
    leave_together(arguments);
  }
}

inline WgmmaArguments wgmma_arguments(const Context& context, const Product& product,
                                      const ProductPlan& plan) {
  const auto rows_map = [&](const Factor& factor, int box_rows) {
    const RowMatrix& matrix = factor.matrix;
    if (factor.is_gathered()) return CUtensorMap{};
    return ragged_tensor_map(
        context,
        {matrix.rows.data, matrix.dtype, matrix.width, product.groups.given.rows, matrix.rows.stride},
        box_rows);
  };
  const Divisor top_k(larger(product.a.matrix.top_k, product.b.matrix.top_k));
  if (product.sums_rows)
    return {rows_map(product.a, kSliceRows),
            rows_map(product.b, kSliceRows),
            product,
            plan.tiling,
            plan.pipeline,
            top_k};
  const RowMatrix& weight = product.a.matrix;
  const MatrixStack weights{weight.rows.data,      weight.dtype,
                            weight.width,          product.a.k_major ? product.m : product.fixed,
                            weight.rows.stride,    product.group_count(),
                            product.a.group_stride};
  return {tensor_map(context, weights, plan.pipeline.slice_rows),
          rows_map(product.b, plan.pipeline.b_capacity),
          product,
          plan.tiling,
          plan.pipeline,
          top_k};
}

template <class V>
void launch_variant(const Context& context, const Product& product, const ProductPlan& plan) {
  const Launch shape{plan.blocks, V::kThreads, static_cast<size_t>(plan.pipeline.shared_bytes),
                     plan.tiling.multicast == Multicast::None ? 1 : 2};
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

// The producer warpgroup of the wgmma kernel. A lone warp issues an instruction every few cycles, and a step
// may last only a few hundred. So each job has a warp of its own, whose loop holds little else:
//
//   warp 0     finds the block's tiles, ahead of the others, and queues them
//   warp 1     issues the TMA loads, and passes each tile on to the consumers
//   warps 2-3  copy by cp.async or, if a stage has three layers, issue the TMA loads of the other two
#pragma once

#include "cuda/ptx/pdl.cuh"
#include "ops/gemm/cuda/wgmma_gather.cuh"
#include "ops/gemm/cuda/wgmma_tile_queue.cuh"
#include "ops/gemm/cuda/wgmma_tma_loader.cuh"

namespace moesaic::gpu {

template <class V>
class Producer {
 public:
  static __device__ __forceinline__ bool uses_cp_async(const Product& product) {
    return V::kLayers == 1 && (V::kScaled || product.a.is_gathered() || product.b.is_gathered());
  }
  static __device__ __forceinline__ int loading_warps(const Product& product) {
    return uses_cp_async(product) ? 3 : V::kLayers;
  }
  // On each stage's full barrier.
  static __device__ __forceinline__ int arrivals(const Product& product) {
    return uses_cp_async(product) ? 1 + kCopyThreads : V::kLayers;
  }

  __device__ __forceinline__ Producer(const WgmmaArguments& arguments, TileQueue& queue)
      : arguments_(arguments), queue_(queue) {}

  __device__ __forceinline__ void run(const StageRing& ring) {
    const int warp = warp_id();
    if (warp == 0) return schedule();
    if (warp <= V::kLayers) return load_tiles(TmaLoader<V>(arguments_, ring, warp - 1));
    if constexpr (V::kLayers == 1) {
      if (uses_cp_async(arguments_.product)) load_tiles(CopyLoader<V>(arguments_, ring));
    }
  }

 private:
  __device__ __forceinline__ void schedule() {
    if (!arguments_.pipeline.starts_early || arguments_.is_dynamic) pdl_wait();
    TileScheduler scheduler(arguments_.product, arguments_.tiling, block_in_cluster());
    for (uint32_t index = 0;; ++index) {
      queue_.wait_for_room(index);
      const Tile tile = scheduler.find(next_number(index));
      queue_.push(tile);
      if (tile.group < 0) return;
      if (index > 0) bring_picks_to_l1(V::kSumsRows ? tile.k : tile.n);
    }
  }

  __device__ __forceinline__ uint32_t next_number(uint32_t index) {
    if (V::kConsumers == 1 || !arguments_.is_dynamic)
      return cluster_index_in_small_grid() + index * (gridDim.x >> (arguments_.cluster_size() - 1));
    if (block_in_cluster() == 1) return queue_.receive_number(index);
    const uint32_t number =
        uniform(lane_id() == 0 ? static_cast<int>(atomicAdd(arguments_.product.next_tile, 1)) : 0);
    if (arguments_.cluster_size() == 2) queue_.send_number(index, number);
    return number;
  }

  __device__ __forceinline__ void bring_picks_to_l1(Span rows) const {
    const Product& product = arguments_.product;
    const int32_t* picks = product.a.is_gathered() ? product.a.matrix.picks : product.b.matrix.picks;
    if (picks != nullptr && rows.count > 0)
      load_and_discard(picks + rows.first + min(8 * lane_id(), rows.count - 1));
  }

  template <class Loader>
  __device__ __forceinline__ void load_tiles(Loader loader) {
    uint32_t index = 0;
    Tile tile = queue_.pop(index);
    pdl_wait();
    if (arguments_.pipeline.triggers_early) pdl_trigger();
    for (; tile.group >= 0; tile = queue_.pop(++index)) {
      loader.load(tile);
      __syncwarp();
    }
    pdl_trigger();
    loader.finish();
  }

  const WgmmaArguments& arguments_;
  TileQueue& queue_;
};

}  // namespace moesaic::gpu

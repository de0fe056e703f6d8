// What the producer and the consumers of the wgmma kernel share. wgmma_kernel.cuh has the whole picture.
#pragma once

#include "cuda/divisor.cuh"
#include "cuda/ptx/cluster.cuh"
#include "cuda/runtime/tensor_map.cuh"
#include "cuda/sm90/tma.cuh"
#include "cuda/sm90/wgmma.cuh"
#include "ops/gemm/cuda/scheduler.cuh"

namespace moesaic::gpu {

template <DType kMultiplied, const WgmmaShape& kBlock, bool kAIsKMajor, bool kBIsKMajor = true>
struct WgmmaVariant {
  static constexpr DType kDType = kMultiplied;
  static constexpr int kSlices = kBlock.slices;
  static constexpr int kTileSlices = kBlock.tile_slices();
  static constexpr int kMaxN = kBlock.max_n;
  static constexpr int kLayers = kBlock.layers;
  static constexpr int kConsumers = kBlock.consumers;
  static constexpr bool kTakesTurns = kConsumers > 1 && !kBlock.cooperative;
  static constexpr bool kAKMajor = kAIsKMajor;
  static constexpr bool kBKMajor = kBIsKMajor;
  static constexpr bool kSumsRows = !kBKMajor;
  static constexpr bool kScaled = kDType == DType::Float8E4M3;
  // The consumer warps of one block that read each stage.
  static constexpr int kReaders = (kTakesTurns ? 1 : kConsumers) * kWarpgroup / kWarp;
  static constexpr int kElementBytes = size_of(kDType);
  static constexpr int kStep = kStepBytes / kElementBytes;
  static constexpr int kThreads = (kConsumers + 1) * kWarpgroup;
};

struct WgmmaArguments {
  CUtensorMap a_map;
  CUtensorMap b_map;
  CUtensorMap short_b_map;
  Product product;
  Tiling tiling;
  WgmmaPipeline pipeline;
  Divisor top_k;
  bool is_dynamic;

  __device__ __forceinline__ int cluster_size() const { return tiling.multicast == Multicast::None ? 1 : 2; }

  // The m of a slice's first row. Under SwiGLU, odd slices hold the partners of the gates before them.
  __device__ __forceinline__ int slice_start(const Tile& tile, int slice) const {
    if (product.swiglu.mode != FusedSwiglu::Mode::Forward) return tile.m + slice * kSliceRows;
    return tile.m + slice / 2 * kSliceRows + slice % 2 * (product.m / 2);
  }
};

struct StageBarriers {
  Mbarrier full[kMaxStages];
  Mbarrier empty[kMaxStages];
  Tile tiles[kMaxStages];  // each in the place of its first stage
};

// Tells the compiler that the warp agrees on a value. It then stays in a uniform register, and is not
// computed again inside a loop.
__device__ __forceinline__ int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }
__device__ __forceinline__ Tile uniform(const Tile& tile) {
  return {uniform(tile.group),
          uniform(tile.m),
          {uniform(tile.n.first), uniform(tile.n.count)},
          {uniform(tile.k.first), uniform(tile.k.count)}};
}

struct Stage {
  int index = 0;
  int phase = 0;
};

// One warp's place in the ring of stages. A tile takes at least one stage, so an empty group gives zeros.
class StageRing {
 public:
  __device__ __forceinline__ StageRing(const WgmmaPipeline& pipeline, StageBarriers& barriers,
                                       const void* stages)
      : pipeline_(pipeline),
        barriers_(*static_cast<StageBarriers*>(__cvta_shared_to_generic(uniform(shared_address(&barriers))))),
        first_address_(uniform(shared_address(stages))),
        other_block_(uniform(block_in_cluster() ^ 1)) {}

  __device__ __forceinline__ uint32_t first_address() const { return first_address_; }
  __device__ __forceinline__ uint32_t address() const {
    return first_address_ + stage.index * pipeline_.stage_bytes;
  }
  __device__ __forceinline__ Tile& tile() const { return barriers_.tiles[stage.index]; }
  __device__ __forceinline__ Mbarrier& full() const { return barriers_.full[stage.index]; }
  __device__ __forceinline__ void wait_until_full() const { full().wait(stage.phase); }
  __device__ __forceinline__ void wait_until_empty() const {
    barriers_.empty[stage.index].wait(stage.phase ^ 1);
  }

  __device__ __forceinline__ const float* scales() const {
    return static_cast<const float*>(__cvta_shared_to_generic(address() + pipeline_.scales_offset));
  }

  // For a consumer. wgmma reads through the async proxy, and cp.async writes through the generic one.
  __device__ __forceinline__ void acquire() const {
    wait_until_full();
    if (pipeline_.gathers) fence_proxy_async();
  }
  __device__ __forceinline__ Tile read_tile() const {
    Tile own{};
    if (lane_id() == 0) own = tile();
    return uniform(own);
  }

  // Both blocks of a pair write to each stage, so lane 1 tells the other. A lane that read the stage itself,
  // and not through wgmma, arrives for itself: racecheck does not follow a __syncwarp on to an mbarrier.
  template <bool kAllLanesRead>
  __device__ __forceinline__ void release(int index, int blocks) const {
    if (kAllLanesRead || lane_id() == 0) barriers_.empty[index].arrive();
    if (blocks == 2 && lane_id() == 1) barriers_.empty[index].arrive_in_block(other_block_);
  }
  template <bool kAllLanesRead>
  static __device__ __forceinline__ int releases_of_warp(int blocks) {
    return (kAllLanesRead ? kWarp : 1) + blocks - 1;
  }

  __device__ __forceinline__ void advance() {
    if (++stage.index == pipeline_.stages) stage = {0, stage.phase ^ 1};
  }

  Stage stage;

 private:
  const WgmmaPipeline& pipeline_;
  StageBarriers& barriers_;
  uint32_t first_address_;
  int other_block_;
};

// In a sum over rows, b comes in blocks of 64 columns.
__device__ __forceinline__ int b_blocks(const Tile& tile) {
  return (tile.n.count + kSliceRows - 1) / kSliceRows;
}

// A stage's scales are those of b's rows, and then those of the slices. Among each 16 rows, the four whose
// sums one lane holds lie together.
__device__ __forceinline__ int scale_place(int row) {
  return row / 16 * 16 + row / 2 % 4 * 4 + row / 8 % 2 * 2 + row % 2;
}

}  // namespace moesaic::gpu

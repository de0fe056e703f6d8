// What the producer and the consumers of the wgmma kernel share. wgmma_kernel.cuh has the whole picture.
#pragma once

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
  static constexpr int kConsumers = kBlock.consumers;
  static constexpr bool kTakesTurns = kConsumers > 1 && !kBlock.cooperative;
  static constexpr bool kAKMajor = kAIsKMajor;
  static constexpr bool kBKMajor = kBIsKMajor;
  static constexpr bool kSumsRows = !kBKMajor;
  static constexpr bool kScaled = kDType == DType::Float8E4M3;
  static constexpr int kElementBytes = size_of(kDType);
  static constexpr int kStep = kStepBytes / kElementBytes;
  static constexpr int kThreads = (kConsumers + 1) * kWarpgroup;

  // An empty group takes one step of zeros.
  static __device__ __forceinline__ int steps(const Tile& tile) {
    return max((tile.k.count + kStep - 1) / kStep, 1);
  }
};

struct WgmmaArguments {
  CUtensorMap a_map;
  CUtensorMap b_map;
  Product product;
  Tiling tiling;
  WgmmaPipeline pipeline;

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

// A place in the ring of stages.
struct Stage {
  int index = 0;
  int phase = 0;

  __device__ __forceinline__ void advance(int stages) {
    if (++index < stages) return;
    index = 0;
    phase ^= 1;
  }
};

// A stage's scales are those of b's rows, and then those of the slices. Among each 16 rows, the four whose
// sums one lane holds lie together.
__device__ __forceinline__ int scale_place(int row) {
  return row / 16 * 16 + row / 2 % 4 * 4 + row / 8 % 2 * 2 + row % 2;
}

}  // namespace moesaic::gpu

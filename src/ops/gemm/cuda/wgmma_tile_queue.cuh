#pragma once

#include "ops/gemm/cuda/wgmma_pipeline.cuh"

namespace moesaic::gpu {

// From the scheduling warp to the loading ones, a tile at a time. In a pair, the first block's scheduling
// warp also tells the second's which number it drew.
class TileQueue {
 public:
  __device__ __forceinline__ void initialize(int reading_warps) {
    full_.initialize(1);
    empty_.initialize(reading_warps * kWarp);
    number_sent_.initialize(1);
    number_taken_.initialize(kWarp);
  }

  __device__ __forceinline__ void wait_for_room(uint32_t index) { empty_.wait(index + 1); }

  __device__ __forceinline__ void push(const Tile& tile) {
    if (elect_one()) {
      tile_ = tile;
      full_.arrive();
    }
    __syncwarp();
  }

  __device__ __forceinline__ Tile pop(uint32_t index) {
    full_.wait(index);
    const Tile tile = uniform(tile_);
    empty_.arrive();
    return tile;
  }

  __device__ __forceinline__ void send_number(uint32_t draw, uint32_t number) {
    number_taken_.wait(draw + 1);
    if (elect_one()) number_sent_.store_in_block(1, &number_, number);
  }

  __device__ __forceinline__ uint32_t receive_number(uint32_t draw) {
    if (elect_one()) number_sent_.arrive_expect_tx(sizeof(number_));
    number_sent_.wait(draw);
    const uint32_t number = uniform(static_cast<int>(number_));
    number_taken_.arrive_in_block(0);
    return number;
  }

 private:
  Mbarrier full_;
  Mbarrier empty_;
  Mbarrier number_sent_;
  Mbarrier number_taken_;
  Tile tile_;
  uint32_t number_;
};

}  // namespace moesaic::gpu

// A consumer warpgroup of the wgmma kernel. It has a main loop for each width of wgmma that a tile may need.
#pragma once

#include "ops/gemm/cuda/wgmma_epilogue.cuh"

namespace moesaic::gpu {

// Where each of two consumers that take turns goes on. An index of -1 ends its work.
struct Turns {
  Stage next[2];
};

template <class V>
class Consumer {
 public:
  // The warps of one block that read each stage.
  static constexpr int kReaders = (V::kTakesTurns ? 1 : V::kConsumers) * kWarpgroup / kWarp;

  __device__ __forceinline__ Consumer(const WgmmaArguments& arguments, StageBarriers& barriers, Turns& turns,
                                      uint32_t stages, int index)
      : arguments_(arguments),
        pipeline_(arguments.pipeline),
        barriers_(barriers),
        turns_(turns),
        stages_(stages),
        index_(index) {}

  __device__ __forceinline__ void run(EpilogueStaging& staging) {
    for (bool waits = index_ == 1;; waits = true) {
      // If some were left undefined, ptxas would wait for every wgmma as it is issued.
      Sums<V> sums = {};
#pragma unroll
      for (auto& slice : sums) pin_accumulators<V::kMaxN / 2>(slice);
      if (V::kTakesTurns && waits && !take_turn()) return;
      barriers_.full[stage_.index].wait(stage_.phase);
      const Tile tile = uniform(barriers_.tiles[stage_.index]);
      if (tile.group < 0) return pass_turn({-1});
      multiply_at_least<V::kMaxN>(sums, tile.n.count, V::steps(tile));
      Epilogue<V>(arguments_, staging, tile, index_).run(sums);
      __syncwarp();
    }
  }

 private:
  using A = WgmmaOperand<V::kAKMajor>;
  using B = WgmmaOperand<V::kBKMajor>;
  static constexpr int kGranule = V::kSumsRows ? kSliceRows : 16;
  static constexpr int kFirstTurnBarrier = 3;

  // Tells the compiler that the warp agrees on it.
  static __device__ __forceinline__ int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }
  static __device__ __forceinline__ Tile uniform(const Tile& tile) {
    return {uniform(tile.group),
            uniform(tile.m),
            {uniform(tile.n.first), uniform(tile.n.count)},
            {0, uniform(tile.k.count)}};
  }

  __device__ __forceinline__ bool take_turn() {
    named_barrier_sync(kFirstTurnBarrier + index_, 2 * kWarpgroup);
    stage_ = {uniform(turns_.next[index_].index), uniform(turns_.next[index_].phase)};
    return stage_.index >= 0;
  }

  __device__ __forceinline__ void pass_turn(Stage next) const {
    if constexpr (!V::kTakesTurns) return;
    if (threadIdx.x % kWarpgroup == 0) turns_.next[1 - index_] = next;
    named_barrier_arrive(kFirstTurnBarrier + 1 - index_, 2 * kWarpgroup);
  }

  // Waits for the next stage, and returns its address.
  __device__ __forceinline__ uint32_t acquire() const {
    barriers_.full[stage_.index].wait(stage_.phase);
    // wgmma reads through the async proxy, and cp.async writes through the generic one.
    if (arguments_.product.a.is_gathered() || arguments_.product.b.is_gathered()) {
      if (!(pipeline_.flags & 4)) fence_proxy_async();
    }
    return stages_ + stage_.index * pipeline_.stage_bytes;
  }

  // Both blocks of a pair write to each stage.
  __device__ __forceinline__ void release(int index) const {
    if constexpr (V::kConsumers == 1) {
      if (lane_id() == 0) barriers_.empty[index].arrive();
    } else if (lane_id() < arguments_.cluster_size()) {
      barriers_.empty[index].arrive_in_block(lane_id());
    }
  }

  __device__ __forceinline__ int first_slice() const { return V::kTakesTurns ? 0 : index_ * V::kSlices; }

  // With the narrowest wgmma that covers n.
  template <int kN>
  __device__ __forceinline__ void multiply_at_least(Sums<V>& sums, int n, int steps) {
    if constexpr (kN > kGranule) {
      if (n <= kN - kGranule) return multiply_at_least<kN - kGranule>(sums, n, steps);
    }
    if constexpr (V::kScaled) {
      multiply_and_scale<kN>(sums, steps);
    } else {
      multiply<kN>(sums, steps);
    }
  }

  // One step's products stay in flight while the next are issued.
  template <int kN>
  __device__ __forceinline__ void multiply(Sums<V>& sums, int steps) {
    int previous = 0;
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const uint32_t address = acquire();
      wgmma_fence();
#pragma unroll
      for (int instruction = 0; instruction < 4; ++instruction) {
#pragma unroll
        for (int slice = 0; slice < V::kSlices; ++slice) {
          wgmma<V::kDType, kN>(sums[slice], A(address + (first_slice() + slice) * kSliceBytes),
                               B(address + pipeline_.b_offset), instruction, true);
        }
      }
      wgmma_commit();
      const int current = stage_.index;
      stage_.advance(pipeline_.stages);
      if (step == steps - 1) pass_turn(stage_);
      wgmma_wait<1>();
      if (step > 0) release(previous);
      previous = current;
    }
    wgmma_wait<0>();
    release(previous);
#pragma unroll
    for (auto& slice : sums) pin_accumulators<kN / 2>(slice);
  }

  // The tensor cores keep few bits of a sum of e4m3 products, so each step's is scaled and added in fp32. The
  // other consumer's products run meanwhile.
  template <int kN>
  __device__ __forceinline__ void multiply_and_scale(Sums<V>& sums, int steps) {
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const uint32_t address = acquire();
      const auto* scales =
          static_cast<const float*>(__cvta_shared_to_generic(address + pipeline_.scales_offset));
#pragma unroll
      for (int slice = 0; slice < V::kSlices; ++slice) {
        float run[kN / 2];
        pin_accumulators<kN / 2>(run);
        wgmma_fence();
#pragma unroll
        for (int instruction = 0; instruction < 4; ++instruction) {
          wgmma<V::kDType, kN>(run, A(address + (first_slice() + slice) * kSliceBytes),
                               B(address + pipeline_.b_offset), instruction, instruction > 0);
        }
        wgmma_commit();
        const float of_weight = scales[V::kMaxN + first_slice() + slice];
        wgmma_wait<0>();
        pin_accumulators<kN / 2>(run);
#pragma unroll
        for (int chunk = 0; chunk < kN / 16; ++chunk) {
          const auto of_rows = Vector<float, 4>::load(scales + 16 * chunk + lane_id() % 4 * 4);
#pragma unroll
          for (int i = 0; i < 8; ++i) {
            float& sum = sums[slice][8 * chunk + i];
            sum = fmaf(run[8 * chunk + i], of_weight * of_rows[i / 4 * 2 + i % 2], sum);
          }
        }
      }
      __syncwarp();
      release(stage_.index);
      stage_.advance(pipeline_.stages);
    }
  }

  const WgmmaArguments& arguments_;
  const WgmmaPipeline& pipeline_;
  StageBarriers& barriers_;
  Turns& turns_;
  uint32_t stages_;  // their address
  int index_;
  Stage stage_;
};

}  // namespace moesaic::gpu

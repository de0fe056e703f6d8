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
  __device__ __forceinline__ Consumer(const WgmmaArguments& arguments, const StageRing& ring, Turns& turns,
                                      int index)
      : arguments_(arguments),
        pipeline_(arguments.pipeline),
        ring_(ring),
        turns_(turns),
        index_(index),
        first_a_(ring.first_address() + first_slice() * kSliceBytes),
        first_b_(ring.first_address() + pipeline_.b_offset) {}

  __device__ __forceinline__ void run(EpilogueStaging& staging) {
    for (bool waits = index_ == 1;; waits = true) {
      // If some were left undefined, ptxas would wait for every wgmma as it is issued.
      Sums<V> sums = {};
#pragma unroll
      for (auto& slice : sums) pin_accumulators<V::kMaxN / 2>(slice);
      if (V::kTakesTurns && waits && !take_turn()) return;
      ring_.wait_until_full();
      const Tile tile = ring_.read_tile();
      if (tile.group < 0) return pass_turn({-1});
      Epilogue<V>::prefetch(arguments_, tile);
      multiply_at_least<V::kMaxN>(sums, tile.n.count, tile.k.count);
      Epilogue<V>(arguments_, staging, tile, index_).run(sums);
      __syncwarp();
    }
  }

 private:
  static constexpr int kWidthStep = V::kSumsRows ? kSliceRows : kGranule;
  static constexpr int kStageDepth = V::kLayers * V::kStep;
  static constexpr int kFirstTurnBarrier = 3;

  __device__ __forceinline__ int first_slice() const { return V::kTakesTurns ? 0 : index_ * V::kSlices; }

  __device__ __forceinline__ bool take_turn() {
    named_barrier_sync(kFirstTurnBarrier + index_, 2 * kWarpgroup);
    ring_.stage = {uniform(turns_.next[index_].index), uniform(turns_.next[index_].phase)};
    return ring_.stage.index >= 0;
  }

  __device__ __forceinline__ void pass_turn(Stage next) const {
    if constexpr (!V::kTakesTurns) return;
    if (threadIdx.x % kWarpgroup == 0) turns_.next[1 - index_] = next;
    named_barrier_arrive(kFirstTurnBarrier + 1 - index_, 2 * kWarpgroup);
  }

  __device__ __forceinline__ void release(int index) const {
    ring_.release<V::kScaled>(index, arguments_.cluster_size());
  }

  // With the narrowest wgmma that covers n.
  template <int kN>
  __device__ __forceinline__ void multiply_at_least(Sums<V>& sums, int n, int depth) {
    if constexpr (kN > kWidthStep) {
      if (n <= kN - kWidthStep) return multiply_at_least<kN - kWidthStep>(sums, n, depth);
    }
    if constexpr (V::kScaled) {
      multiply_and_scale<kN>(sums, depth);
    } else {
      multiply<kN>(sums, depth);
    }
  }

  template <int kN>
  __device__ __forceinline__ void issue_stage(Sums<V>& sums) const {
    wgmma_fence();
#pragma unroll
    for (int layer = 0; layer < V::kLayers; ++layer) {
      const int offset = ring_.stage.index * pipeline_.stage_bytes + layer * pipeline_.layer_bytes;
      const auto a = first_a_.after(offset);
      const auto b = first_b_.after(offset);
#pragma unroll
      for (int instruction = 0; instruction < 4; ++instruction) {
#pragma unroll
        for (int slice = 0; slice < V::kSlices; ++slice)
          wgmma<V::kDType, kN>(sums[slice], a.after(slice * kSliceBytes), b, instruction, true);
      }
    }
    wgmma_commit();
  }

  // A group's rows seldom fill their last stage.
  template <int kN>
  __device__ __forceinline__ void issue_last_rows(Sums<V>& sums, int rows) const {
    const int offset = ring_.stage.index * pipeline_.stage_bytes;
    int instruction = 0;
#pragma unroll 1
    do {
      wgmma_fence();
#pragma unroll
      for (int slice = 0; slice < V::kSlices; ++slice)
        wgmma<V::kDType, kN>(sums[slice], first_a_.after(offset + slice * kSliceBytes),
                             first_b_.after(offset), instruction, true);
      wgmma_commit();
    } while (16 * ++instruction < rows);
  }

  // One stage's products stay in flight while the next are issued.
  template <int kN>
  __device__ __forceinline__ void multiply(Sums<V>& sums, int depth) {
    int previous = -1;
#pragma unroll 1
    do {
      ring_.acquire();
      if (V::kSumsRows && depth <= V::kStep - 16) {
        issue_last_rows<kN>(sums, depth);
      } else {
        issue_stage<kN>(sums);
      }
      wgmma_wait<1>();
      if (previous >= 0) release(previous);
      previous = ring_.stage.index;
      ring_.advance();
    } while ((depth -= kStageDepth) > 0);
    pass_turn(ring_.stage);
    wgmma_wait<0>();
    release(previous);
#pragma unroll
    for (auto& slice : sums) pin_accumulators<kN / 2>(slice);
  }

  // The tensor cores keep few bits of a sum of e4m3 products, so each step's is scaled and added in fp32.
  template <int kN>
  __device__ __forceinline__ void multiply_and_scale(Sums<V>& sums, int depth) {
#pragma unroll 1
    do {
      ring_.acquire();
      const int offset = ring_.stage.index * pipeline_.stage_bytes;
      float runs[V::kSlices][kN / 2];
#pragma unroll
      for (int slice = 0; slice < V::kSlices; ++slice)
        multiply_step<V::kDType, kN>(runs[slice], first_a_.after(offset + slice * kSliceBytes),
                                     first_b_.after(offset));
      Vector<float, 4> of_rows[kN / 16];
#pragma unroll
      for (int chunk = 0; chunk < kN / 16; ++chunk)
        of_rows[chunk] = Vector<float, 4>::load(ring_.scales() + 16 * chunk + lane_id() % 4 * 4);
      const auto of_slices = Vector<float, V::kSlices>::load(ring_.scales() + V::kMaxN);
      wgmma_wait<0>();
#pragma unroll
      for (int slice = 0; slice < V::kSlices; ++slice) {
        pin_accumulators<kN / 2>(runs[slice]);
#pragma unroll
        for (int i = 0; i < kN / 2; ++i)
          sums[slice][i] =
              fmaf(runs[slice][i], of_slices[slice] * of_rows[i / 8][i / 4 % 2 * 2 + i % 2], sums[slice][i]);
      }
      release(ring_.stage.index);
      ring_.advance();
    } while ((depth -= kStageDepth) > 0);
  }

  const WgmmaArguments& arguments_;
  const WgmmaPipeline& pipeline_;
  StageRing ring_;
  Turns& turns_;
  int index_;
  WgmmaOperand<V::kAKMajor> first_a_;  // in the first stage
  WgmmaOperand<V::kBKMajor> first_b_;
};

}  // namespace moesaic::gpu

// How a block walks a chunk of rows, forward and backward.
//
// Each thread first works out the address and the mask weight of one row, and puts them in shared memory.
// Then the lane groups take those rows in turn, and prefetch a few of theirs ahead to L2.
#pragma once

#include "cuda/ptx/memory.cuh"
#include "cuda/runtime/launch.cuh"
#include "ops/losses/problem.h"
#include "shared/cuda/expert_row.cuh"

namespace moesaic::gpu {

template <class Lanes>
inline constexpr int kMaxLossThreads = Lanes::kFillsBlock ? Lanes::kLanes : LossPlan::kMaxThreads;

// The options that the loop over rows tests.
struct RowOptions {
  DType dtype;
  int experts;
  Score score;
  bool z;
  bool vectorized;

  template <class Lanes, class Spec>
  static __device__ __forceinline__ RowOptions of(const LossInputs& inputs, bool vectorized) {
    if constexpr (Spec::kSpecialized) return {Spec::kDType, Lanes::kCapacity, Score::Softmax, false, true};
    return {inputs.dtype, inputs.experts, inputs.score, inputs.z, vectorized};
  }
};

// Finding the chunk takes several divisions. Kept in shared memory, it also leaves the registers to the rows.
__device__ __forceinline__ const LossChunk& chunk_of_block(const LossInputs& inputs) {
  __shared__ LossChunk chunk;
  if (threadIdx.x == 0) chunk = inputs.chunk(blockIdx.x);
  __syncthreads();
  return chunk;
}

// Calls `body(token, weight, logits)` for the chunk's rows. A masked row is not read, and comes as zeros with
// weight 0. So do tokens past the chunk's end, where a shuffle needs the rest of the warp.
template <class Lanes, class Body>
__device__ __forceinline__ void for_each_row(const LossInputs& inputs, const LossChunk& chunk,
                                             const RowOptions& options, int threads, const Body& body) {
  const int lane_groups = threads / Lanes::kLanes;
  constexpr int kRowsPerWarp = kWarp / Lanes::kWarpLanes;
  // Rows on their way to L2, which is all that hides the latency of memory.
  const int ahead = 3 * lane_groups;
  struct alignas(16) Entry {
    const char* row;
    float weight;
  };
  __shared__ Entry entries[kMaxLossThreads<Lanes>];
  const int prefetched_byte =
      min(Lanes::lane() * Lanes::kPerLane, options.experts - 1) * size_of(options.dtype);
  // The shuffle tells the compiler that the warp agrees on it.
  const int length = __shfl_sync(kAllLanes, static_cast<int>(chunk.end - chunk.begin), 0);
  for (int first = 0; first < length; first += threads) {
    const int rows = min(length - first, threads);
    __syncthreads();
    if (threadIdx.x < (rows + kWarp - 1) / kWarp * kWarp) {
      const int64_t own = chunk.begin + first + min(static_cast<int>(threadIdx.x), rows - 1);
      entries[threadIdx.x] = {inputs.layers[chunk.layer].logits.at(own),
                              threadIdx.x < rows ? inputs.weight(own) : 0};
    }
    __syncthreads();
    const int lane_group = Lanes::kLanes == kWarp ? warp_id() : threadIdx.x / Lanes::kLanes;
    for (int r = lane_group + lane_groups; r < min(lane_group + ahead, rows); r += lane_groups)
      prefetch_to_l2(entries[r].row + prefetched_byte);
    for (int r = lane_group; r < (rows + kRowsPerWarp - 1) / kRowsPerWarp * kRowsPerWarp; r += lane_groups) {
      if (r + ahead < rows) prefetch_to_l2(entries[r + ahead].row + prefetched_byte);
      const Entry entry = entries[r];
      typename Lanes::Floats logits = {};
      if (entry.weight != 0)
        Lanes::load_logits(entry.row, options.dtype, options.experts, options.vectorized, logits);
      body(chunk.begin + first + r, entry.weight, logits);
    }
  }
}

// Calls `body(lanes, spec, vectorized)` with the specialization for these inputs.
template <class Body>
void with_loss_specialization(const LossInputs& inputs, bool output_aligned, bool has_ids, const Body& body) {
  const LaneLayout layout = lane_layout_for(inputs.experts);
  bool vectorized = output_aligned;
  for (int i = 0; i < inputs.layer_count; ++i)
    vectorized &= layout.is_vectorizable(inputs.layers[i].logits, inputs.dtype, inputs.experts);
  const bool dense = vectorized && inputs.experts == layout.capacity() && inputs.score == Score::Softmax &&
                     !inputs.z && !has_ids && inputs.dtype == DType::BFloat16;
  with_expert_lanes(layout, [&]<class Lanes>(Lanes lanes) {
    if constexpr (Lanes::kLayout.has_dense_specialization()) {
      if (dense) return body(lanes, DenseRows<DType::BFloat16>{}, vectorized);
    }
    body(lanes, GenericRows{}, vectorized);
  });
}

}  // namespace moesaic::gpu

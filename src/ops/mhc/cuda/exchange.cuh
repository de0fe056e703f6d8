// How the blocks of a split-K group in the single pass exchange sums and weights, through L2.
#pragma once

#include "ops/mhc/cuda/projector.cuh"

namespace moesaic::gpu {

// A float, flagged with the number of its tile, counted from 1. The two are one 64-bit word, as in NCCL's
// low-latency protocol, so a reader that sees the flag has the value, without a fence.
struct FlaggedWord {
  uint64_t word = 0;

  static __device__ __forceinline__ void store_if(bool wanted, uint64_t* to, int tile, float value) {
    store_relaxed_if(wanted, to, uint64_t{static_cast<uint32_t>(tile + 1)} << 32 | __float_as_uint(value));
  }
  static __device__ __forceinline__ FlaggedWord load(const uint64_t* from) { return {load_relaxed(from)}; }
  __device__ __forceinline__ bool is_for(int tile) const { return static_cast<int>(word >> 32) == tile + 1; }
  __device__ __forceinline__ float value() const { return __uint_as_float(static_cast<uint32_t>(word)); }
};

// A group's part of the buffer: FlaggedWord[slot][token of the tile][slice][lane]. Tiles take the slots in
// turn. The 32 words of one token and slice are a record:
//   0 to 24    the slice's projections, and its sum of squares
//   25 and 26  the sum of squares of the collapsed slice, for the norm
//   28 to 31   in the first slice's record only, the reply: the token's four collapse weights
struct ExchangeBuffer {
  static constexpr int kSlots = MhcForwardPlan::kExchangeSlots;
  static constexpr int kReplyWord = kWarp - 4;
  uint64_t* first;
  int slices;

  __device__ __forceinline__ ExchangeBuffer(const MhcPreProblem& problem, int group)
      : first(problem.exchange + group * problem.plan.slices * MhcForwardPlan::kExchangeWords),
        slices(problem.plan.slices) {}
  // In slot 0. Add `slot(tile)` for another.
  __device__ __forceinline__ uint64_t* record(int token_in_tile, int slice) const {
    return first + (token_in_tile * slices + slice) * kWarp;
  }
  __device__ __forceinline__ unsigned slot(unsigned tile) const {
    return tile % kSlots * (kTile * kWarp * slices);
  }
  // A block may be ahead of its slowest reader by twice the norm's lag, so two words take turns.
  static __device__ __forceinline__ unsigned norm_word(unsigned tile) {
    return kSquaresLane + 1 + tile / kSlots % 2;
  }
};

}  // namespace moesaic::gpu

// How the blocks of a team in the single pass exchange sums and weights, through L2.
#pragma once

#include "mhc/cuda/projector.cuh"

namespace moesaic::cuda {

// A float and the number of its tile, counted from 1. They travel as one word, so no fence is needed.
struct Letter {
  uint64_t word = 0;

  static __device__ __forceinline__ void send_if(bool wanted, uint64_t* box, int tile, float value) {
    store_relaxed_if(wanted, box, uint64_t{static_cast<uint32_t>(tile + 1)} << 32 | __float_as_uint(value));
  }
  static __device__ __forceinline__ Letter peek(const uint64_t* box) { return {load_relaxed(box)}; }
  __device__ __forceinline__ bool is_for(int tile) const { return static_cast<int>(word >> 32) == tile + 1; }
  __device__ __forceinline__ float value() const { return __uint_as_float(static_cast<uint32_t>(word)); }
};

// A team's mailboxes, which its tiles take in turn. Each has a record for every place in the tile and every
// slice, of a word per lane: the slice's sums, its sum of squares for the norm, and in the first slice's
// record the reply.
struct Mail {
  static constexpr int kBoxes = MhcPreTask::kMailboxes;
  static constexpr int kReplyWord = kWarp - 4;
  uint64_t* first;
  int slices;

  __device__ __forceinline__ Mail(const MhcPreTask& task, int team)
      : first(task.mail + team * task.slices * MhcPreTask::kMailWords), slices(task.slices) {}
  __device__ __forceinline__ uint64_t* record(int place, int slice) const {
    return first + (place * slices + slice) * kWarp;
  }
  // A block may be ahead of its slowest reader by twice the norm's lag, so two words take turns.
  static __device__ __forceinline__ unsigned norm_word(unsigned tile) {
    return kSquaresLane + 1 + tile / kBoxes % 2;
  }
  // To add to a record.
  __device__ __forceinline__ unsigned box(unsigned tile) const {
    return tile % kBoxes * (kTile * kWarp * slices);
  }
};

}  // namespace moesaic::cuda

// What keeps the single pass from hanging, and fast on a busy GPU. The blocks of a split-K group wait for one
// another, so they may work together only once all are known to be running. Another kernel may hold the
// multiprocessors that the last blocks need, perhaps until this one has ended. A cooperative launch would
// wait for ever then. Here the blocks agree on how many groups are resident, and those share all tiles.
#pragma once

#include "cuda/ptx/memory.cuh"

namespace moesaic::gpu {

class CoResidencyCheck {
 public:
  // `counters`, zero at first, are one for the grid and one for each group. A group has about `tiles`.
  __device__ __forceinline__ CoResidencyCheck(uint32_t* counters, int groups, int slices, int tiles)
      : counters_(counters), groups_(groups), slices_(slices), tiles_(min(tiles, 1024)) {}

  // One thread of each block calls it, once, and all get the same number. The blocks of that many groups,
  // from the first on, are running, and each sees what the others wrote before their last barrier.
  __device__ __forceinline__ int count_resident_groups(int own_group) const {
    __threadfence();
    atomicAdd(counters_ + 1 + own_group, 1U);
    atomicAdd(counters_, 1U);
    DeviceAtomic<uint32_t> grid(*counters_);
    uint32_t last = 0;
    for (int quiet_polls = 0, whole = 0;; ++quiet_polls) {
      uint32_t seen = grid.load(cuda::memory_order_acquire);
      if (seen >= kVerdict) return static_cast<int>(seen / kVerdict) - 1;
      if (seen == groups_ * slices_) return groups_;
      if (seen != last) quiet_polls = 0;
      last = seen;
      if (quiet_polls == kMinPolls) whole = count_whole_groups();
      if (quiet_polls >= kMinPolls + patience(whole))
        grid.compare_exchange_strong(seen, seen + (whole + 1) * kVerdict, cuda::memory_order_release);
    }
  }

 private:
  // The grid's counter has the arrivals in its low bits. A block that gives up on the rest puts its number of
  // groups, plus one, above them.
  static constexpr uint32_t kVerdict = 1U << 16;
  static constexpr int kMinPolls = 8;  // of about 0.4 us each
  static constexpr int kPollsPerTile = 5;

  __device__ __forceinline__ int count_whole_groups() const {
    int whole = 0;
    while (whole < groups_ &&
           DeviceAtomic<uint32_t>(counters_[1 + whole]).load(cuda::memory_order_acquire) == slices_)
      ++whole;
    return whole;
  }

  // Polls without an arrival that are worth waiting: a sixteenth of the time that the missing groups would
  // cost. With no whole group it is long enough for a call of this size on another stream to end, since the
  // fallback is far slower.
  __device__ __forceinline__ int patience(int whole) const {
    if (whole == 0) return 256 + 2 * kPollsPerTile * tiles_;
    return kPollsPerTile * tiles_ * (groups_ - whole) / (16 * whole);
  }

  uint32_t* const counters_;
  const int groups_;
  const int slices_;
  const int tiles_;
};

}  // namespace moesaic::gpu

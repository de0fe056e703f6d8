// From a tile's number to its place. Only the device knows the groups' sizes, so each warp finds its tiles
// for itself, in a prefix sum that it holds for 32 groups at a time.
#pragma once

#include "cuda/ptx/pdl.cuh"
#include "cuda/reduce.cuh"
#include "ops/gemm/cuda_plan.h"

namespace moesaic::gpu {

struct Tile {
  int group;  // negative after the last tile
  int m;
  Span n;
  Span k;
};

class TileScheduler {
 public:
  // `rank` is the block's place in its cluster. A number then stands for a pair of tiles.
  __device__ TileScheduler(const Product& product, const Tiling& tiling, int rank = 0)
      : product_(product), tiling_(tiling), rank_(rank) {
    // This brings the offsets of the next seven windows into L1 along with those of the first.
    const int64_t ahead = product.groups.start(min(8 * lane_id() + kWarp, product.group_count()));
    load_window(0, 0);
    if (ahead == INT64_MIN) __nanosleep(0);  // or the load would be dropped
  }

  // The whole warp calls it, with rising numbers.
  __device__ Tile find(uint32_t number) {
    for (uint32_t end; number >= (end = __shfl_sync(kAllLanes, end_, kWarp - 1));) {
      if (first_group_ + kWarp >= product_.group_count()) return {-1};
      load_window(first_group_ + kWarp, end);
    }
    const int lane = first_lane_past(end_, number);
    const Span rows{__shfl_sync(kAllLanes, rows_.first, lane), __shfl_sync(kAllLanes, rows_.count, lane)};
    const uint32_t start = __shfl_sync(kAllLanes, end_, lane) - n_units(rows) * m_units();
    return place(first_group_ + lane, rows, number - start);
  }

 private:
  __device__ int m_pairing() const { return tiling_.multicast == Multicast::B ? 1 : 0; }
  __device__ int n_pairing() const { return tiling_.multicast == Multicast::A ? 1 : 0; }
  __device__ uint32_t m_units() const { return (tiling_.m_tiles + m_pairing()) >> m_pairing(); }
  __device__ Span fixed() const { return {0, product_.fixed}; }
  __device__ Span n_of(Span rows) const { return product_.sums_rows ? fixed() : rows; }
  __device__ uint32_t n_units(Span rows) const {
    const uint32_t step = tiling_.n_step << n_pairing();
    return (n_of(rows).count + step - 1) / step;
  }

  __device__ void load_window(int first_group, uint32_t start) {
    first_group_ = first_group;
    const int group = first_group + lane_id();
    rows_ = product_.groups[min(group, product_.group_count() - 1)];
    rows_.count = max(rows_.count, 0);
    end_ = start + warp_inclusive_sum(group < product_.group_count() ? n_units(rows_) * m_units() : 0);
  }

  __device__ Tile place(int group, Span rows, uint32_t number) const {
    const uint32_t units = n_units(rows);
    const uint32_t band = Tiling::kBand >> n_pairing();
    const uint32_t band_start = number / (band * m_units()) * band;
    const uint32_t width = min(band, units - band_start);
    const uint32_t in_band = number - band_start * m_units();
    const uint32_t m_tile = (in_band / width << m_pairing()) + (rank_ & m_pairing());
    const uint32_t n_tile = ((band_start + in_band % width) << n_pairing()) + (rank_ & n_pairing());
    return {group, static_cast<int>(m_tile) * tiling_.m_step, cut(n_of(rows), n_tile, units << n_pairing()),
            product_.sums_rows ? rows : fixed()};
  }

  // The second tile of a pair may be empty.
  __device__ Span cut(Span whole, uint32_t tile, uint32_t tiles) const {
    const uint32_t granules = (static_cast<uint32_t>(whole.count) + tiling_.granule - 1) / tiling_.granule;
    const uint32_t each = granules / tiles;
    const uint32_t extra = granules - each * tiles;
    const int first = min(static_cast<int>(tile * each + min(tile, extra)) * tiling_.granule, whole.count);
    return {whole.first + first,
            min(static_cast<int>(each + (tile < extra)) * tiling_.granule, whole.count - first)};
  }

  const Product& product_;
  const Tiling& tiling_;
  int rank_;
  int first_group_;
  Span rows_;     // of this lane's group
  uint32_t end_;  // of that group's numbers
};

// The whole of a kernel whose blocks stride over the tiles.
template <class Body>
__device__ __forceinline__ void for_each_tile(const Product& product, const Tiling& tiling,
                                              const Body& body) {
  pdl_wait();  // before the trigger, for RowGroups::settled
  pdl_trigger();
  TileScheduler scheduler(product, tiling);
  for (uint32_t number = blockIdx.x;; number += gridDim.x) {
    const Tile tile = scheduler.find(number);
    if (tile.group < 0) return;
    body(tile);
  }
}

}  // namespace moesaic::gpu

// What the wgmma kernel loads by TMA. One warp does so for each layer of a stage.
#pragma once

#include "ops/gemm/cuda/wgmma_pipeline.cuh"

namespace moesaic::gpu {

template <class V>
class TmaLoader {
 public:
  __device__ __forceinline__ TmaLoader(const WgmmaArguments& arguments, const StageRing& ring, int layer)
      : arguments_(arguments),
        pipeline_(arguments.pipeline),
        ring_(ring),
        layer_(V::kLayers > 1 ? layer : 0),
        rank_(uniform(block_in_cluster())),
        a_policy_(pipeline_.streams_a ? cache_policy<Eviction::First>() : cache_policy<Eviction::Normal>()),
        b_policy_(cache_policy<Eviction::Normal>()) {}

  __device__ __forceinline__ void load(const Tile& tile) {
    const Multicast multicast = arguments_.tiling.multicast;
    const bool loads_a = !V::kSumsRows || !arguments_.product.a.is_gathered();
    const bool loads_b = !arguments_.product.b.is_gathered();
    Boxes boxes{};
    if (!V::kSumsRows && loads_b) boxes = pipeline_.boxes_for(tile.n.count);
    const int b_bytes = V::kSumsRows ? b_blocks(tile) * kSliceBytes : boxes.rows * kStepBytes;
    const int bytes = (loads_a ? pipeline_.b_offset : 0) + (loads_b ? b_bytes : 0);
    int starts[V::kTileSlices];
#pragma unroll
    for (int slice = 0; slice < V::kTileSlices; ++slice) starts[slice] = arguments_.slice_start(tile, slice);
    Span k{tile.k.first + layer_ * V::kStep, tile.k.count};
    pass_on(tile);
    // The blocks of a pair take turns at loading the operand that they share.
    for (bool has_turn = rank_ == 0;; has_turn = !has_turn) {
      if (elect_one()) {
        ring_.full().arrive_expect_tx(bytes);
        if (loads_a && multicast != Multicast::A) load_a<false>(tile, starts, k);
        if (loads_a && multicast == Multicast::A && has_turn) load_a<true>(tile, starts, k);
        if (loads_b && multicast != Multicast::B) load_b<false>(tile, boxes, k);
        if (loads_b && multicast == Multicast::B && has_turn) load_b<true>(tile, boxes, k);
      }
      ring_.advance();
      k = {k.first + V::kLayers * V::kStep, k.count - V::kLayers * V::kStep};
      if (k.count <= 0) return;
      ring_.wait_until_empty();
    }
  }

  __device__ __forceinline__ void finish() {
    pass_on({-1});
    if (elect_one()) ring_.full().arrive();
  }

 private:
  __device__ __forceinline__ void pass_on(const Tile& tile) const {
    ring_.wait_until_empty();
    if (layer_ == 0 && elect_one()) ring_.tile() = tile;
  }

  static __device__ __forceinline__ int4 a_box(int group, int m, Span k) {
    if constexpr (V::kSumsRows) return ragged_box(m, k.first, k.count);
    return V::kAKMajor ? make_int4(k.first, m, group, 0) : make_int4(m, k.first, group, 0);
  }

  __device__ __forceinline__ uint32_t address() const {
    return ring_.address() + layer_ * pipeline_.layer_bytes;
  }

  template <bool kMulticast>
  __device__ __forceinline__ void load_a(const Tile& tile, const int (&starts)[V::kTileSlices],
                                         Span k) const {
#pragma unroll
    for (int slice = 0; slice < V::kTileSlices; ++slice)
      tma_load_box<kMulticast>(address() + slice * kSliceBytes, arguments_.a_map,
                               a_box(tile.group, starts[slice], k), ring_.full(), a_policy_);
  }

  template <bool kMulticast>
  __device__ __forceinline__ void load_b(const Tile& tile, Boxes boxes, Span k) const {
    const auto load_box = [&](int offset, const CUtensorMap& map, int4 box) {
      tma_load_box<kMulticast>(address() + pipeline_.b_offset + offset, map, box, ring_.full(), b_policy_);
    };
    if constexpr (V::kSumsRows) {
#pragma unroll
      for (int block = 0; block < V::kMaxN / kSliceRows; ++block) {
        if (block < b_blocks(tile))
          load_box(block * kSliceBytes, arguments_.b_map,
                   ragged_box(tile.n.first + block * kSliceRows, k.first, k.count));
      }
    } else {
      int row = 0;
#pragma unroll 1
      for (; row < boxes.tall_rows; row += pipeline_.tall_box)
        load_box(row * kStepBytes, arguments_.b_map, make_int4(k.first, tile.n.first + row, 0, 0));
#pragma unroll 1
      for (; row < boxes.rows; row += pipeline_.short_box)
        load_box(row * kStepBytes, arguments_.short_b_map, make_int4(k.first, tile.n.first + row, 0, 0));
    }
  }

  const WgmmaArguments& arguments_;
  const WgmmaPipeline& pipeline_;
  StageRing ring_;
  int layer_;
  int rank_;
  uint64_t a_policy_;
  uint64_t b_policy_;
};

}  // namespace moesaic::gpu

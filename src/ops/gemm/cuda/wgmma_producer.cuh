// The producer warpgroup of the wgmma kernel. A lone warp issues an instruction every few cycles, and a step
// may last only a few hundred. So each job has a warp of its own, whose loop holds little else:
//
//   warp 0     finds the block's tiles, ahead of the others, and queues them
//   warp 1     issues the TMA loads, and passes each tile on to the consumers
//   warps 2-3  copy by cp.async or, if a stage has three layers, issue the TMA loads of the other two
#pragma once

#include "cuda/ptx/pdl.cuh"
#include "ops/gemm/cuda/wgmma_gather.cuh"

namespace moesaic::gpu {

template <class V>
class TmaLoader {
 public:
  static constexpr bool kMayLoadEarly = V::kConsumers == 1 && V::kLayers == 1;

  __device__ __forceinline__ TmaLoader(const WgmmaArguments& arguments, const StageRing& ring, int layer)
      : arguments_(arguments),
        pipeline_(arguments.pipeline),
        ring_(ring),
        layer_(V::kLayers > 1 ? layer : 0),
        rank_(uniform(block_in_cluster())),
        a_policy_(pipeline_.streams_a ? cache_policy<Eviction::First>() : cache_policy<Eviction::Normal>()),
        b_policy_(cache_policy<Eviction::Normal>()) {}

  // The weights of the first stages, so that memory is busy while the kernel before ends. `load` adds the
  // rest.
  __device__ __forceinline__ void load_weights_early(const Tile& tile) {
    int starts[V::kTileSlices];
    find_slices(starts, tile);
    early_stages_ = min(pipeline_.stages, (tile.k.count + V::kStep - 1) / V::kStep);
#pragma unroll 1
    for (; early_stages_ > ring_.stage.index; ++ring_.stage.index) {
      if (elect_one()) load_a<false>(tile, starts, {ring_.stage.index * V::kStep, V::kStep});
    }
    ring_.stage.index = 0;
  }

  __device__ __forceinline__ void load(const Tile& tile) {
    const Multicast multicast = arguments_.tiling.multicast;
    const bool loads_a = !V::kSumsRows || !arguments_.product.a.is_gathered();
    const bool loads_b = !arguments_.product.b.is_gathered();
    Boxes boxes{};
    if (!V::kSumsRows && loads_b) boxes = pipeline_.boxes_for(tile.n.count);
    const int b_bytes = V::kSumsRows ? b_blocks(tile) * kSliceBytes : boxes.rows * kStepBytes;
    const int bytes = (loads_a ? pipeline_.b_offset : 0) + (loads_b ? b_bytes : 0);
    int starts[V::kTileSlices];
    find_slices(starts, tile);
    Span k{tile.k.first + layer_ * V::kStep, tile.k.count};
    pass_on(tile);
    // The blocks of a pair take turns at loading the operand that they share.
    for (bool has_turn = rank_ == 0;; has_turn = !has_turn) {
      const bool has_a = kMayLoadEarly && early_stages_ > 0;
      early_stages_ -= has_a;
      if (elect_one()) {
        ring_.full().arrive_expect_tx(bytes);
        if (loads_a && multicast != Multicast::A && !has_a) load_a<false>(tile, starts, k);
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
  __device__ __forceinline__ void find_slices(int (&starts)[V::kTileSlices], const Tile& tile) const {
#pragma unroll
    for (int slice = 0; slice < V::kTileSlices; ++slice) starts[slice] = arguments_.slice_start(tile, slice);
  }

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
  int early_stages_ = 0;
  uint64_t a_policy_;
  uint64_t b_policy_;
};

// From the scheduling warp to the loading ones, a tile at a time. In a pair, the first block's scheduling
// warp also tells the second's which number it drew.
class TileQueue {
 public:
  __device__ __forceinline__ void initialize(int readers) {
    full_.initialize(1);
    empty_.initialize(readers);
    number_sent_.initialize(1);
    number_taken_.initialize(1);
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
    __syncwarp();
    if (elect_one()) empty_.arrive();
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
    if (elect_one()) number_taken_.arrive_in_block(0);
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

template <class V>
class Producer {
 public:
  static __device__ __forceinline__ bool uses_cp_async(const Product& product) {
    return V::kLayers == 1 && (V::kScaled || product.a.is_gathered() || product.b.is_gathered());
  }
  static __device__ __forceinline__ int loading_warps(const Product& product) {
    return uses_cp_async(product) ? 3 : V::kLayers;
  }
  // On each stage's full barrier.
  static __device__ __forceinline__ int arrivals(const Product& product) {
    return uses_cp_async(product) ? 1 + kCopyThreads : V::kLayers;
  }

  __device__ __forceinline__ Producer(const WgmmaArguments& arguments, TileQueue& queue)
      : arguments_(arguments), queue_(queue) {}

  __device__ __forceinline__ void run(const StageRing& ring) {
    const int warp = warp_id();
    if (warp == 0) return schedule();
    if (warp <= V::kLayers) return load_tiles(TmaLoader<V>(arguments_, ring, warp - 1));
    if constexpr (V::kLayers == 1) {
      if (uses_cp_async(arguments_.product)) load_tiles(CopyLoader<V>(arguments_, ring));
    }
  }

 private:
  __device__ __forceinline__ void schedule() {
    if (!arguments_.pipeline.starts_early || arguments_.is_dynamic) pdl_wait();
    TileScheduler scheduler(arguments_.product, arguments_.tiling, block_in_cluster());
    for (uint32_t index = 0;; ++index) {
      queue_.wait_for_room(index);
      const Tile tile = scheduler.find(next_number(index));
      queue_.push(tile);
      if (tile.group < 0) return;
      if (index > 0) bring_picks_to_l1(V::kSumsRows ? tile.k : tile.n);
    }
  }

  __device__ __forceinline__ uint32_t next_number(uint32_t index) {
    if (V::kConsumers == 1 || !arguments_.is_dynamic)
      return cluster_index() + index * (gridDim.x >> (arguments_.cluster_size() - 1));
    if (block_in_cluster() == 1) return queue_.receive_number(index);
    const uint32_t number =
        uniform(lane_id() == 0 ? static_cast<int>(atomicAdd(arguments_.product.next_tile, 1)) : 0);
    if (arguments_.cluster_size() == 2) queue_.send_number(index, number);
    return number;
  }

  __device__ __forceinline__ void bring_picks_to_l1(Span rows) const {
    const Product& product = arguments_.product;
    const int32_t* picks = product.a.is_gathered() ? product.a.matrix.picks : product.b.matrix.picks;
    if (picks != nullptr && rows.count > 0)
      load_and_discard(picks + rows.first + min(8 * lane_id(), rows.count - 1));
  }

  template <class Loader>
  __device__ __forceinline__ void load_tiles(Loader loader) {
    uint32_t index = 0;
    Tile tile = queue_.pop(index);
    if constexpr (std::is_same_v<Loader, TmaLoader<V>> && TmaLoader<V>::kMayLoadEarly) {
      if (arguments_.pipeline.loads_early && tile.group >= 0) loader.load_weights_early(tile);
    }
    pdl_wait();
    if (arguments_.pipeline.triggers_early) pdl_trigger();
    for (; tile.group >= 0; tile = queue_.pop(++index)) {
      loader.load(tile);
      __syncwarp();
    }
    pdl_trigger();
    loader.finish();
  }

  const WgmmaArguments& arguments_;
  TileQueue& queue_;
};

}  // namespace moesaic::gpu

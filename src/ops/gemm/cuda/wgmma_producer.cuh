// The producer warpgroup of the wgmma kernel. Its first thread issues the TMA loads. TMA cannot gather, so
// the rows of tokens, like the scales of e4m3, come by cp.async from all four warps.
#pragma once

#include "cuda/ptx/cp_async.cuh"
#include "cuda/ptx/pdl.cuh"
#include "ops/gemm/cuda/wgmma_pipeline.cuh"

namespace moesaic::gpu {

// Copies rows in passes of 16, with eight threads to the 128 bytes of a row, swizzled as TMA would.
template <int kPasses>
class RowGather {
 public:
  // Only issues the loads of the picks.
  __device__ __forceinline__ void request(const Factor& factor, Span rows) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int row = pass * 16 + threadIdx.x / 8;
      sources_[pass] = row < rows.count ? factor.matrix.picks[rows.first + row] : -1;
    }
  }

  __device__ __forceinline__ void find_tokens(const Factor& factor) {
#pragma unroll
    for (int& source : sources_) {
      if (source >= 0) source = static_cast<uint32_t>(source) / static_cast<uint32_t>(factor.matrix.top_k);
    }
  }

  // What lies past a row's end becomes zero. So do absent rows, if they would enter a sum.
  template <bool kZeroesAbsent>
  __device__ __forceinline__ void copy(const Factor& factor, uint32_t tile, int first_byte,
                                       int row_bytes) const {
    const uint32_t to = tile + threadIdx.x / 8 * kStepBytes + (threadIdx.x ^ threadIdx.x / 8) % 8 * 16;
    const int byte = first_byte + threadIdx.x % 8 * 16;
    const int bytes = clamped(row_bytes - byte, 0, 16);
    const char* from = factor.matrix.rows.data + (bytes > 0 ? byte : 0);
    const auto stride = static_cast<uint32_t>(factor.matrix.rows.stride);  // `row_matrix` copies wider rows
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int source = sources_[pass];
      if constexpr (kZeroesAbsent) {
        cp_async_bytes(to + pass * 16 * kStepBytes,
                       from + uint64_t{stride} * static_cast<uint32_t>(max(source, 0)),
                       source < 0 ? 0 : bytes);
      } else if (source >= 0) {
        cp_async_bytes(to + pass * 16 * kStepBytes, from + uint64_t{stride} * static_cast<uint32_t>(source),
                       bytes);
      }
    }
  }

 private:
  int sources_[kPasses] = {};
};

template <class V>
class Producer {
 public:
  // Whether all four warps work, and arrive on the full barriers.
  static __device__ __forceinline__ bool uses_cp_async(const Product& product) {
    return V::kScaled || product.a.is_gathered() || product.b.is_gathered();
  }

  __device__ __forceinline__ Producer(const WgmmaArguments& arguments, StageBarriers& barriers,
                                      uint32_t stages)
      : arguments_(arguments),
        product_(arguments.product),
        pipeline_(arguments.pipeline),
        barriers_(barriers),
        stages_(stages) {}

  __device__ __forceinline__ void run() {
    if (warp_id() > 0 && !uses_cp_async(product_)) return;
    if (!pipeline_.starts_early) pdl_wait();
    TileScheduler scheduler(product_, arguments_.tiling, block_in_cluster());
    const uint32_t clusters = gridDim.x >> (arguments_.cluster_size() - 1);
    for (uint32_t number = cluster_index();; number += clusters) {
      const Tile tile = scheduler.find(number);
      if (number < clusters) {
        if (tile.group >= 0 && !V::kSumsRows && is_leader() && !(pipeline_.flags & 1)) prefetch_weights(tile);
        pdl_wait();
        if (pipeline_.flags & 2) pdl_trigger();
      }
      if (tile.group < 0) break;
      load(tile);
    }
    pdl_trigger();
    open_stage({-1}, 0, true);
    close_stage();
    cp_async_commit();
    cp_async_wait<0>();
  }

 private:
  static __device__ __forceinline__ bool is_leader() { return threadIdx.x == 0; }
  __device__ __forceinline__ uint32_t stage_address() const {
    return stages_ + stage_.index * pipeline_.stage_bytes;
  }
  __device__ __forceinline__ int b_blocks(const Tile& tile) const {
    // The blocks of a pair that shares b have the same n.
    return (tile.n.count + kSliceRows - 1) / kSliceRows;
  }

  __device__ __forceinline__ void open_stage(const Tile& tile, int tma_bytes, bool is_first) {
    barriers_.empty[stage_.index].wait(stage_.phase ^ 1);
    if (!is_leader()) return;
    if (is_first) barriers_.tiles[stage_.index] = tile;
    barriers_.full[stage_.index].arrive_expect_tx(tma_bytes);
  }

  __device__ __forceinline__ void close_stage() {
    if (uses_cp_async(product_)) barriers_.full[stage_.index].arrive_after_cp_async();
    stage_.advance(pipeline_.stages);
    __syncwarp();
  }

  __device__ __forceinline__ void load(const Tile& tile) {
    const int a_bytes = V::kSumsRows && product_.a.is_gathered() ? 0 : pipeline_.b_offset;
    const int b_bytes = V::kSumsRows ? b_blocks(tile) * kSliceBytes : pipeline_.b_capacity * kStepBytes;
    const int tma_bytes = a_bytes + (product_.b.is_gathered() ? 0 : b_bytes);
    const Factor& gathered = V::kSumsRows && product_.a.is_gathered() ? product_.a : product_.b;
    RowGather<(V::kSumsRows ? V::kStep : V::kMaxN) / 16> gather;
    if (gathered.is_gathered()) gather.request(gathered, V::kSumsRows ? tile.k : tile.n);
    const float* scales[2] = {};
    const int steps = V::steps(tile);
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const Span k{tile.k.first + step * V::kStep, tile.k.count - step * V::kStep};
      open_stage(tile, tma_bytes, step == 0);
      if (is_leader()) load_by_tma(tile, k, step);
      if (gathered.is_gathered()) {
        if (V::kSumsRows || step == 0) gather.find_tokens(gathered);
        copy_gathered(gather, gathered, tile, k);
      }
      if constexpr (V::kScaled) copy_scales(scales, tile, step);
      close_stage();
    }
  }

  template <class Gather>
  __device__ __forceinline__ void copy_gathered(Gather& gather, const Factor& factor, const Tile& tile,
                                                Span k) const {
    const int row_bytes = static_cast<int>(factor.matrix.width) * V::kElementBytes;
    if constexpr (V::kSumsRows) {
      const bool is_a = product_.a.is_gathered();
      const uint32_t to = stage_address() + (is_a ? 0 : pipeline_.b_offset);
      const int first = (is_a ? tile.m : tile.n.first) * V::kElementBytes;
#pragma unroll 1
      for (int block = 0; block < (is_a ? V::kTileSlices : b_blocks(tile)); ++block)
        gather.template copy<true>(factor, to + block * kSliceBytes, first + block * kStepBytes, row_bytes);
      gather.request(factor, {k.first + V::kStep, k.count - V::kStep});
    } else {
      gather.template copy<false>(factor, stage_address() + pipeline_.b_offset, k.first * V::kElementBytes,
                                  row_bytes);
    }
  }

  // A thread takes the scale of one row of b, and the first few also that of a slice.
  __device__ __forceinline__ void copy_scales(const float* (&from)[2], const Tile& tile, int step) const {
    static_assert(V::kMaxN <= kWarpgroup);
    const int own = threadIdx.x;
    const uint32_t to = stage_address() + pipeline_.scales_offset;
    if (own < tile.n.count) {
      if (step == 0) from[0] = product_.b.scale(0, product_.b.source(tile.n.first + own), 0);
      cp_async_word(to + 4 * scale_place(own), from[0] + step * product_.b.matrix.scales.stride);
    }
    if (own < V::kTileSlices) {
      if (step == 0)
        from[1] = product_.a.scale(tile.group, min(arguments_.slice_start(tile, own), product_.m - 1), 0);
      cp_async_word(to + 4 * (V::kMaxN + own), from[1] + step * product_.a.matrix.scales.stride);
    }
  }

  __device__ __forceinline__ int3 a_box(const Tile& tile, int slice, Span k) const {
    const int m = arguments_.slice_start(tile, slice);
    if constexpr (V::kSumsRows) return ragged_box(m, k.first, min(k.count, V::kStep), V::kStep);
    return V::kAKMajor ? int3{k.first, m, tile.group} : int3{m, k.first, tile.group};
  }

  // The blocks of a pair take turns at loading the operand that they share.
  __device__ __forceinline__ void load_box(Multicast operand, int offset, int3 box, int step) const {
    const CUtensorMap& map = operand == Multicast::A ? arguments_.a_map : arguments_.b_map;
    const uint64_t policy = operand == Multicast::A && pipeline_.streams_a ? cache_policy<Eviction::First>()
                                                                           : cache_policy<Eviction::Normal>();
    Mbarrier& full = barriers_.full[stage_.index];
    if (V::kConsumers == 1 || arguments_.tiling.multicast != operand) {
      tma_load_box(stage_address() + offset, map, box, full, policy);
    } else if (step % 2 == block_in_cluster()) {
      tma_multicast_box(stage_address() + offset, map, box, full, policy);
    }
  }

  __device__ __forceinline__ void load_by_tma(const Tile& tile, Span k, int step) const {
    if (!V::kSumsRows || !product_.a.is_gathered()) {
#pragma unroll
      for (int slice = 0; slice < V::kTileSlices; ++slice)
        load_box(Multicast::A, slice * kSliceBytes, a_box(tile, slice, k), step);
    }
    if (product_.b.is_gathered()) return;
    if constexpr (V::kSumsRows) {
#pragma unroll 1
      for (int block = 0; block < b_blocks(tile); ++block) {
        const int3 box =
            ragged_box(tile.n.first + block * kSliceRows, k.first, min(k.count, V::kStep), V::kStep);
        load_box(Multicast::B, pipeline_.b_offset + block * kSliceBytes, box, step);
      }
    } else {
      load_box(Multicast::B, pipeline_.b_offset,
               ragged_box(k.first, tile.n.first, tile.n.count, pipeline_.b_capacity), step);
    }
  }

  // Safe before the PDL wait, as any prefetch to L2 is.
  __device__ __forceinline__ void prefetch_weights(const Tile& tile) const {
    if (!pipeline_.streams_a) return;
#pragma unroll 1
    for (int step = 0; step < min(V::steps(tile), pipeline_.stages << (pipeline_.flags >> 4)); ++step) {
#pragma unroll
      for (int slice = 0; slice < V::kTileSlices; ++slice)
        tma_prefetch_box(arguments_.a_map, a_box(tile, slice, {step * V::kStep, V::kStep}));
    }
  }

  const WgmmaArguments& arguments_;
  const Product& product_;
  const WgmmaPipeline& pipeline_;
  StageBarriers& barriers_;
  uint32_t stages_;  // their address
  Stage stage_;
};

}  // namespace moesaic::gpu

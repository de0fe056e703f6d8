// What the wgmma kernel loads by cp.async, with two warps: gathered rows, which TMA cannot fetch, and the
// scales of e4m3.
#pragma once

#include "cuda/ptx/cp_async.cuh"
#include "ops/gemm/cuda/wgmma_pipeline.cuh"

namespace moesaic::gpu {

inline constexpr int kCopyThreads = 2 * kWarp;

// Copies up to kRows rows in passes of 8, with eight threads to the 128 bytes of a row, swizzled as TMA
// would.
template <int kRows, int kChains>
class RowGather {
 public:
  __device__ __forceinline__ RowGather(const Factor& factor, const Divisor& top_k)
      : factor_(factor), top_k_(top_k) {}

  // Only issues the loads of the picks: each lane's are those of 1 in 32 of the warp's rows. Absent rows
  // repeat the last.
  __device__ __forceinline__ void request(Span rows) {
    if (rows.count <= 0) return;
    const int first = lane_id() / 4 * 8 + row() / 4 * 4 + lane_id() % 4;
#pragma unroll
    for (int i = 0; i < kPicks; ++i)
      picks_[i] = factor_.matrix.picks[rows.first + min(first + 64 * i, rows.count - 1)];
  }

  // Turns each pick into the distance, in vectors, from the token kChains passes before. Stepping kChains
  // pointers along keeps as many copies in flight. Given one base, ptxas puts every address in the same pair
  // of registers, and each copy waits until the one before has read it.
  __device__ __forceinline__ void find_tokens() {
    const auto vectors = static_cast<int>(factor_.matrix.rows.stride / 16);
    int offsets[kPicks];
#pragma unroll
    for (int i = 0; i < kPicks; ++i)
      offsets[i] = static_cast<int>(top_k_.quotient(picks_[i] & INT32_MAX)) * vectors;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass)
      sources_[pass] = __shfl_sync(kAllLanes, offsets[pass / 8], pass % 8 * 4 + row() % 4);
#pragma unroll
    for (int pass = kPasses - 1; pass >= kChains; --pass) sources_[pass] -= sources_[pass - kChains];
  }

  // The first `count` rows, rounded up to 16 or to a multiple of 32. What lies past the end of a row becomes
  // zero.
  __device__ __forceinline__ void copy(uint32_t tile, int first_byte, int row_bytes, int count) const {
    const bool inside = first_byte + vector() * 16 < row_bytes;
    const auto* from =
        reinterpret_cast<const uint4*>(factor_.matrix.rows.data + (inside ? first_byte + vector() * 16 : 0));
    const uint4* rows[kChains];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      if ((pass == 2 || pass % 4 == 0) && 8 * pass >= count) break;
      const uint4*& own = rows[pass % kChains];
      own = step(pass < kChains ? from : own, sources_[pass]);
      cp_async_or_zero(place(tile, pass), own, inside);
    }
  }

  // For rows that enter a sum: all of them, and zeros after the first `count`, in `blocks` blocks of 128
  // bytes.
  template <int kMaxBlocks>
  __device__ __forceinline__ void copy_terms(uint32_t tile, int first_byte, int row_bytes, int count,
                                             int blocks) const {
    const int byte = first_byte + vector() * 16;
    const uint4* rows[kPasses];
    static_assert(kPasses <= kChains);
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass)
      rows[pass] = step(reinterpret_cast<const uint4*>(factor_.matrix.rows.data + byte), sources_[pass]);
#pragma unroll
    for (int block = 0; block < kMaxBlocks; ++block) {
      if (block >= blocks) break;
      const int present = byte + block * kStepBytes < row_bytes ? count - row() : 0;
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass)
        cp_async_or_zero(place(tile + block * kSliceBytes, pass), rows[pass] + 8 * block, 8 * pass < present);
    }
  }

 private:
  static constexpr int kPasses = kRows / 8;
  static constexpr int kPicks = ceil_div(kPasses, 8);

  static __device__ __forceinline__ int row() { return threadIdx.x / 8 % 8; }
  static __device__ __forceinline__ int vector() { return threadIdx.x % 8; }
  static __device__ __forceinline__ uint32_t place(uint32_t tile, int pass) {
    return tile + row() * kStepBytes + (vector() ^ row()) * 16 + pass * 8 * kStepBytes;
  }

  // In assembly, so that the compiler does not add the distances up again.
  static __device__ __forceinline__ const uint4* step(const uint4* from, int vectors) {
    asm("mad.wide.s32 %0, %1, 16, %0;" : "+l"(from) : "r"(vectors));
    return from;
  }

  const Factor& factor_;
  const Divisor& top_k_;
  int picks_[kPicks] = {};
  int sources_[kPasses] = {};
};

// A thread takes the scales of up to two rows of b, and the first few also that of a slice.
template <class V>
class ScaleGather {
 public:
  __device__ __forceinline__ ScaleGather(const WgmmaArguments& arguments, const Tile& tile)
      : product_(arguments.product) {
    if constexpr (!V::kScaled) return;
    const int last = tile.n.first + tile.n.count - 1;
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      if (tile.n.count > 0)
        of_rows_[i] = product_.b.scale(0, product_.b.source(min(tile.n.first + row(i), last)), 0);
    }
    of_slice_ = product_.a.scale(tile.group, min(arguments.slice_start(tile, row(0)), product_.m - 1), 0);
  }

  // Those of the next step.
  __device__ __forceinline__ void copy(uint32_t to, int count) {
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) {
      if (row(i) < count) cp_async_word(to + 4 * scale_place(row(i)), of_rows_[i]);
      of_rows_[i] += product_.b.matrix.scales.stride;
    }
    if (row(0) < V::kTileSlices) cp_async_word(to + 4 * (V::kMaxN + row(0)), of_slice_);
    of_slice_ += product_.a.matrix.scales.stride;
  }

 private:
  static constexpr int kOwnRows = ceil_div(V::kMaxN, kCopyThreads);

  static __device__ __forceinline__ int row(int index) {
    return index * kCopyThreads + threadIdx.x % kCopyThreads;
  }

  const Product& product_;
  const float* of_rows_[kOwnRows] = {};
  const float* of_slice_ = nullptr;
};

template <class V>
class CopyLoader {
 public:
  __device__ __forceinline__ CopyLoader(const WgmmaArguments& arguments, const StageRing& ring)
      : arguments_(arguments), product_(arguments.product), ring_(ring) {}

  __device__ __forceinline__ void load(const Tile& tile) {
    if constexpr (V::kSumsRows) {
      load_terms(tile);
    } else {
      load_rows(tile);
    }
  }

  __device__ __forceinline__ void finish() {
    ring_.wait_until_empty();
    close_stage();
    cp_async_commit();
    cp_async_wait<0>();
  }

 private:
  __device__ __forceinline__ void close_stage() {
    ring_.full().arrive_after_cp_async();
    ring_.advance();
  }

  __device__ __forceinline__ void load_rows(const Tile& tile) {
    RowGather<V::kMaxN, 4> gather(product_.b, arguments_.top_k);
    const int gathered = product_.b.is_gathered() ? tile.n.count : 0;
    gather.request({tile.n.first, gathered});
    ScaleGather<V> scales(arguments_, tile);
    gather.find_tokens();
    const int row_bytes = tile.k.count * V::kElementBytes;
#pragma unroll 1
    for (int byte = 0; byte < row_bytes; byte += kStepBytes) {
      ring_.wait_until_empty();
      gather.copy(ring_.address() + arguments_.pipeline.b_offset, byte, row_bytes, gathered);
      if constexpr (V::kScaled)
        scales.copy(ring_.address() + arguments_.pipeline.scales_offset, tile.n.count);
      close_stage();
    }
  }

  // Each step has other rows, whose picks are requested a step ahead.
  __device__ __forceinline__ void load_terms(const Tile& tile) {
    const bool is_a = product_.a.is_gathered();
    const Factor& factor = is_a ? product_.a : product_.b;
    const int offset = is_a ? 0 : arguments_.pipeline.b_offset;
    const int first_byte = (is_a ? tile.m : tile.n.first) * V::kElementBytes;
    const int row_bytes = static_cast<int>(factor.matrix.width) * V::kElementBytes;
    const int blocks = is_a ? V::kTileSlices : b_blocks(tile);
    RowGather<V::kStep, 8> gather(factor, arguments_.top_k);
    Span rows = tile.k;
    gather.request(rows);
    do {
      gather.find_tokens();
      gather.request({rows.first + V::kStep, rows.count - V::kStep});
      ring_.wait_until_empty();
      gather.template copy_terms<V::kMaxN / kSliceRows>(ring_.address() + offset, first_byte, row_bytes,
                                                        rows.count, blocks);
      close_stage();
      rows = {rows.first + V::kStep, rows.count - V::kStep};
    } while (rows.count > 0);
  }

  const WgmmaArguments& arguments_;
  const Product& product_;
  StageRing ring_;
};

}  // namespace moesaic::gpu

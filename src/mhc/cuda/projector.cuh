// Mixes the streams and projects them on the tensor cores, with the weights held in registers. Both tuned
// schedules are built from these steps, which is why their bits agree.
//
// A block owns a slice of 256 columns of all four streams, and a team of blocks covers H. Tiles of 8 tokens
// pass through shared memory. Each of 8 warps mixes and stores one token, in whole cache lines, then
// multiplies 32 columns of all 8 tokens, and then adds up the warps' sums for its own token.
#pragma once

#include "cuda/async.cuh"
#include "mhc/cuda/streams.cuh"

namespace moesaic::cuda {

inline constexpr int kTile = MhcPreTask::kTile;
inline constexpr int kSlice = MhcPreTask::kTunedSliceWidth;
inline constexpr int kProjectorThreads = kTile * kWarp;
inline constexpr int kSquaresLane = 24;  // the lanes before it stand for the rows of fn
using Piece = Vector<BFloat16>;

// Either size is 64 bytes off a multiple of 128, so that two tokens' fragments fall in different banks.
template <bool kMixes>
struct TokenSlot {
  Piece streams[4][kWarp];
  float padding[16];
};
template <>
struct TokenSlot<true> {
  Piece streams[4][kWarp];
  Piece x[kWarp];
  Coefficients coefficients;
  float padding[28];
};

using WarpSums = float[kTile][kTile][28];  // by warp and token; 3 more than needed, against bank conflicts

// A block's slice, and the tiles that its team takes, among `blocks` blocks.
struct Share {
  int slice;
  int team;
  int teams;
  int tiles;

  __device__ __forceinline__ Share(const MhcPreTask& task, int block, int blocks)
      : slice(block % task.slices),
        team(block / task.slices),
        teams(blocks / task.slices),
        tiles((static_cast<int>(ceil_div(task.shape.tokens, kTile)) - team + teams - 1) / teams) {}
  __device__ __forceinline__ int64_t token(int tile, int place) const {
    return int64_t{team + tile * teams} * kTile + place;
  }
};

template <bool kMixes>
__device__ __forceinline__ const Streams& streams_to_fetch(const MhcPreTask& task) {
  return kMixes ? task.update.residual : task.residual;
}

// For kGroups groups of 8 rows of fn. With two warps to a scheduler little latency is hidden, so the steps
// have no branches.
template <bool kMixes, int kGroups>
class Projector {
 public:
  using Slot = TokenSlot<kMixes>;

  __device__ __forceinline__ Projector(const MhcPreTask& task, int slice, int first_group)
      : task_(task), slice_(slice), first_group_(first_group), warp_(warp_id()) {}

  __device__ __forceinline__ int warp() const { return warp_; }
  // Of this lane's piece of its warp's token.
  __device__ __forceinline__ int column() const { return slice_ * kSlice + lane_id() * 8; }
  __device__ __forceinline__ bool has_columns() const { return column() < task_.shape.hidden; }

  // Rows 0 to 7 of each matrix hold the high parts of eight rows of fn, and rows 8 to 15 their low parts.
  __device__ __forceinline__ void load_weights() {
    const int column = slice_ * kSlice + warp_ * 32 + lane_id() % 4 * 8;
    float4 raw[kGroups][8];
#pragma unroll
    for (int m = 0; m < kGroups; ++m) {
      const int row = (first_group_ + m) * 8 + lane_id() / 4;
      const bool present = row < task_.gates.rows && column < task_.shape.hidden;
#pragma unroll
      for (int k = 0; k < 8; ++k) {
        const float* from = task_.gates.fn + (row * 4 + k / 2) * task_.shape.hidden + column + k % 2 * 4;
        raw[m][k] = present ? *reinterpret_cast<const float4*>(from) : float4{};
      }
    }
#pragma unroll
    for (int i = 0; i < kGroups * 8; ++i) {
      const float4 four = raw[i / 8][i % 8];
      const SplitPair first(four.x, four.y), second(four.z, four.w);
      uint32_t(&fragment)[4] = weights_[i / 8][i % 8];
      fragment[0] = first.high, fragment[1] = first.low, fragment[2] = second.high, fragment[3] = second.low;
    }
  }

  // Replaces the streams in the slot with the new residual's, and writes this lane's pieces to `output`.
  __device__ __forceinline__ void mix(TokenSlot<true>& slot, BFloat16* output, bool writes) const {
    if (!has_columns()) return;
    const Coefficients weights = slot.coefficients;
    const Piece x = slot.x[lane_id()];
    Piece streams[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) streams[j] = slot.streams[j][lane_id()];
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const Piece mixed = TunedBuild::mix(task_.shape, x, streams, weights.post, weights.comb, j);
      slot.streams[j][lane_id()] = mixed;
      store_if(writes, output + j * task_.shape.hidden, mixed.words);
    }
  }

  // For warps that fetch their own token: the first step once its copies have landed, and then the others.
  __device__ __forceinline__ void mix_own(Slot (&tile)[kTile], int64_t token) const {
    __syncwarp();
    if constexpr (kMixes) {
      auto* output = static_cast<BFloat16*>(task_.update.new_residual) + task_.shape.offset(token, 0);
      mix(tile[warp_], output + column(), token < task_.shape.tokens && first_group_ == 0);
    }
  }
  __device__ __forceinline__ float project(const Slot (&tile)[kTile], WarpSums& sums) const {
    barrier_wait(1, kProjectorThreads);
    multiply(tile, sums);
    barrier_wait(1, kProjectorThreads);
    return add_warps(sums);
  }

  // After all warps have multiplied: one of the slice's sums for this warp's token, in lanes that `has_sum`.
  __device__ __forceinline__ float add_warps(const WarpSums& of_warp) const {
    float sum = 0;
#pragma unroll
    for (int warp = 0; warp < kTile; ++warp) sum += of_warp[warp][warp_][min(lane_id(), kSquaresLane)];
    return sum;
  }
  __device__ __forceinline__ bool has_sum() const {
    const unsigned row = lane_id() - first_group_ * 8;
    return ((lane_id() < task_.gates.rows) & (row < kGroups * 8)) |
           ((lane_id() == kSquaresLane) & (first_group_ == 0));
  }

  // Tokens are the columns of the product, so no token's sums see another's values.
  __device__ __forceinline__ void multiply(const Slot (&tile)[kTile], WarpSums& of_warp) const {
    auto& out = of_warp[warp_];
    const int g = lane_id() / 4;
    const int q = lane_id() % 4;
    float sums[kGroups][4] = {};
    float squares[4] = {};
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const Piece values = tile[g].streams[j][warp_ * 4 + q];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint32_t b0 = values.words[2 * half], b1 = values.words[2 * half + 1];
#pragma unroll
        for (int m = 0; m < kGroups; ++m) mma_bfloat16(sums[m], weights_[m][2 * j + half], b0, b1);
        mma_bfloat16(squares, {b0, 0, b1, 0}, b0, b1);  // they are its diagonal
      }
    }
#pragma unroll
    for (int m = 0; m < kGroups; ++m) {
      out[2 * q][(first_group_ + m) * 8 + g] = sums[m][0] + sums[m][2];
      out[2 * q + 1][(first_group_ + m) * 8 + g] = sums[m][1] + sums[m][3];
    }
    if (q == g / 2) out[g][kSquaresLane] = g % 2 == 0 ? squares[0] : squares[1];
  }

 private:
  const MhcPreTask& task_;
  const int slice_;
  const int first_group_;
  const int warp_;
  uint32_t weights_[kGroups][8][4];
};

// Where a lane finds its pieces of a token, for warps that fetch their own.
template <bool kMixes>
struct Sources {
  const BFloat16* streams;
  int64_t stride;
  const BFloat16* x;
  const float* coefficients;
  bool present;

  template <class Projector>
  __device__ __forceinline__ Sources(const MhcPreTask& task, const Projector& projector, int64_t token)
      : stride(streams_to_fetch<kMixes>(task).stride),
        present(projector.has_columns() && token < task.shape.tokens) {
    token = min(token, task.shape.tokens - 1);
    const int column = present ? projector.column() : 0;
    streams = streams_to_fetch<kMixes>(task).template at<BFloat16>(token, 0) + column;
    x = kMixes ? task.update.x.at<BFloat16>(token) + column : nullptr;
    coefficients = kMixes ? Coefficients::piece(task.update, token, lane_id()) : nullptr;
  }

  // Calls `visit(shared, global, present)` for each piece.
  template <class Visit>
  __device__ __forceinline__ void each(TokenSlot<kMixes>& slot, const Visit& visit) const {
#pragma unroll
    for (int j = 0; j < 4; ++j) visit(&slot.streams[j][lane_id()], streams + j * stride, present);
    if constexpr (kMixes) {
      visit(&slot.x[lane_id()], x, present);
      if (lane_id() < Coefficients::kPieces)
        visit(reinterpret_cast<float4*>(&slot.coefficients) + lane_id(), coefficients, true);
    }
  }
  __device__ __forceinline__ void fetch(TokenSlot<kMixes>& slot) const {
    each(slot, [](void* shared, const void* global, bool wanted) { copy_async(shared, global, wanted); });
  }
};

}  // namespace moesaic::cuda

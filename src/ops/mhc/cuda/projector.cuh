// Mixes the streams and projects them on the tensor cores, with the weights held in registers. The single
// pass and the projection kernel are both built from these steps, which is why their bits agree.
//
// A block owns a slice of 256 columns of all four streams, and a split-K group of blocks covers H. Tiles of 8
// tokens pass through shared memory, a TokenBuffer for each token. Each of 8 warps does three things for a
// tile:
//   1. It mixes one token, and stores it in whole cache lines.
//   2. It multiplies 32 columns of all 8 tokens by fn. fn is split into two parts of the streams' type,
//      for at least 16 good bits.
//   3. It adds up the 8 warps' sums for its own token.
#pragma once

#include "cuda/ptx/cp_async.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/ptx/named_barrier.cuh"
#include "ops/mhc/cuda/parameter.cuh"

namespace moesaic::gpu {

inline constexpr int kTile = MhcForwardPlan::kTile;
inline constexpr int kSlice = MhcForwardPlan::kSliceWidth;
inline constexpr int kProjectorThreads = kTile * kWarp;
inline constexpr int kSquaresLane = 24;  // the lanes before it stand for the rows of fn

// Both forms have a size that is 64 bytes off a multiple of 128, so that two tokens' fragments fall in
// different banks.
template <class T, bool kMixes>
struct TokenBuffer {
  Vector<T> streams[4][kWarp];
  float padding[16];
};
template <class T>
struct TokenBuffer<T, true> {
  Vector<T> streams[4][kWarp];
  Vector<T> x[kWarp];
  Coefficients coefficients;
  float padding[28];
};

using WarpSums = float[kTile][kTile][28];  // by warp and token; 3 more than needed, against bank conflicts

// A block's slice, and the tiles that its split-K group takes, in a grid of `blocks`.
struct BlockSchedule {
  int slice;
  int group;
  int groups;
  int all_tiles;
  int tiles;

  __device__ __forceinline__ BlockSchedule(const MhcPreProblem& problem, int block, int blocks)
      : slice(block % problem.plan.slices),
        group(block / problem.plan.slices),
        groups(blocks / problem.plan.slices),
        all_tiles(static_cast<int>(ceil_div(problem.shape.tokens, kTile))),
        tiles(own_tiles()) {}
  // The schedule if only the first `count` groups work.
  __device__ __forceinline__ BlockSchedule among(int count) const {
    BlockSchedule fewer = *this;
    fewer.groups = count;
    fewer.tiles = fewer.own_tiles();
    return fewer;
  }
  __device__ __forceinline__ int own_tiles() const { return (all_tiles - group + groups - 1) / groups; }
  __device__ __forceinline__ int64_t token(int tile, int token_in_tile) const {
    return int64_t{group + tile * groups} * kTile + token_in_tile;
  }
};

template <bool kMixes>
__device__ __forceinline__ const Streams& streams_to_fetch(const MhcPreProblem& problem) {
  return kMixes ? problem.update.residual : problem.residual;
}

// It multiplies by kRowTiles times 8 rows of fn. With two warps to a scheduler little latency is hidden, so
// the steps have no branches.
template <class T, bool kMixes, int kRowTiles>
class Projector {
 public:
  using Buffer = TokenBuffer<T, kMixes>;

  __device__ __forceinline__ Projector(const MhcPreProblem& problem, int slice, int first_row_tile)
      : problem_(problem), slice_(slice), first_row_tile_(first_row_tile), warp_(warp_id()) {}

  __device__ __forceinline__ int warp() const { return warp_; }
  // The first of the 8 columns that this lane holds of its warp's token.
  __device__ __forceinline__ int column() const { return slice_ * kSlice + lane_id() * 8; }
  __device__ __forceinline__ bool has_columns() const { return column() < problem_.shape.hidden; }

  // Rows 0 to 7 of each matrix hold the high parts of eight rows of fn, and rows 8 to 15 their low parts.
  __device__ __forceinline__ void load_weights() {
    Vector<float> raw[kRowTiles][4];
    with_float_type(problem_.gates.fn.dtype, [&](auto type) { load_raw<decltype(type)>(raw); });
#pragma unroll
    for (int m = 0; m < kRowTiles; ++m) {
      if constexpr (kScales) unscale_[m] = scale_into_range(raw[m]);
#pragma unroll
      for (int k = 0; k < 8; ++k) {
        const auto four = [&](int i) { return raw[m][k / 2][k % 2 * 4 + i]; };
        const SplitPair<T> first(four(0), four(1)), second(four(2), four(3));
        uint32_t(&fragment)[4] = weights_[m][k];
        fragment[0] = first.high, fragment[1] = first.low, fragment[2] = second.high,
        fragment[3] = second.low;
      }
    }
  }

  // Replaces the streams in the buffer with the new residual's, and writes this lane's vectors to `output`.
  __device__ __forceinline__ void mix(TokenBuffer<T, true>& buffer, T* output, bool writes) const {
    if (!has_columns()) return;
    const Coefficients weights = buffer.coefficients;
    const Vector<T> x = buffer.x[lane_id()];
    Vector<T> streams[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) streams[j] = buffer.streams[j][lane_id()];
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const Vector<T> mixed = StreamOps<T, 4>::mix(problem_.shape, x, streams, weights.post, weights.comb, j);
      buffer.streams[j][lane_id()] = mixed;
      store_if(writes, output + j * problem_.shape.hidden, mixed.words);
    }
  }

  // For warps that fetch their own token, once its copies have landed: step 1, and then steps 2 and 3.
  __device__ __forceinline__ void mix_own(Buffer (&tile)[kTile], int64_t token) const {
    __syncwarp();
    if constexpr (kMixes) {
      auto* output = static_cast<T*>(problem_.update.new_residual) + problem_.shape.offset(token, 0);
      mix(tile[warp_], output + column(), token < problem_.shape.tokens && first_row_tile_ == 0);
    }
  }
  __device__ __forceinline__ float project(const Buffer (&tile)[kTile], WarpSums& sums) const {
    named_barrier_sync(1, kProjectorThreads);
    multiply(tile, sums);
    named_barrier_sync(1, kProjectorThreads);
    return add_warps(sums);
  }

  // Step 3, once all warps have multiplied. Each lane that `has_sum` gets one of the slice's sums for this
  // warp's token.
  __device__ __forceinline__ float add_warps(const WarpSums& of_warp) const {
    float sum = 0;
#pragma unroll
    for (int warp = 0; warp < kTile; ++warp) sum += of_warp[warp][warp_][min(lane_id(), kSquaresLane)];
    return sum;
  }
  __device__ __forceinline__ bool has_sum() const {
    const unsigned row = lane_id() - first_row_tile_ * 8;
    return ((lane_id() < problem_.gates.rows) & (row < kRowTiles * 8)) |
           ((lane_id() == kSquaresLane) & (first_row_tile_ == 0));
  }

  // Tokens are the columns of the product, so no token's sums see another's values.
  __device__ __forceinline__ void multiply(const Buffer (&tile)[kTile], WarpSums& of_warp) const {
    auto& out = of_warp[warp_];
    const int g = lane_id() / 4;
    const int q = lane_id() % 4;
    float sums[kRowTiles][4] = {};
    float squares[4] = {};
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const Vector<T> values = tile[g].streams[j][warp_ * 4 + q];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint32_t b0 = values.words[2 * half], b1 = values.words[2 * half + 1];
#pragma unroll
        for (int m = 0; m < kRowTiles; ++m) mma_m16n8k16<T>(sums[m], weights_[m][2 * j + half], b0, b1);
        mma_m16n8k16<T>(squares, {b0, 0, b1, 0}, b0, b1);  // the sums of squares are its diagonal
      }
    }
#pragma unroll
    for (int m = 0; m < kRowTiles; ++m) {
      const float unscale = kScales ? unscale_[m] : 1;
      out[2 * q][(first_row_tile_ + m) * 8 + g] = (sums[m][0] + sums[m][2]) * unscale;
      out[2 * q + 1][(first_row_tile_ + m) * 8 + g] = (sums[m][1] + sums[m][3]) * unscale;
    }
    if (q == g / 2) out[g][kSquaresLane] = g % 2 == 0 ? squares[0] : squares[1];
  }

 private:
  static constexpr bool kScales = std::is_same_v<T, Half>;

  // A lane's 8 columns of each stream, in a row of each tile.
  template <class Weight>
  __device__ __forceinline__ void load_raw(Vector<float> (&raw)[kRowTiles][4]) const {
    const int column = slice_ * kSlice + warp_ * 32 + lane_id() % 4 * 8;
    Vector<Weight> stored[kRowTiles * 4] = {};
#pragma unroll
    for (int i = 0; i < kRowTiles * 4; ++i) {
      const int row = (first_row_tile_ + i / 4) * 8 + lane_id() / 4;
      const Weight* from = static_cast<const Weight*>(problem_.gates.fn.data) +
                           (row * 4 + i % 4) * problem_.shape.hidden + column;
      if (row < problem_.gates.rows && column < problem_.shape.hidden) stored[i] = Vector<Weight>::load(from);
    }
#pragma unroll
    for (int i = 0; i < kRowTiles * 4; ++i)
      raw[i / 4][i % 4] = Vector<float>::generate([&](int e) { return stored[i][e]; });
  }

  // float16 has too few exponents for fn. So the 128 weights that a warp has of a row, in four lanes, are
  // scaled to suit the largest. Returns the factor that undoes it.
  static __device__ __forceinline__ float scale_into_range(Vector<float> (&row)[4]) {
    float largest[4] = {};
#pragma unroll
    for (int i = 0; i < 32; ++i) largest[i / 8] = fmaxf(largest[i / 8], fabsf(row[i / 8][i % 8]));
    const float top =
        reduce_lanes<4>(fmaxf(fmaxf(largest[0], largest[1]), fmaxf(largest[2], largest[3])), Max{});
    const auto scale = HalfScale::of(top);
#pragma unroll
    for (int j = 0; j < 4; ++j)
      row[j] = Vector<float>::generate([&](int e) { return row[j][e] * scale.factor; });
    return scale.inverse();
  }

  const MhcPreProblem& problem_;
  const int slice_;
  const int first_row_tile_;
  const int warp_;
  uint32_t weights_[kRowTiles][8][4];
  float unscale_[kRowTiles];
};

// Where a lane finds its vectors of a token, for warps that fetch their own.
template <class T, bool kMixes>
struct Sources {
  const T* streams;
  int64_t stride;
  const T* x;
  const float* coefficients;
  bool present;

  template <class Projector>
  __device__ __forceinline__ Sources(const MhcPreProblem& problem, const Projector& projector, int64_t token)
      : stride(streams_to_fetch<kMixes>(problem).stride),
        present(projector.has_columns() && token < problem.shape.tokens) {
    token = min(token, problem.shape.tokens - 1);
    const int column = present ? projector.column() : 0;
    streams = streams_to_fetch<kMixes>(problem).template at<T>(token, 0) + column;
    x = kMixes ? problem.update.x.at<T>(token) + column : nullptr;
    coefficients = kMixes ? Coefficients::vector(problem.update, token, lane_id()) : nullptr;
  }

  // Calls `visit(shared, global, present)` for each vector.
  template <class Visit>
  __device__ __forceinline__ void each(TokenBuffer<T, kMixes>& buffer, const Visit& visit) const {
#pragma unroll
    for (int j = 0; j < 4; ++j) visit(&buffer.streams[j][lane_id()], streams + j * stride, present);
    if constexpr (kMixes) {
      visit(&buffer.x[lane_id()], x, present);
      if (lane_id() < Coefficients::kVectors)
        visit(reinterpret_cast<float4*>(&buffer.coefficients) + lane_id(), coefficients, true);
    }
  }
  __device__ __forceinline__ void fetch(TokenBuffer<T, kMixes>& buffer) const {
    each(buffer, [](void* shared, const void* global, bool wanted) { cp_async(shared, global, wanted); });
  }
};

}  // namespace moesaic::gpu

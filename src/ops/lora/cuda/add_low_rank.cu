// A low-rank update that reads and writes the base once. The product is so thin that mma.sync takes its
// operands straight from global memory, and there is no shared memory.
//
// A warp takes a tile of up to 16 rows, in strips of 32 columns, and makes one pass for each expert that
// owns some of those rows. Four mma tiles interleave their columns, so that a lane ends with 8 adjacent ones
// of a row.
#include "cuda/ptx/memory.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/runtime/launch.cuh"
#include "cuda/vector.cuh"
#include "ops/lora/problem.h"

namespace moesaic {
namespace {

using namespace gpu;

constexpr int kWarps = 4;
constexpr int kTileRows = 16;
constexpr int kStripColumns = 32;

// Rows that have one owner, which is -1 or `experts` for those outside all offsets.
struct Segment {
  int64_t expert;
  int64_t begin;
  int64_t end;

  __device__ bool has(int64_t row) const { return begin <= row && row < end; }
};

// The whole warp calls it. The segment has at least one row, whatever the offsets hold.
__device__ Segment segment_at(const LowRankProblem& problem, int64_t row, int64_t tile_end) {
  if (problem.offsets == nullptr) return {0, row, tile_end};
  int started = 0;
  int next = INT32_MAX;
#pragma unroll 4
  for (int64_t i = threadIdx.x % 32; i <= problem.experts; i += 32) {
    const int offset = problem.offsets[i];
    started += offset <= row;
    next = offset > row ? smaller(next, offset) : next;
  }
  return {__reduce_add_sync(~0U, started) - 1, row, smaller<int64_t>(__reduce_min_sync(~0U, next), tile_end)};
}

__device__ uint32_t load_pair(const void* from, bool present) {
  return present ? *static_cast<const uint32_t*>(from) : 0;
}

// Where lane 4g + q reads column g of a strip's first mma tile. Columns past the end repeat the last ones.
template <class T>
__device__ const T* factor_row(const LowRankProblem& problem, int64_t expert, int64_t strip_column) {
  const int lane = threadIdx.x % 32;
  const int64_t column = smaller(strip_column + lane / 8 * 8, problem.width - 8) + lane / 4 % 2;
  return static_cast<const T*>(problem.factor) + (expert * problem.width + column) * problem.rank +
         lane % 4 * 2;
}

// sums[j] gets columns 2j and 2j + 1 of the lane's 8, for rows `row` and `row` + 8.
template <class T>
__device__ void multiply(const LowRankProblem& problem, const Segment& segment, int64_t row, const T* factor,
                         float (&sums)[4][4]) {
  const auto rank = static_cast<int>(problem.rank);
  const T* thin = static_cast<const T*>(problem.thin) + row * rank + threadIdx.x % 4 * 2;
#pragma unroll 1
  for (int k = 0; k < rank; k += 16) {
    const bool is_whole = k + 8 < rank;
    uint32_t a[4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      a[i] = load_pair(thin + i % 2 * 8 * rank + k + i / 2 * 8,
                       segment.has(row + i % 2 * 8) && (i < 2 || is_whole));
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const T* b = factor + 2 * j * rank + k;
      mma_m16n8k16<T>(sums[j], a, load_pair(b, true), load_pair(b + 8, is_whole));
    }
  }
}

template <class T, class Sum>
__device__ Vector<T> updated(const Vector<T>& base, float scale, const Sum& sum) {
  const auto product = Vector<T>::generate(sum);
  const auto scaled = Vector<T>::generate([&](int i) { return product[i] * scale; });
  return Vector<T>::generate([&](int i) { return base[i] + scaled[i]; });
}

template <class T, int kStrips>
__global__ void __launch_bounds__(32 * kWarps, 4)
    add_low_rank_kernel(const __grid_constant__ LowRankProblem problem, int tile_rows,
                        unsigned column_tiles) {
  const int lane = threadIdx.x % 32;
  const int64_t begin = (int64_t{blockIdx.x / column_tiles} * kWarps + threadIdx.x / 32) * tile_rows;
  const Segment tile{0, begin, smaller(begin + tile_rows, problem.rows)};
  const int64_t column = int64_t{blockIdx.x % column_tiles} * kStrips * kStripColumns;
  const int64_t row = begin + lane / 4;
  // Calls `body(half, index)` for those of the lane's two vectors in a strip that lie in `rows`.
  const auto for_each_vector = [&](const Segment& rows, int strip, const auto& body) {
    const int64_t n = column + strip * kStripColumns + lane % 4 * 8;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (rows.has(row + 8 * half) && n < problem.width) body(half, (row + 8 * half) * problem.width + n);
    }
  };
  pdl_trigger();
  if (kStrips == 1 && problem.offsets == nullptr) prefetch_to_l2(factor_row<T>(problem, 0, column));
  pdl_wait();

  Vector<T> base[kStrips][2] = {};
#pragma unroll
  for (int strip = 0; strip < kStrips; ++strip) {
    for_each_vector(tile, strip, [&](int half, int64_t index) {
      base[strip][half] = Vector<T>::load(static_cast<const T*>(problem.base) + index);
    });
  }
  for (int64_t next = tile.begin; next < tile.end;) {
    const Segment segment = segment_at(problem, next, tile.end);
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      float sums[4][4] = {};
      if (segment.expert >= 0 && segment.expert < problem.experts)
        multiply(problem, segment, row,
                 factor_row<T>(problem, segment.expert, column + strip * kStripColumns), sums);
      for_each_vector(segment, strip, [&](int half, int64_t index) {
        const auto sum = [&](int i) { return sums[i / 2][2 * half + i % 2]; };
        updated(base[strip][half], problem.scale, sum).store(static_cast<T*>(problem.y) + index);
      });
    }
    next = segment.end;
  }
}

// With few rows to an expert, short tiles save a warp from waiting for one factor after another.
template <int kStrips>
void launch_tiles(const Context& context, const LowRankProblem& problem) {
  const int64_t tile_rows =
      clamped<int64_t>(problem.rows / larger<int64_t>(problem.experts, 1), 1, kTileRows);
  const int64_t column_tiles = ceil_div(problem.width, kStrips * kStripColumns);
  const auto kernel = problem.dtype == DType::BFloat16 ? add_low_rank_kernel<BFloat16, kStrips>
                                                       : add_low_rank_kernel<Half, kStrips>;
  launch(context, kernel, {ceil_div(problem.rows, kWarps * tile_rows) * column_tiles, 32 * kWarps}, problem,
         static_cast<int>(tile_rows), static_cast<unsigned>(column_tiles));
}

}  // namespace

template <>
void LowRankProblem::run<Backend::Cuda>(const Context& context) const {
  constexpr int64_t kFewRows = 256;
  rows <= kFewRows ? launch_tiles<1>(context, *this) : launch_tiles<4>(context, *this);
}

}  // namespace moesaic

#include "ops/gemm/plan.h"

namespace moesaic {
namespace {

constexpr int64_t kMaxLeftFloats = int64_t{kMaxTileRows} * 256;  // 256 KiB, which stay in L2
constexpr int64_t kTilesPerThread = 4;

int64_t whole_tiles(int64_t size) { return round_up(larger<int64_t>(size, 1), kGemmTile); }

}  // namespace

TileMemory TileMemory::fitting(int64_t rows, int64_t columns, int64_t depth) {
  const int64_t most_rows = smaller<int64_t>(rows, kMaxTileRows);
  const int64_t sums = most_rows * whole_tiles(smaller<int64_t>(columns, kMaxTileColumns));
  return {smaller(most_rows * whole_tiles(smaller<int64_t>(depth, kGemmSpan)), kMaxLeftFloats), sums,
          depth > kGemmSpan ? sums : 0};
}

int64_t tile_rows(int64_t rows) { return rows == 0 ? 1 : ceil_div(rows, ceil_div(rows, kMaxTileRows)); }

int64_t tile_columns(int64_t columns, int64_t row_tiles, int threads, bool equally_tall) {
  const auto balances = [&](int64_t tiles) {
    return tiles >= threads * kTilesPerThread || ((equally_tall || threads == 1) && tiles % threads == 0);
  };
  int64_t count = ceil_div(columns, kMaxTileColumns);
  while (!balances(row_tiles * count)) ++count;
  return whole_tiles(ceil_div(columns, count));
}

}  // namespace moesaic

// How the CPU cuts a product [rows, depth] x [depth, columns] into work tiles. None of it changes a bit of
// the result, which depends only on kGemmTile and kGemmSpan.
#pragma once

#include "core/portable.h"
#include "shared/gemm_tile.h"

namespace moesaic {

// How many products are added run by run, before that sum restarts too.
inline constexpr int kGemmSpan = kGemmTile * kGemmTile;
// A work tile at its largest. The weights are widened again for each, and its sums stay in L2.
inline constexpr int kMaxTileRows = 256;
inline constexpr int kMaxTileColumns = 512;

// Each thread's scratch memory, in floats: the widened rows of the left operand, a work tile's sums over one
// span, and its totals if there are several spans.
struct TileMemory {
  int64_t left = 0;
  int64_t sums = 0;
  int64_t totals = 0;
  float* data = nullptr;
  uint32_t* next_tile =
      nullptr;  // all that CUDA needs: the counter from which a large product takes its tiles

  // Enough for every product that is no larger than this in any of its sizes.
  static TileMemory fitting(int64_t rows, int64_t columns, int64_t depth);

  int64_t per_thread() const { return left + sums + totals; }
  // How much of the depth is widened at a time. For few rows that is a whole span, so the weights are read in
  // the order in which they lie.
  int64_t depth_step(int64_t rows) const { return left / (rows * kGemmTile) * kGemmTile; }
};

// Rows are shared out evenly, since a short last tile would widen all the weights for little work.
int64_t tile_rows(int64_t rows);

// The widest tiles of which each thread gets several, or equally many if they are `equally_tall`. Each widens
// its rows of the left operand again, so narrow ones cost more.
int64_t tile_columns(int64_t columns, int64_t row_tiles, int threads, bool equally_tall);

}  // namespace moesaic

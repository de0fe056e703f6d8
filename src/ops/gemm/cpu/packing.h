// Packing: square tiles of an operand, widened to fp32 and transposed if need be, so that one microkernel
// serves every dtype and layout.
#pragma once

#include "cpu/transpose.h"
#include "ops/gemm/cpu/prefetcher.h"
#include "ops/gemm/cpu/widen_codes.h"
#include "ops/gemm/problem.h"

namespace moesaic::cpu {
inline namespace MOESAIC_ISA {

// Up to kGemmTile rows of a matrix, over a range of its columns. It is packed one tile after another.
struct Panel {
  const char* rows[kGemmTile];
  int height;
  int64_t width;
  DType dtype;
  const RowMatrix* source;
  int64_t first_row;
  int64_t first_column;

  explicit Panel(const Block& block)
      : height(static_cast<int>(block.rows.count)),
        width(block.columns.count),
        dtype(block.matrix.dtype),
        source(&block.matrix),
        first_row(block.rows.first),
        first_column(block.columns.first) {
    for (int i = 0; i < height; ++i) rows[i] = block.row(i);
  }

  int tile_width(int64_t column) const {
    return static_cast<int>(smaller<int64_t>(kGemmTile, width - column));
  }
  // What takes the widened codes there to their values.
  float scale(int row, int64_t column) const {
    return *source->scale(first_row + row, first_column + column) * kCodeFactor;
  }
};

// How often packing one tile steps its prefetcher.
inline constexpr int kPackingSteps = 8;

template <class T>
void pack_rows(const Panel& panel, int64_t column, float* tile, Prefetcher& ahead) {
  const int width = panel.tile_width(column);
  for (int i = 0; i < panel.height; ++i) {
    if (i % (kGemmTile / kPackingSteps) == 0) ahead.step();
    const T* row = reinterpret_cast<const T*>(panel.rows[i]) + column;
    float* to = tile + i * kGemmTile;
    if (width == kGemmTile) {
      for (int j = 0; j < kGemmTile; j += kLanes) store(to + j, load(row + j));
    } else {
      for_each_vector(width, [=](int64_t j, int count) { store(to + j, load(row + j, count)); });
    }
  }
}

template <class T>
void pack_columns(const Panel& panel, int64_t column, float* tile, Prefetcher& ahead) {
  constexpr int kWidth = kSquareWidth<T>;
  constexpr int kSquaresPerStep = kGemmTile / kLanes * (kGemmTile / kWidth) / kPackingSteps;
  const int width = panel.tile_width(column);
  for (int i = 0, squares = 0; i < panel.height; i += kLanes) {
    for (int j = 0; j < width; j += kWidth) {
      if (squares++ % kSquaresPerStep == 0) ahead.step();
      float* to = tile + j * kGemmTile + i;
      const auto write = [=](int k, Floats values) { store(to + k * kGemmTile, values); };
      if (i + kLanes <= panel.height && j + kWidth <= width) {
        for_each_column<T>(panel.rows + i, column + j, kLanes, kWidth, write);
      } else {
        for_each_column<T>(panel.rows + i, column + j, panel.height - i, smaller(kWidth, width - j), write);
      }
    }
  }
}

// Rows of codes are whole blocks long, so their tiles have the full width.
inline void pack_code_rows(const Panel& panel, int64_t column, float* tile, Prefetcher& ahead) {
  for (int i = 0; i < panel.height; ++i) {
    if (i % (kGemmTile / kPackingSteps) == 0) ahead.step();
    const float scale = panel.source->scales.per_block ? 1 : panel.scale(i, column);
    const char* row = panel.rows[i] + column;
    for (int j = 0; j < kGemmTile; j += kPairLanes) {
      const Pair<Half> values = load_codes(row + j) * scale;
      store(tile + i * kGemmTile + j, values.first);
      store(tile + i * kGemmTile + j + kLanes, values.second);
    }
  }
}

// Only a weight's codes are ever transposed. Lanes past the last row repeat it, and their sums are not used.
inline void pack_code_columns(const Panel& panel, int64_t column, float* tile, Prefetcher& ahead) {
  constexpr int kHalfTile = kGemmTile / 2;
  constexpr int kPartsPerStep = kGemmTile / kLanes * (kHalfTile / kCodeColumns) / kPackingSteps;
  for (int i = 0, parts = 0; i < panel.height; i += kLanes) {
    const char* rows[kLanes];
    for (int lane = 0; lane < kLanes; ++lane) rows[lane] = panel.rows[smaller(i + lane, panel.height - 1)];
    for (int j = 0; j < kHalfTile; j += kCodeColumns) {
      if (parts++ % kPartsPerStep == 0) ahead.step();
      float* to = tile + j * kGemmTile + i;
      for_each_code_column(rows, column + j, kHalfTile, [=](int k, Floats early, Floats late) {
        store(to + k * kGemmTile, early);
        store(to + (k + kHalfTile) * kGemmTile, late);
      });
    }
  }
}

// Writes the panel's tile at `column` as rows of kGemmTile floats. Each is padded to whole
// vectors. Returns the factor that they still lack: a tile of a quantized weight lies within one block, so
// its scale can wait for the sums.
inline float pack(const Panel& panel, int64_t column, bool transposed, float* tile, Prefetcher& ahead) {
  if (panel.dtype == DType::Float8E4M3) {
    (transposed ? pack_code_columns : pack_code_rows)(panel, column, tile, ahead);
    return panel.source->scales.per_block ? panel.scale(0, column) : 1;
  }
  with_float_type(panel.dtype, [&]<class T>(T /*type*/) {
    (transposed ? pack_columns<T> : pack_rows<T>)(panel, column, tile, ahead);
  });
  return 1;
}

}  // namespace MOESAIC_ISA
}  // namespace moesaic::cpu

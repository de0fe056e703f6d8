// Packing: square tiles of an operand, widened to fp32 and transposed if need be, so that one microkernel
// serves every dtype and layout.
#pragma once

#include "cpu/transpose.h"
#include "ops/gemm/problem.h"

namespace moesaic::cpu {
inline namespace MOESAIC_ISA {

// Up to kGemmTile rows of a matrix, over a range of its columns. It is packed one tile after another.
struct Panel {
  const char* rows[kGemmTile];
  int height;
  int64_t width;
  DType dtype;

  // The rows of `all` from `skipped` on, and none if there are no more.
  Panel(const RowMatrix& matrix, RowRange all, int64_t skipped, RowRange columns)
      : height(static_cast<int>(clamped<int64_t>(all.count - skipped, 0, kGemmTile))),
        width(columns.count),
        dtype(matrix.dtype) {
    for (int i = 0; i < height; ++i)
      rows[i] = matrix.row(all.first + skipped + i) + columns.first * size_of(dtype);
  }

  int tile_width(int64_t column) const {
    return static_cast<int>(smaller<int64_t>(kGemmTile, width - column));
  }
};

// Brings a panel to L2, a few lines at a time, since its tiles are read across more rows than the hardware's
// prefetcher follows. Eight streams, each through consecutive rows, draw the most bandwidth from one core.
class Prefetcher {
 public:
  // After `steps` steps, all of it has been asked for.
  Prefetcher(const Panel& panel, int64_t steps)
      : panel_(panel),
        stream_rows_(static_cast<int>(ceil_div(panel.height, kStreams))),
        row_bytes_(panel.width * size_of(panel.dtype)),
        turns_(ceil_div(stream_rows_ * ceil_div(row_bytes_, 2 * kLineBytes), steps)) {}

  MOESAIC_HOST_DEVICE void step() {
    for (int64_t turn = 0; turn < turns_ && row_ < stream_rows_; ++turn) {
      for (int i = row_; i < panel_.height; i += stream_rows_) {
        prefetch(panel_.rows[i] + offset_);
        prefetch(panel_.rows[i] + offset_ + kLineBytes);
      }
      offset_ += 2 * kLineBytes;
      if (offset_ >= row_bytes_) {
        offset_ = 0;
        ++row_;
      }
    }
  }

 private:
  static constexpr int kStreams = 8;

  const Panel& panel_;
  int stream_rows_;
  int64_t row_bytes_;
  int64_t turns_;
  int row_ = 0;
  int64_t offset_ = 0;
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

// Writes the panel's tile at `column` as rows of kGemmTile floats. Each is padded with zeros to whole
// vectors.
inline void pack(const Panel& panel, int64_t column, bool transposed, float* tile, Prefetcher& ahead) {
  with_float_type(panel.dtype, [&]<class T>(T /*type*/) {
    (transposed ? pack_columns<T> : pack_rows<T>)(panel, column, tile, ahead);
  });
}

}  // namespace MOESAIC_ISA
}  // namespace moesaic::cpu

// Prefetching the part of an operand that is packed next.
#pragma once

#include "cpu/simd.h"
#include "ops/gemm/problem.h"

namespace moesaic::cpu {
inline namespace MOESAIC_ISA {

// Some rows of a matrix, over a range of its columns.
struct Block {
  const RowMatrix& matrix;
  RowRange rows;
  RowRange columns;

  // Up to kGemmTile of the rows, from `skipped` on.
  Block panel(int64_t skipped) const {
    return {matrix, {rows.first + skipped, smaller<int64_t>(rows.count - skipped, kGemmTile)}, columns};
  }
  const char* row(int64_t index) const {
    return matrix.row(rows.first + index) + columns.first * size_of(matrix.dtype);
  }
};

// Brings a block to L2, since its tiles are read across more rows than the hardware's prefetcher follows. The
// requests are spread evenly, as a burst would stall the products until the first of them are served. Several
// streams, each through consecutive rows, draw more bandwidth from one core than one does.
class Prefetcher {
 public:
  // After `steps` steps, all of it has been asked for.
  Prefetcher(const Block& block, int64_t steps)
      : block_(block),
        stream_rows_(block.columns.count > 0 ? ceil_div(block.rows.count, kStreams) : 0),
        row_bytes_(block.columns.count * size_of(block.matrix.dtype)),
        turns_(ceil_div(stream_rows_ * kStreams * ceil_div(row_bytes_, kTurnBytes), steps)) {
    find_rows();
  }

  MOESAIC_HOST_DEVICE void step() {
    for (int64_t turn = 0; turn < turns_ && row_ < stream_rows_; ++turn) {
      prefetch(streams_[stream_] + offset_);
      prefetch(streams_[stream_] + offset_ + kLineBytes);
      if (++stream_ < kStreams) continue;
      stream_ = 0;
      offset_ += kTurnBytes;
      if (offset_ < row_bytes_) continue;
      offset_ = 0;
      ++row_;
      find_rows();
    }
  }

 private:
  static constexpr int kStreams = 4;
  static constexpr int kTurnBytes = 2 * kLineBytes;

  void find_rows() {
    for (int i = 0; i < kStreams && row_ < stream_rows_; ++i)
      streams_[i] = block_.row(smaller(i * stream_rows_ + row_, block_.rows.count - 1));
  }

  Block block_;
  int64_t stream_rows_;
  int64_t row_bytes_;
  int64_t turns_;
  const char* streams_[kStreams];
  int64_t stream_ = 0;
  int64_t row_ = 0;
  int64_t offset_ = 0;
};

}  // namespace MOESAIC_ISA
}  // namespace moesaic::cpu

// The product of a tile of tokens with fn, which is most of the forward pass's arithmetic.
#pragma once

#include <algorithm>

#include "cpu/pairs.h"
#include "ops/mhc/problem.h"

namespace moesaic::cpu {
inline namespace MOESAIC_ISA {

inline constexpr int kTileTokens = 12;  // more tokens read fn less often
inline constexpr int kSpan = 512;       // columns over which a widened tile and a block of fn's rows fill L1
// The block of accumulators that fills the vector registers.
inline constexpr int kBlockTokens = kLanes == 16 ? 4 : 3;
inline constexpr int kBlockRows = kLanes == 16 ? 6 : 4;

// The rows that the next tile will touch. The projection, which leaves memory idle, prefetches them.
template <class T>
class Lookahead {
 public:
  // Prefetching `idle`, a row that is in the cache anyway, saves the inner loop a branch.
  Lookahead(const T* idle, int hidden) : idle_(idle), hidden_(hidden) {}

  void add(const T* row) { rows_[count_++] = row; }

  // The start of the next `width` elements.
  const T* take(int width) {
    if (column_ + width > hidden_) {
      column_ = 0;
      ++row_;
    }
    column_ += width;
    return row_ < count_ ? rows_[row_] + (column_ - width) : idle_;
  }

 private:
  const T* rows_[kTileTokens * 2 * kMaxStreams];
  const T* idle_;
  int hidden_;
  int count_ = 0;
  int row_ = 0;
  int column_ = 0;
};

// Each token has accumulators of its own, so its sums do not depend on its place in the tile. Blocks
// that reach past the last token or the last row of fn repeat it.
//
// The loops over a block carry pragmas, or GCC unrolls them too late to keep the block in registers.
template <class T>
class TileProjection {
 public:
  TileProjection(const MhcPreProblem& problem, int64_t first, int count, Lookahead<T>& ahead)
      : problem_(problem), first_(first), count_(count) {
    for (int t = 0; t < round_up(count, kBlockTokens); ++t) {
      std::fill_n(sums_[t], round_up(problem.gates.rows, kBlockRows), Floats{});
      squares_[t] = Floats{};
    }
    for (int stream = 0; stream < problem.shape.streams; ++stream) {
      for (int column = 0; column < problem.shape.hidden; column += kSpan) add_span(stream, column, ahead);
    }
  }

  // The sums of the tile's token `t`, as Gates takes them.
  void write_sums(int t, float* sums) const {
    for (int row = 0; row < problem_.gates.rows; ++row) sums[row] = sum_lanes(sums_[t][row]);
    sums[problem_.gates.rows] = sum_lanes(squares_[t]);
  }

 private:
  // A span of one block of tokens in fp32. Tokens often lie a power of two apart and would evict each other.
  using Panel = Floats[kSpan / kLanes * kBlockTokens];

  void add_span(int stream, int column, Lookahead<T>& ahead) {
    const int width = smaller(kSpan, problem_.shape.hidden - column);
    Panel panels[kTileTokens / kBlockTokens];
    for (int t = 0; t < count_; t += kBlockTokens)
      widen_block(t, stream, column, width, panels[t / kBlockTokens]);
    const float* fn = problem_.gates.fn.floats() + column;
    const int whole = width - width % kPairLanes;
    for (int row = 0; row < problem_.gates.rows; row += kBlockRows) {
      const float* weights[kBlockRows];
      for (int r = 0; r < kBlockRows; ++r)
        weights[r] = fn + problem_.shape.offset(smaller(row + r, problem_.gates.rows - 1), stream);
      for (int t = 0; t < count_; t += kBlockTokens) {
        multiply_block(t, row, panels[t / kBlockTokens], weights, whole, ahead.take(width));
        if (whole < width) multiply_tail(t, row, panels[t / kBlockTokens], weights, whole, width);
      }
    }
  }

  // Also adds up the squares.
  void widen_block(int first_token, int stream, int column, int width, Floats* panel) {
    const T* tokens[kBlockTokens];
    Floats squares[kBlockTokens];
#pragma GCC unroll 8
    for (int t = 0; t < kBlockTokens; ++t) {
      tokens[t] = problem_.residual.at<T>(first_ + smaller(first_token + t, count_ - 1), stream) + column;
      squares[t] = Floats{};
    }
    for_each_pair(width, [&](int64_t i, int count) {
#pragma GCC unroll 8
      for (int t = 0; t < kBlockTokens; ++t) {
        const Floats low = load(tokens[t] + i, smaller(count, kLanes));
        const Floats high = count > kLanes ? load(tokens[t] + i + kLanes, count - kLanes) : Floats{};
        panel[t] = low;
        panel[t + kBlockTokens] = high;
        squares[t] += fma(low, low, high * high);
      }
      panel += 2 * kBlockTokens;
    });
#pragma GCC unroll 8
    for (int t = 0; t < kBlockTokens; ++t) squares_[first_token + t] += squares[t];
  }

  // `width` is a whole number of pairs. Inlined, the loop would compete with its callers for registers.
  __attribute__((noinline)) void multiply_block(int first_token, int first_row, const Floats* panel,
                                                const float* const* weights, int width, const T* ahead) {
    constexpr int kBlock = kBlockTokens * kBlockRows;
    Floats block[kBlock];
#pragma GCC unroll 32
    for (Floats& sum : block) sum = Floats{};
    const auto add_vector = [&](int64_t column) {
#pragma GCC unroll 8
      for (int r = 0; r < kBlockRows; ++r) {
        const Floats weight = load(weights[r] + column);
#pragma GCC unroll 8
        for (int t = 0; t < kBlockTokens; ++t)
          block[t * kBlockRows + r] = fma(panel[t], weight, block[t * kBlockRows + r]);
      }
      panel += kBlockTokens;
    };
    for (int64_t column = 0; column < width; column += kPairLanes) {
      prefetch(ahead + column);
      add_vector(column);
      add_vector(column + kLanes);
    }
#pragma GCC unroll 32
    for (int i = 0; i < kBlock; ++i)
      sums_[first_token + i / kBlockRows][first_row + i % kBlockRows] += block[i];
  }

  // The columns from `first` on, for which multiply_block has no register to spare.
  void multiply_tail(int first_token, int first_row, const Floats* panel, const float* const* weights,
                     int first, int width) {
    for (int column = first; column < width; column += kLanes) {
      for (int r = 0; r < kBlockRows; ++r) {
        const Floats weight = load(weights[r] + column, smaller(kLanes, width - column));
        for (int t = 0; t < kBlockTokens; ++t)
          sums_[first_token + t][first_row + r] += panel[column / kLanes * kBlockTokens + t] * weight;
      }
    }
  }

  const MhcPreProblem& problem_;
  int64_t first_;
  int count_;
  // Sums stay spread over the lanes until a token's whole row is done.
  Floats sums_[kTileTokens][round_up(kMaxProjections, kBlockRows)];
  Floats squares_[kTileTokens];
};

}  // namespace MOESAIC_ISA
}  // namespace moesaic::cpu

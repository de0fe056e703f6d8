// A block's walk over a row of any length and alignment, in 16-byte vectors.
#pragma once

#include "cuda/reduce.cuh"
#include "cuda/vector.cuh"
#include "log_probs/sweep.h"

namespace moesaic::cuda {

template <class T>
struct RowStream {
  static constexpr int kWidth = 16 / sizeof(T);
  using Piece = Vector<T, kWidth>;

  const T* row;
  int columns;
  int head;  // columns before the first aligned vector
  int vectors;

  __device__ __forceinline__ RowStream(const T* first, int count)
      : row(first),
        columns(count),
        head(min(count, static_cast<int>((0 - reinterpret_cast<uint64_t>(first)) % 16 / sizeof(T)))),
        vectors((count - head) / kWidth) {}

  // Calls `visit(piece, index)` for vectors [begin, end), with kInFlight loads a thread under way at once.
  template <int kInFlight = 4, class Visit>
  __device__ __forceinline__ void for_each_vector(int begin, int end, const Visit& visit) const {
    const Piece* pieces = reinterpret_cast<const Piece*>(row + head);
    const int step = blockDim.x;
    for (int first = begin + threadIdx.x; first < end; first += kInFlight * step) {
      Piece loaded[kInFlight];
#pragma unroll
      for (int j = 0; j < kInFlight; ++j) {
        if (first + j * step < end)
          loaded[j] = Piece::load(reinterpret_cast<const T*>(pieces + first + j * step));
      }
#pragma unroll
      for (int j = 0; j < kInFlight; ++j) {
        if (first + j * step < end) visit(loaded[j], first + j * step);
      }
    }
  }

  // Calls `visit(column)` for the columns on either side of the vectors.
  template <class Visit>
  __device__ __forceinline__ void for_each_leftover(const Visit& visit) const {
    const int column = threadIdx.x < head ? threadIdx.x : threadIdx.x + vectors * kWidth;
    if (column < columns) visit(column);
  }

  // Calls `visit(logit, key)` for every column, in no particular order.
  template <int kInFlight = 4, class Visit>
  __device__ __forceinline__ void for_each(const Visit& visit) const {
    for_each_vector<kInFlight>(0, vectors, [&](const Piece& piece, int) {
#pragma unroll
      for (int i = 0; i < kWidth; ++i) visit(piece[i], key_in(piece, i));
    });
    for_each_leftover([&](int column) { visit(to_float(row[column]), KeyFormat::of(row[column])); });
  }

 private:
  static __device__ __forceinline__ uint32_t key_in(const Piece& piece, int i) {
    if constexpr (sizeof(T) == 4) return KeyFormat::of(piece[i]);
    return KeyFormat::of_short(i % 2 == 0 ? piece.words[i / 2] & 0xffffU : piece.words[i / 2] >> 16);
  }
};

// The block's largest value, or NaN if any is NaN.
__device__ __forceinline__ float block_top(float value) {
  return key_value(reduce_block(value != value ? ~0U : ordered_key(value), Max{}));
}

}  // namespace moesaic::cuda

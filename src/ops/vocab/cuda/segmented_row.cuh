// A row cut into segments, each of which a warp reads at once. Segment 0 has the columns before the first
// aligned vector, the last has those after the last vector, and the others have equally many vectors.
#pragma once

#include "ops/vocab/cuda/row_stream.cuh"
#include "ops/vocab/drivers.h"

namespace moesaic::gpu {

inline constexpr int kMaxSegments = 512;

// How the lanes of a warp share the vectors of a segment.
enum class LaneOrder : uint8_t { Interleaved, Consecutive };

template <class T>
class alignas(16) SegmentedRow {
 public:
  using Vector128 = typename RowStream<T>::Vector128;
  static constexpr int kWidth = RowStream<T>::kWidth;

  SegmentedRow() = default;
  __device__ __forceinline__ explicit SegmentedRow(const RowStream<T>& row)
      : row_(row.row),
        columns_(row.columns),
        lane_columns_(kInFlight * kWidth * (1 + row.vectors / ((kMaxSegments - 2) * kWarp * kInFlight))),
        vectors_{row.head, row.head + row.vectors * kWidth},
        segments_(2 + (row.vectors * kWidth + kWarp * lane_columns_ - 1) / (kWarp * lane_columns_)) {}

  __device__ __forceinline__ int segments() const { return segments_; }
  // Past the end, -inf.
  __device__ __forceinline__ float operator[](int column) const {
    return column < columns_ ? to_float(row_[column]) : -kInfinity;
  }

  // The columns of a lane in LaneOrder::Consecutive, which may reach past the segment's end.
  __device__ __forceinline__ ColumnRange columns_of(int segment, int lane) const {
    const int count = is_edge(segment) ? 1 : lane_columns_;
    const int begin = first_column(segment) + lane * count;
    return {begin, begin + count};
  }

  // Calls `visit(loaded, its first column)` equally often on every lane, with -inf in place of the logits
  // that the segment does not have.
  template <class Visit>
  __device__ __forceinline__ void for_each_vector(int segment, LaneOrder order, const Visit& visit) const {
    __builtin_assume(__isGlobal(row_));
    const bool interleaved = order == LaneOrder::Interleaved;
    const bool edge = is_edge(segment);
    const int step = interleaved ? kWarp * kWidth : kWidth;
    const int end = edge ? 0 : vectors_.end;
    int column = first_column(segment) + lane_id() * (edge ? 1 : interleaved ? kWidth : lane_columns_);
#pragma unroll 1
    for (int left = edge ? 1 : lane_columns_; left > 0;
         left -= kInFlight * kWidth, column += kInFlight * step) {
      Vector128 loaded[kInFlight];
#pragma unroll
      for (int j = 0; j < kInFlight; ++j) {
        loaded[j] = Vector128::generate([](int) { return -kInfinity; });
        if (column + j * step < end) loaded[j] = Vector128::load(row_ + (column + j * step));
      }
      if (edge && column < (segment == 0 ? vectors_.begin : columns_))
        loaded[0] = Vector128::generate([&](int i) { return i == 0 ? to_float(row_[column]) : -kInfinity; });
#pragma unroll
      for (int j = 0; j < kInFlight; ++j) visit(loaded[j], column + j * step);
    }
  }

 private:
  static constexpr int kInFlight = 5;

  __device__ __forceinline__ bool is_edge(int segment) const {
    return segment == 0 || segment >= segments_ - 1;
  }
  __device__ __forceinline__ int first_column(int segment) const {
    return segment == 0 ? 0 : min(vectors_.begin + (segment - 1) * kWarp * lane_columns_, vectors_.end);
  }

  const T* row_;
  int columns_;
  int lane_columns_;  // in a segment of vectors
  ColumnRange vectors_;
  int segments_;
};

}  // namespace moesaic::gpu

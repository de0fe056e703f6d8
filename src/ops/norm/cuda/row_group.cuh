// The threads that share a row. Thread t of n takes vectors t, t + n and so on. It holds the first few in
// registers, which is all of a row of up to 8192 values, and reads any others twice.
#pragma once

#include "cuda/reduce.cuh"
#include "cuda/vector.cuh"
#include "ops/norm/plan.h"
#include "ops/norm/problem.h"

namespace moesaic::gpu {

template <class T>
using NormVector = Vector<T, NormPlan::kVector>;

template <class T>
struct HeldVectors {
  NormVector<T> vectors[NormPlan::kHeldVectors];

  __device__ __forceinline__ const NormVector<T>& operator[](int j) const { return vectors[j]; }
};

template <bool kAligned>
class RowGroup {
 public:
  static constexpr int kMaxWarps = NormPlan::kMaxThreads / kWarp;

  __device__ __forceinline__ RowGroup(const NormPlan& plan, int64_t width)
      : threads_(plan.group_threads),
        index_(plan.group_of(threadIdx.x)),
        first_column_((threadIdx.x - index_ * threads_) * NormPlan::kVector),
        width_(width) {}

  // Within the block.
  __device__ __forceinline__ int index() const { return index_; }
  // Where this thread's vector j starts.
  __device__ __forceinline__ int column(int j) const {
    return first_column_ + j * threads_ * NormPlan::kVector;
  }

  // Zeros past the end of the row.
  template <class T>
  __device__ __forceinline__ NormVector<T> load(const T* row, int64_t column) const {
    return column < width_ ? load_vector<kAligned>(row + column, width_ - column) : NormVector<T>{};
  }
  template <class T>
  __device__ __forceinline__ HeldVectors<T> load_held(const T* row) const {
    HeldVectors<T> held;
#pragma unroll
    for (int j = 0; j < NormPlan::kHeldVectors; ++j) held.vectors[j] = load(row, column(j));
    return held;
  }
  template <class T>
  __device__ __forceinline__ void store(T* row, int64_t column, const NormVector<T>& vector) const {
    if (column < width_) store_vector<kAligned>(row + column, vector, width_ - column);
  }

  // Calls `visit(column)` for the vectors that are not held.
  template <class Visit>
  __device__ __forceinline__ void for_each_other(const Visit& visit) const {
#pragma unroll 1
    for (int64_t at = column(NormPlan::kHeldVectors); at < width_; at += threads_ * NormPlan::kVector)
      visit(at);
  }

  // The weight plus its offset.
  __device__ __forceinline__ NormVector<float> scale(const NormProblem& problem, int64_t column) const {
    return with_float_type(problem.weight_dtype, [&]<class W>(W) {
      return with_offset(problem, load(static_cast<const W*>(problem.weight), column));
    });
  }
  __device__ __forceinline__ HeldVectors<float> held_scales(const NormProblem& problem) const {
    return with_float_type(problem.weight_dtype, [&]<class W>(W) {
      const HeldVectors<W> weight = load_held(static_cast<const W*>(problem.weight));
      HeldVectors<float> scales;
#pragma unroll
      for (int j = 0; j < NormPlan::kHeldVectors; ++j) scales.vectors[j] = with_offset(problem, weight[j]);
      return scales;
    });
  }

  // Sums each value over the group. The whole block calls it, and may use the same shared `of_warp` again
  // only after another barrier.
  template <int kCount>
  __device__ __forceinline__ void sum(float (&values)[kCount], float (&of_warp)[kCount][kMaxWarps]) const {
#pragma unroll
    for (int distance = 1; distance < kWarp; distance *= 2) {
      if (distance >= threads_) break;
#pragma unroll
      for (float& value : values) value += __shfl_xor_sync(kAllLanes, value, distance);
    }
    if (threads_ <= kWarp) return;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (lane_id() == 0) of_warp[i][threadIdx.x / kWarp] = values[i];
    }
    __syncthreads();
    const int warps = threads_ / kWarp;
    const int warp = threadIdx.x % kMaxWarps;
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      values[i] = reduce_lanes<kMaxWarps>(warp < warps ? of_warp[i][index_ * warps + warp] : 0, Sum{});
  }

 private:
  template <class W>
  static __device__ __forceinline__ NormVector<float> with_offset(const NormProblem& problem,
                                                                  const NormVector<W>& weight) {
    return NormVector<float>::generate([&](int i) { return weight[i] + problem.weight_offset; });
  }

  int threads_;
  int index_;
  int first_column_;
  int64_t width_;
};

// Calls `body` with values of the types of x and y, and whether all rows are whole, aligned vectors.
template <class Body>
void with_norm_types(const NormProblem& problem, bool others_aligned, const Body& body) {
  const bool aligned = others_aligned && problem.x.aligned() && problem.width % NormPlan::kVector == 0;
  with_float_type_and_flag(problem.dtype, aligned, [&](auto x, auto is_aligned) {
    problem.y_dtype == problem.dtype ? body(x, x, is_aligned) : body(x, float{}, is_aligned);
  });
}

}  // namespace moesaic::gpu

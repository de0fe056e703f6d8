// Writes one token's layer input, through the norm if there is one. The warps that share the token take its
// slices of 256 columns in turn.
//
// The norm's sum of squares has the order that it has in the single pass, however many warps there are: lane
// s % 32 of some warp adds up the slices s, and a butterfly adds the 32 lanes. So a row of more than 32
// slices needs a number of warps that divides 32.
#pragma once

#include "ops/mhc/cuda/parameter.cuh"

namespace moesaic::gpu {

template <class Ops>
class LayerInputWriter {
 public:
  using T = typename Ops::T;

  __device__ __forceinline__ LayerInputWriter(const MhcShape& shape, int warp, int warps)
      : shape_(shape),
        warp_(warp),
        warps_(warps),
        last_slice_(warp + max((shape.hidden - 1) / kWidth - warp, 0) / warps * warps),
        holds_squares_(lane_id() % warps == warp) {}

  __device__ __forceinline__ int first_column() const { return column_of(warp_); }

  // `collapse(column)` gives 8 columns of the collapsed row. While they wait for the norm, a warp's last
  // slice stays in registers, and its others in `output`.
  //
  // All warps call `gather(holds, squares)` once, if there is a norm. In each lane position one of them
  // `holds` a sum, which all must get back.
  template <class Collapse, class Gather>
  __device__ __forceinline__ void write(const MhcNorm& norm, T* output, const Collapse& collapse,
                                        const Gather& gather) const {
    const int last_column = column_of(last_slice_);
    const bool has_last = last_column < shape_.hidden;
    ParameterVector last_weights;
    if (norm && has_last) last_weights = ParameterVector::load<Ops>(shape_, norm.weight, last_column);
    Vector<T> values = {};
    float squares = 0;
#pragma unroll 1
    for (int slice = warp_; slice <= last_slice_; slice += warps_) {
      const bool present = column_of(slice) < shape_.hidden;
      if (present) values = collapse(column_of(slice));
      if (present && (!norm || slice < last_slice_)) Ops::store(shape_, output, column_of(slice), values);
      if (!norm) continue;
      const float own = slice_squares(values, present);
      if (slice % kWarp == lane_id()) squares += own;
    }
    if (!norm) return;

    const float inverse = norm.factor(reduce_lanes(gather(holds_squares_, squares), Sum{}), shape_.hidden);
    const auto finish = [&](int column, const Vector<T>& unnormed, const ParameterVector& weights) {
      Ops::store(shape_, output, column, normalized(unnormed, inverse, weights.widened(norm.weight.dtype)));
    };
    if (has_last) finish(last_column, values, last_weights);
#pragma unroll 1
    for (int column = first_column(); column < last_column; column += warps_ * kWidth)
      finish(column, Ops::load(shape_, output, column),
             ParameterVector::load<Ops>(shape_, norm.weight, column));
  }

 private:
  static constexpr int kWidth = kWarp * 8;

  static __device__ __forceinline__ int column_of(int slice) { return slice * kWidth + lane_id() * 8; }

  const MhcShape& shape_;
  const int warp_;
  const int warps_;
  const int last_slice_;
  const bool holds_squares_;
};

}  // namespace moesaic::gpu

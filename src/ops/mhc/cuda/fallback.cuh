// What a block of the single pass does when its split-K group is not resident: it takes whole tiles alone. It
// loads fn anew for each slice of each tile and reads its tokens twice, so it is slow, but it gives the same
// bits.
#pragma once

#include "ops/mhc/cuda/reducer.cuh"

namespace moesaic::gpu {

template <class T, bool kMixes, int kRowTiles>
class FallbackBlock {
 public:
  __device__ __forceinline__ FallbackBlock(const MhcPreProblem& problem,
                                           TokenBuffer<T, kMixes> (&tile)[kTile], WarpSums& sums)
      : problem_(problem), tile_(tile), sums_(sums) {}

  __device__ __forceinline__ void run(const BlockSchedule& work) const {
    for (int i = work.slice; i < work.tiles; i += problem_.plan.slices) {
      const int64_t token = work.token(i, threadIdx.x / kWarp);
      const float sum = __shfl_sync(kAllLanes, project(token), LaneGates::sum_of_lane(problem_));
      if (token >= problem_.shape.tokens) continue;
      const LaneGates gates(problem_);
      collapse(token, gates.write(token, sum));
      __syncwarp();
      if (lane_id() == 0 && !problem_.gates.is_head()) gates.finish_comb(token);
      __syncwarp();
    }
  }

 private:
  using Ops = StreamOps<T, 4>;

  __device__ __forceinline__ float project(int64_t token) const {
    float parts[kSumParts] = {};
    for (int slice = 0; slice < problem_.plan.slices; ++slice) {
      Projector<T, kMixes, kRowTiles> projector(problem_, slice, 0);
      Sources<T, kMixes>(problem_, projector, token).fetch(tile_[projector.warp()]);
      cp_async_commit();
      cp_async_wait<0>();
      projector.mix_own(tile_, token);
      projector.load_weights();  // only now, or the whole kernel would spill registers
      const float sum = projector.project(tile_, sums_);
#pragma unroll
      for (int part = 0; part < kSumParts; ++part) parts[part] += part == slice % kSumParts ? sum : 0;
    }
    return add_parts([&](int part) { return parts[part]; });
  }

  __device__ __forceinline__ void collapse(int64_t token, float weight) const {
    const MhcShape& shape = problem_.shape;
    T* output = static_cast<T*>(problem_.layer_input) + token * shape.hidden;
    float weights[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) weights[j] = __shfl_sync(kAllLanes, weight, j);
    float squares = 0;
    for (int slice = 0; slice < problem_.plan.slices; ++slice) {
      const int column = slice * kSlice + lane_id() * 8;
      const bool present = column < shape.hidden;
      Vector<T> streams[4] = {};
      if (present)
        Ops::load_streams(shape, problem_.residual.at<T>(token, 0), problem_.residual.stride, column,
                          streams);
      const Vector<T> collapsed = Ops::collapse(shape, streams, weights);
      if (present) collapsed.store(output + column);
      const float own_squares = slice_squares(collapsed, present);
      if (slice == lane_id()) squares = own_squares;
    }
    const MhcNorm& norm = problem_.gates.norm;
    if (!norm) return;
    const float inverse = norm.factor(reduce_lanes(squares, Sum{}), shape.hidden);
    for (int column = lane_id() * 8; column < shape.hidden; column += kSlice)
      normalized(Vector<T>::load(output + column), inverse,
                 ParameterVector::load<Ops>(shape, norm.weight, column).widened(norm.weight.dtype))
          .store(output + column);
  }

  const MhcPreProblem& problem_;
  TokenBuffer<T, kMixes> (&tile_)[kTile];
  WarpSums& sums_;
};

}  // namespace moesaic::gpu

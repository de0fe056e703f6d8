// What a block of the single pass does when its split-K group is not resident: it takes whole tiles alone. It
// loads fn anew for each slice of each tile and reads its tokens twice, so it is slow, but it gives the same
// bits.
#pragma once

#include "ops/mhc/cuda/reducer.cuh"

namespace moesaic::gpu {

template <bool kMixes, int kRowTiles>
class FallbackBlock {
 public:
  __device__ __forceinline__ FallbackBlock(const MhcPreProblem& problem, TokenSlot<kMixes> (&tile)[kTile],
                                           WarpSums& sums)
      : problem_(problem), tile_(tile), sums_(sums) {}

  __device__ __forceinline__ void run(const WorkTile& work) const {
    const LaneGates gates(problem_);
    for (int i = work.slice; i < work.tiles; i += problem_.plan.slices) {
      const int64_t token = work.token(i, threadIdx.x / kWarp);
      const float sum = __shfl_sync(kAllLanes, project(token), LaneGates::sum_of_lane(problem_));
      if (token >= problem_.shape.tokens) continue;
      collapse(token, gates.write(token, sum));
      __syncwarp();
      if (lane_id() == 0 && !problem_.gates.is_head()) gates.finish_comb(token);
      __syncwarp();
    }
  }

 private:
  __device__ __forceinline__ float project(int64_t token) const {
    float parts[kSumParts] = {};
    for (int slice = 0; slice < problem_.plan.slices; ++slice) {
      Projector<kMixes, kRowTiles> projector(problem_, slice, 0);
      Sources<kMixes>(problem_, projector, token).fetch(tile_[projector.warp()]);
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
    BFloat16* output = static_cast<BFloat16*>(problem_.layer_input) + token * shape.hidden;
    float weights[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) weights[j] = __shfl_sync(kAllLanes, weight, j);
    float squares = 0;
    for (int slice = 0; slice < problem_.plan.slices; ++slice) {
      const int column = slice * kSlice + lane_id() * 8;
      const bool present = column < shape.hidden;
      Bf16x8 streams[4] = {};
      if (present)
        Bf16Ops::load_streams(shape, problem_.residual.at<BFloat16>(token, 0), problem_.residual.stride,
                              column, streams);
      const Bf16x8 collapsed = Bf16Ops::collapse(shape, streams, weights);
      if (present) collapsed.store(output + column);
      const float own_squares = slice_squares(collapsed, present);
      if (slice == lane_id()) squares = own_squares;
    }
    if (problem_.gates.norm_weight == nullptr) return;
    const float inverse = problem_.gates.inverse_norm(reduce_lanes(squares, Sum{}), shape.hidden);
    for (int column = lane_id() * 8; column < shape.hidden; column += kSlice)
      normalized(Bf16x8::load(output + column), inverse,
                 Vector<float>::load(problem_.gates.norm_weight + column))
          .store(output + column);
  }

  const MhcPreProblem& problem_;
  TokenSlot<kMixes> (&tile_)[kTile];
  WarpSums& sums_;
};

}  // namespace moesaic::gpu

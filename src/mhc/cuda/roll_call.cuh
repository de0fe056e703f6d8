// What keeps the single pass from hanging. A team works together only once all its blocks are known to be
// running. Another kernel may hold the multiprocessors that the last of them need, perhaps until this one has
// ended, so after a while the team gives up, and each block takes whole tokens alone.
#pragma once

#include "mhc/cuda/owner.cuh"

namespace moesaic::cuda {

// A team's word, zero at first, counts its blocks. One thread of each block asks, once.
class RollCall {
 public:
  __device__ __forceinline__ RollCall(const MhcPreTask& task, int team)
      : word_(task.rolls + team), blocks_(task.slices) {}

  // All blocks of a team get the same answer. If it is yes, they see what each wrote before its last barrier.
  __device__ __forceinline__ bool team_is_whole() const {
    __threadfence();
    atomicAdd(word_, 1U);
    for (int poll = 0;; ++poll) {
      const uint32_t seen = load_acquiring(word_);
      if (seen >= blocks_) return seen < kGaveUp;
      if (poll >= kMostPolls) atomicCAS(word_, seen, seen | kGaveUp);
    }
  }

 private:
  static constexpr uint32_t kGaveUp = 1U << 31;
  static constexpr int kMostPolls = 256;  // about 0.1 ms
  uint32_t* word_;
  uint32_t blocks_;
};

// A block's share of a team that gave up. It fetches the weights anew for each tile, and reads its tokens
// twice.
template <bool kMixes, int kGroups>
class LoneBlock {
 public:
  __device__ __forceinline__ LoneBlock(const MhcPreTask& task, TokenSlot<kMixes> (&tile)[kTile],
                                       WarpSums& sums)
      : task_(task), tile_(tile), sums_(sums) {}

  __device__ __forceinline__ void run(const Share& share) const {
    const LaneGates gates(task_);
    for (int i = share.slice; i < share.tiles; i += task_.slices) {
      const int64_t token = share.token(i, threadIdx.x / kWarp);
      const float sum = __shfl_sync(kAllLanes, project(token), LaneGates::sum_of_lane(task_));
      if (token >= task_.shape.tokens) continue;
      collapse(token, gates.write(token, sum));
      __syncwarp();
      if (lane_id() == 0 && !task_.gates.is_head()) gates.finish_comb(token);
      __syncwarp();
    }
  }

 private:
  __device__ __forceinline__ float project(int64_t token) const {
    float parts[kSumParts] = {};
    for (int slice = 0; slice < task_.slices; ++slice) {
      Projector<kMixes, kGroups> projector(task_, slice, 0);
      Sources<kMixes>(task_, projector, token).fetch(tile_[projector.warp()]);
      commit_copies();
      await_copies<0>();
      projector.mix_own(tile_, token);
      projector.load_weights();  // only now, or the whole kernel would spill registers
      const float sum = projector.project(tile_, sums_);
#pragma unroll
      for (int part = 0; part < kSumParts; ++part) parts[part] += part == slice % kSumParts ? sum : 0;
    }
    return add_parts([&](int part) { return parts[part]; });
  }

  __device__ __forceinline__ void collapse(int64_t token, float weight) const {
    const MhcShape& shape = task_.shape;
    BFloat16* output = static_cast<BFloat16*>(task_.layer_input) + token * shape.hidden;
    float weights[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) weights[j] = __shfl_sync(kAllLanes, weight, j);
    float squares = 0;
    for (int slice = 0; slice < task_.slices; ++slice) {
      const int column = slice * kSlice + lane_id() * 8;
      const bool present = column < shape.hidden;
      Piece streams[4] = {};
      if (present)
        TunedBuild::load_streams(shape, task_.residual.at<BFloat16>(token, 0), task_.residual.stride, column,
                                 streams);
      const Piece collapsed = TunedBuild::collapse(shape, streams, weights);
      if (present) collapsed.store(output + column);
      const float own_squares = slice_squares(collapsed, present);
      if (slice == lane_id()) squares = own_squares;
    }
    if (task_.gates.norm_weight == nullptr) return;
    const float inverse = task_.gates.inverse_norm(reduce_lanes(squares, Sum{}), shape.hidden);
    for (int column = lane_id() * 8; column < shape.hidden; column += kSlice)
      normalized(Piece::load(output + column), inverse, Vector<float>::load(task_.gates.norm_weight + column))
          .store(output + column);
  }

  const MhcPreTask& task_;
  TokenSlot<kMixes> (&tile_)[kTile];
  WarpSums& sums_;
};

}  // namespace moesaic::cuda

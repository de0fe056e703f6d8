// The reducer warps of the single pass. One adds up a token's slices, writes its coefficients, and replies to
// its split-K group with the collapse weights.
#pragma once

#include "ops/mhc/cuda/exchange.cuh"

namespace moesaic::gpu {

// From a token's sums to its coefficients, a row of fn to a lane.
class LaneGates {
 public:
  __device__ __forceinline__ explicit LaneGates(const MhcPreProblem& problem)
      : problem_(problem),
        gates_(problem.gates),
        scale_(load_float(gates_.scale.data, gates_.scale.dtype,
                          gates_.part_of(min(lane_id(), gates_.rows - 1)))),
        base_(load_float(gates_.base.data, gates_.base.dtype, min(lane_id(), gates_.rows - 1))) {}

  // Which of the projector's lanes has the sum that this one needs.
  static __device__ __forceinline__ int sum_of_lane(const MhcPreProblem& problem) {
    return lane_id() < problem.gates.rows ? lane_id() : kSquaresLane;
  }

  // Writes all coefficients, except that comb gets its logits until `finish_comb`. The first four lanes get
  // the collapse weights as their result.
  __device__ __forceinline__ float write(int64_t token, float sum) const {
    const int row = lane_id();
    const float logit =
        Gates::logit(sum, gates_.inverse_rms(__shfl_sync(kAllLanes, sum, kSquaresLane)), scale_, base_);
    const float pre = gates_.pre(logit);
    const float weight = gates_.given_pre != nullptr ? gates_.given_pre[token * 4 + row % 4] : pre;
    if (row < 4 && problem_.pre != nullptr) problem_.pre[token * 4 + row] = pre;
    if (row >= 4 && row < min(gates_.rows, 8)) problem_.post[token * 4 + row - 4] = Gates::post(logit);
    if (row >= 8 && row < gates_.rows) problem_.comb[token * 16 + row - 8] = logit;
    if (problem_.saved != nullptr && row <= gates_.rows)
      problem_.saved[token * gates_.sums_width() + row] = sum;
    return weight;
  }

  // Runs Sinkhorn on the calling lane.
  __device__ __forceinline__ void finish_comb(int64_t token) const {
    gates_.write_comb<4>(problem_.comb + token * 16, problem_.comb + token * 16);
  }

 private:
  const MhcPreProblem& problem_;
  const Gates& gates_;
  const float scale_;
  const float base_;
};

inline constexpr int kReducers = 2;  // in each block

// The group's tokens, numbered in the order of its tiles, are dealt out to its blocks' reducers in turn.
class ReducerWarp {
 public:
  __device__ __forceinline__ ReducerWarp(const MhcPreProblem& problem, const BlockSchedule& work, int index)
      : problem_(problem),
        work_(work),
        exchange_(problem, work.group),
        first_(work.slice + index * problem.plan.slices),
        step_(kReducers * problem.plan.slices) {}

  __device__ __forceinline__ void run() const {
    const LaneGates gates(problem_);
    for (int number = first_; token(number) < problem_.shape.tokens; number += step_) {
      const int tile = number / kTile;
      const int token_in_tile = number % kTile;
      const float weight = gates.write(token(number), add_slices(tile, token_in_tile));
      FlaggedWord::store_if(
          lane_id() < 4,
          exchange_.record(token_in_tile, 0) + exchange_.slot(tile) + ExchangeBuffer::kReplyWord + lane_id(),
          tile, weight);
    }
    if (problem_.gates.is_head()) return;
    // Sinkhorn is serial, so it runs after the loop, with a token in each lane.
    __syncwarp();
    for (int number = first_ + lane_id() * step_; token(number) < problem_.shape.tokens;
         number += kWarp * step_)
      gates.finish_comb(token(number));
  }

 private:
  __device__ __forceinline__ int64_t token(int number) const {
    return work_.token(number / kTile, number % kTile);
  }

  __device__ __forceinline__ float add_slices(int tile, int token_in_tile) const {
    const uint64_t* records =
        exchange_.record(token_in_tile, 0) + exchange_.slot(tile) + LaneGates::sum_of_lane(problem_);
    // Polling all slices costs bandwidth, so it starts only when this block's own has come.
    while (
        !FlaggedWord::load(exchange_.record(token_in_tile, work_.slice) + exchange_.slot(tile)).is_for(tile))
      __nanosleep(64);
    FlaggedWord words[kWarp];
    for (bool missing = true; missing;) {
#pragma unroll
      for (int s = 0; s < kWarp; ++s) {
        if (s < problem_.plan.slices && !words[s].is_for(tile))
          words[s] = FlaggedWord::load(records + s * kWarp);
      }
      missing = false;
#pragma unroll
      for (int s = 0; s < kWarp; ++s) missing |= s < problem_.plan.slices && !words[s].is_for(tile);
    }
    __syncwarp();
    float parts[kSumParts] = {};
#pragma unroll
    for (int s = 0; s < kWarp; ++s) parts[s % kSumParts] += words[s].value();
    return add_parts([&](int part) { return parts[part]; });
  }

  const MhcPreProblem& problem_;
  const BlockSchedule& work_;
  const ExchangeBuffer exchange_;
  const int first_;
  const int step_;
};

}  // namespace moesaic::gpu

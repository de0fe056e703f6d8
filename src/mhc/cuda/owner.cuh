// A warp of the single pass that adds up a token's slices, replies with its collapse weights and writes its
// coefficients.
#pragma once

#include "mhc/cuda/mail.cuh"

namespace moesaic::cuda {

// From a token's sums to its coefficients, a row of fn to a lane.
class LaneGates {
 public:
  __device__ __forceinline__ explicit LaneGates(const MhcPreTask& task)
      : task_(task),
        gates_(task.gates),
        scale_(gates_.scale[gates_.part_of(min(lane_id(), gates_.rows - 1))]),
        base_(gates_.base[min(lane_id(), gates_.rows - 1)]) {}

  // Which of the projector's lanes has the sum that this one needs.
  static __device__ __forceinline__ int sum_of_lane(const MhcPreTask& task) {
    return lane_id() < task.gates.rows ? lane_id() : kSquaresLane;
  }

  // Leaves comb's logits in its place. The first four lanes get the collapse weights.
  __device__ __forceinline__ float write(int64_t token, float sum) const {
    const int row = lane_id();
    const float logit =
        Gates::logit(sum, gates_.inverse_rms(__shfl_sync(kAllLanes, sum, kSquaresLane)), scale_, base_);
    const float pre = gates_.pre(logit);
    const float weight = gates_.given_pre != nullptr ? gates_.given_pre[token * 4 + row % 4] : pre;
    if (row < 4 && task_.pre != nullptr) task_.pre[token * 4 + row] = pre;
    if (row >= 4 && row < min(gates_.rows, 8)) task_.post[token * 4 + row - 4] = Gates::post(logit);
    if (row >= 8 && row < gates_.rows) task_.comb[token * 16 + row - 8] = logit;
    if (task_.saved != nullptr && row <= gates_.rows) task_.saved[token * gates_.sums_width() + row] = sum;
    return weight;
  }

  // On one lane.
  __device__ __forceinline__ void finish_comb(int64_t token) const {
    gates_.write_comb<4>(task_.comb + token * 16, task_.comb + token * 16);
  }

 private:
  const MhcPreTask& task_;
  const Gates& gates_;
  const float scale_;
  const float base_;
};

inline constexpr int kOwners = 2;  // in each block

// The team's tokens, numbered in the order of its tiles, go round its blocks and their owners.
class Owner {
 public:
  __device__ __forceinline__ Owner(const MhcPreTask& task, const Share& share, int index)
      : task_(task),
        share_(share),
        mail_(task, share.team),
        first_(share.slice + index * task.slices),
        step_(kOwners * task.slices) {}

  __device__ __forceinline__ void run() const {
    const LaneGates gates(task_);
    for (int number = first_; token(number) < task_.shape.tokens; number += step_) {
      const int tile = number / kTile;
      const int place = number % kTile;
      const float weight = gates.write(token(number), add_slices(tile, place));
      Letter::send_if(lane_id() < 4, mail_.record(place, 0) + mail_.box(tile) + Mail::kReplyWord + lane_id(),
                      tile, weight);
    }
    if (task_.gates.is_head()) return;
    // Sinkhorn is serial, so it waits until each lane has a token.
    __syncwarp();
    for (int number = first_ + lane_id() * step_; token(number) < task_.shape.tokens; number += kWarp * step_)
      gates.finish_comb(token(number));
  }

 private:
  __device__ __forceinline__ int64_t token(int number) const {
    return share_.token(number / kTile, number % kTile);
  }

  __device__ __forceinline__ float add_slices(int tile, int place) const {
    const uint64_t* boxes = mail_.record(place, 0) + mail_.box(tile) + LaneGates::sum_of_lane(task_);
    // Polling all slices costs bandwidth, so it starts only when this block's own has come.
    while (!Letter::peek(mail_.record(place, share_.slice) + mail_.box(tile)).is_for(tile)) __nanosleep(64);
    Letter letters[kWarp];
    for (bool missing = true; missing;) {
#pragma unroll
      for (int s = 0; s < kWarp; ++s) {
        if (s < task_.slices && !letters[s].is_for(tile)) letters[s] = Letter::peek(boxes + s * kWarp);
      }
      missing = false;
#pragma unroll
      for (int s = 0; s < kWarp; ++s) missing |= s < task_.slices && !letters[s].is_for(tile);
    }
    __syncwarp();
    float parts[kSumParts] = {};
#pragma unroll
    for (int s = 0; s < kWarp; ++s) parts[s % kSumParts] += letters[s].value();
    return add_parts([&](int part) { return parts[part]; });
  }

  const MhcPreTask& task_;
  const Share& share_;
  const Mail mail_;
  const int first_;
  const int step_;
};

}  // namespace moesaic::cuda

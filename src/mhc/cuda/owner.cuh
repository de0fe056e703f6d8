// A warp of the single pass that adds up a token's slices, replies with its collapse weights and writes its
// coefficients.
#pragma once

#include "mhc/cuda/mail.cuh"

namespace moesaic::cuda {

inline constexpr int kOwners = 2;  // in each block

// The team's tokens, numbered in the order of its tiles, go round its blocks and their owners.
class Owner {
 public:
  __device__ __forceinline__ Owner(const MhcPreTask& task, const Share& share, int index)
      : task_(task),
        gates_(task.gates),
        share_(share),
        mail_(task, share.team),
        first_(share.slice + index * task.slices),
        step_(kOwners * task.slices) {}

  __device__ __forceinline__ void run() const {
    const int row = min(lane_id(), gates_.rows - 1);
    const float scale = gates_.scale[gates_.part_of(row)];
    const float base = gates_.base[row];
    for (int number = first_; token(number) < task_.shape.tokens; number += step_) {
      const float sum = add_slices(number / kTile, number % kTile);
      const float inverse_rms = gates_.inverse_rms(__shfl_sync(kAllLanes, sum, kSquaresLane));
      answer(number, sum, Gates::logit(sum, inverse_rms, scale, base));
    }
    if (gates_.is_head()) return;
    // Sinkhorn is serial, so it waits until each lane has a token. Its logits are where its result goes.
    __syncwarp();
    for (int number = first_ + lane_id() * step_; token(number) < task_.shape.tokens;
         number += kWarp * step_) {
      float* comb = task_.comb + token(number) * 16;
      gates_.write_comb<4>(comb, comb);
    }
  }

 private:
  __device__ __forceinline__ int64_t token(int number) const {
    return share_.token(number / kTile, number % kTile);
  }

  __device__ __forceinline__ float add_slices(int tile, int place) const {
    const uint64_t* boxes =
        mail_.record(place, 0) + mail_.box(tile) + (lane_id() < gates_.rows ? lane_id() : kSquaresLane);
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

  __device__ __forceinline__ void answer(int number, float sum, float logit) const {
    const int64_t token = this->token(number);
    const int row = lane_id();
    if (row < 4) {
      const float pre = gates_.pre(logit);
      Letter::send_if(true,
                      mail_.record(number % kTile, 0) + mail_.box(number / kTile) + Mail::kReplyWord + row,
                      number / kTile, gates_.given_pre != nullptr ? gates_.given_pre[token * 4 + row] : pre);
      if (task_.pre != nullptr) task_.pre[token * 4 + row] = pre;
    } else if (row < gates_.rows) {
      if (row < 8) task_.post[token * 4 + row - 4] = Gates::post(logit);
      if (row >= 8) task_.comb[token * 16 + row - 8] = logit;
    }
    if (task_.saved != nullptr && row <= gates_.rows) task_.saved[token * gates_.sums_width() + row] = sum;
  }

  const MhcPreTask& task_;
  const Gates& gates_;
  const Share& share_;
  const Mail mail_;
  const int first_;
  const int step_;
};

}  // namespace moesaic::cuda

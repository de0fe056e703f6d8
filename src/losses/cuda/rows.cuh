// How a block walks a chunk of rows, forward and backward.
#pragma once

#include "cuda/expert_row.cuh"
#include "cuda/launch.cuh"
#include "losses/tasks.h"

namespace moesaic::cuda {

inline constexpr int kLossThreads = 256;

// The options that the loop over rows tests.
struct RowOptions {
  DType dtype;
  int experts;
  Score score;
  bool z;
  bool whole;  // see ExpertTeam::is_whole

  template <class Team, class Known>
  static __device__ __forceinline__ RowOptions of(const LossInputs& inputs, bool whole) {
    if constexpr (Known::kKnown) return {Known::kDType, Team::kCapacity, Score::Softmax, false, true};
    return {inputs.dtype, inputs.experts, inputs.score, inputs.z, whole};
  }
};

// Calls `body(token, weight, logits)` for the chunk's rows, a team to a row. A masked row is not read and
// comes as zeros with weight 0; so do the tokens past the chunk's end that keep a warp's shuffles whole.
template <class Team, class Body>
__device__ __forceinline__ void for_each_row(const LossInputs& inputs, const LossChunk& chunk,
                                             const RowOptions& options, const Body& body) {
  constexpr int kTeams = kLossThreads / Team::kLanes;
  constexpr int kAhead = 3 * kTeams;  // rows on their way to L2, which is all that hides memory's latency
  struct alignas(16) Entry {
    const char* row;
    float weight;
  };
  // Addressing and the mask cost a thread per row here, instead of a team per row below.
  __shared__ Entry entries[kLossThreads];
  const int share = min(Team::first(), options.experts - 1) * size_of(options.dtype);
  for (int64_t first = chunk.begin; first < chunk.end; first += kLossThreads) {
    const int rows = static_cast<int>(min(chunk.end - first, int64_t{kLossThreads}));
    const int64_t own = first + min(static_cast<int>(threadIdx.x), rows - 1);
    __syncthreads();
    entries[threadIdx.x] = {chunk.layer.logits.at(own),
                            threadIdx.x < rows ? inputs.mask.number_or(own, 1.F) : 0};
    __syncthreads();
    const int team = Team::kLanes == kWarp ? warp_id() : threadIdx.x / Team::kLanes;
    for (int r = team + kTeams; r < min(team + kAhead, rows); r += kTeams)
      prefetch_to_l2(entries[r].row + share);
    for (int r = team;
         r < (rows + kWarp / Team::kLanes - 1) / (kWarp / Team::kLanes) * (kWarp / Team::kLanes);
         r += kTeams) {
      if (r + kAhead < rows) prefetch_to_l2(entries[r + kAhead].row + share);
      const Entry entry = entries[r];
      typename Team::Floats logits = {};
      if (entry.weight != 0)
        Team::load_logits(entry.row, options.dtype, options.experts, options.whole, logits);
      body(first + r, entry.weight, logits);
    }
  }
}

// Calls `body(team, known, whole)` to pick a kernel's build.
template <class Body>
void with_loss_build(const LossInputs& inputs, bool output_aligned, const Body& body) {
  with_expert_team(inputs.experts, [&](auto team) {
    using Team = decltype(team);
    bool whole = output_aligned;
    for (int i = 0; i < inputs.layer_count; ++i)
      whole &= Team::is_whole(inputs.layers[i].logits, inputs.dtype, inputs.experts);
    if constexpr (kHasUsualBuild<Team>) {
      const bool usual =
          whole && inputs.experts == Team::kCapacity && inputs.score == Score::Softmax && !inputs.z;
      if (usual && inputs.dtype == DType::BFloat16) return body(team, UsualRows<DType::BFloat16>{}, whole);
    }
    body(team, AnyRows{}, whole);
  });
}

}  // namespace moesaic::cuda

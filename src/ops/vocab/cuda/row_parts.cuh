// When rows are few, the blocks of a cluster each read a part of one for HistogramFilter, and pool what they
// found through each other's shared memory. All then know the coarse histogram, and so choose the same
// windows. Only the first block gets the list, and goes on.
#pragma once

#include "cuda/ptx/cluster.cuh"
#include "ops/vocab/cuda/worker_memory.cuh"

namespace moesaic::gpu {

template <class T>
__device__ __forceinline__ RowStream<T> own_part(const RowStream<T>& row) {
  const int parts = token_state().parts;
  const int share = (row.columns / row.kWidth / parts + 1) * row.kWidth;
  const int first = min(block_in_cluster() * share, row.columns);
  return {row.row + first, min(share, row.columns - first)};
}

// Adds up the blocks' coarse histograms, and returns the largest of their `top`s. Each block sums a share of
// the bins, with a lane to each block's counts, and writes the sums back over all of those.
__device__ __forceinline__ float pool_counts(float top) {
  TokenState& state = token_state();
  const int parts = state.parts;
  const int part = threadIdx.x % parts;
  if (threadIdx.x == 0) state.part_top = top;
  cluster_sync();
  const float other_top = *in_cluster_block(&state.part_top, part);
  if (constexpr int kVectors = kCoarseBins / 4; threadIdx.x < kVectors) {
    static_assert(kVectors <= LogProbsPlan::kThreads);
    auto* vectors = reinterpret_cast<uint4*>(block_memory<ListlessMemory>().coarse);
    uint4& counts = *in_cluster_block(vectors + (block_in_cluster() * kVectors + threadIdx.x) / parts, part);
    const auto sum = [&](uint32_t count) { return reduce_lanes(count, Sum{}, parts); };
    const uint4 own = counts;
    counts = {sum(own.x), sum(own.y), sum(own.z), sum(own.w)};
  }
  top = reduce_lanes(other_top, MaxKeepingNaN{}, parts);
  cluster_sync();
  return top;
}

// Appends the others' lists to the first block's, if all fit, and adds their masses to its windows.
template <int kListCapacity>
__device__ __forceinline__ void pool_lists() {
  TokenState& state = token_state();
  auto& memory = block_memory<WorkerMemory<kListCapacity>>();
  const int parts = state.parts;
  cluster_sync();
  if (block_in_cluster() != 0) return cluster_sync();
  const TokenState* other = in_cluster_block(&state, lane_id() % parts);
  const auto sum_of = [&](auto value) { return warp_sum(lane_id() < parts ? value : 0); };
  const uint32_t listed = other->listed;
  const uint32_t total = sum_of(listed);
  const uint64_t above = sum_of(other->windows.mass_above);
  const uint64_t inside = sum_of(other->windows.mass_inside);
  const uint64_t between = sum_of(other->windows.mass_between);

  const int part = warp_id() % parts;
  const uint32_t first = sum_of(lane_id() < part ? listed : 0);
  const uint32_t count = part > 0 && total <= kListCapacity ? __shfl_sync(kAllLanes, listed, part) : 0;
  const auto* from = in_cluster_block(&memory, part);
#pragma unroll 4
  for (uint32_t i = warp_id() / parts * kWarp + lane_id(); i < count; i += blockDim.x / parts) {
    memory.keys[first + i] = from->keys[i];
    memory.counts_or_columns[first + i] = from->counts_or_columns[i];
  }
  cluster_sync();
  BlockSteps::on_leader([&] {
    state.listed = total;
    state.windows.mass_above = above;
    state.windows.mass_inside = inside;
    state.windows.mass_between = between;
  });
}

}  // namespace moesaic::gpu

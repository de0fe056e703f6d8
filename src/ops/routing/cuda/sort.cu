// plan_dispatch: a stable counting sort, with a block for each chunk of the picks.
//
// `count_kernel` makes a histogram of each chunk. In `place_kernel`, every block adds those up for itself,
// which gives it the first row of its chunk for each expert. It then takes its picks in rounds, one to a
// thread. A pick's row is that first row, plus the picks of its expert in earlier warps, plus those in
// earlier lanes. With a single chunk, `place_kernel` counts too.
//
// All warps have the same role. SortMemory gives the layout of shared memory.
#include "cuda/reduce.cuh"
#include "cuda/runtime/launch.cuh"
#include "cuda/runtime/spread.cuh"
#include "ops/routing/dispatch_problem.h"

namespace moesaic {
namespace {

using namespace gpu;

template <int kWarps>
struct SortMemory {
  static constexpr int kWords = kWarps / 8;

  uint2* of_warps;    // [experts, kWords]: a byte for each warp, with its picks of that expert in this round
  int32_t* totals;    // [experts]
  int32_t* next_row;  // [experts]: first the picks in earlier chunks, then the row of the next pick

  __device__ explicit SortMemory(int experts) {
    extern __shared__ uint2 memory[];
    for (int i = threadIdx.x; i < experts * (kWords + 1); i += blockDim.x) memory[i] = {};
    of_warps = memory;
    totals = reinterpret_cast<int32_t*>(memory + experts * kWords);
    next_row = totals + experts;
    __syncthreads();
  }

  __device__ uint8_t& of_own_warp(int expert) const {
    return reinterpret_cast<uint8_t*>(of_warps)[expert * kWarps + threadIdx.x / kWarp];
  }

  __device__ uint32_t in_earlier_warps(int expert) const {
    const int warp = threadIdx.x / kWarp;
    // A byte of 1 for each of four warps that comes before this one.
    const auto earlier = [&](int first) {
      return __funnelshift_lc(0x01010101U, 0, 8 * max(warp - first, 0));
    };
    uint32_t count = 0;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      const uint2 word = of_warps[expert * kWords + i];
      count = __dp4a(word.x, earlier(8 * i), __dp4a(word.y, earlier(8 * i + 4), count));
    }
    return count;
  }
};

struct Chunk {
  int64_t begin;
  int64_t end;

  __device__ explicit Chunk(const SortProblem& problem)
      : begin(blockIdx.x * problem.plan.chunk_size),
        end(min(begin + problem.plan.chunk_size, problem.pick_count)) {}

  // The expert of this thread's pick in the round that starts at `first`.
  __device__ int expert(const SortProblem& problem, int64_t first) const {
    return first + threadIdx.x < end ? problem.expert_of(first + threadIdx.x) : -1;
  }
};

__device__ void count_chunk(const SortProblem& problem, int first_expert, int32_t* histogram) {
  const Chunk chunk(problem);
  if (first_expert >= 0) atomicAdd(histogram + first_expert, 1);
#pragma unroll 4
  for (int64_t first = chunk.begin + blockDim.x; first < chunk.end; first += blockDim.x) {
    if (const int expert = chunk.expert(problem, first); expert >= 0) atomicAdd(histogram + expert, 1);
  }
}

__global__ void __launch_bounds__(kMaxThreads) count_kernel(const __grid_constant__ SortProblem problem) {
  __shared__ int32_t histogram[kMaxExperts];
  for (int e = threadIdx.x; e < problem.experts; e += blockDim.x) histogram[e] = 0;
  __syncthreads();
  pdl_trigger_and_wait();
  const Chunk chunk(problem);
  count_chunk(problem, chunk.expert(problem, chunk.begin), histogram);
  __syncthreads();
  for (int e = threadIdx.x; e < problem.experts; e += blockDim.x)
    problem.chunk_counts[blockIdx.x * problem.experts + e] = histogram[e];
}

// With fewer experts than threads, several threads share each expert's column.
__device__ void add_up_chunks(const SortProblem& problem, int32_t* totals, int32_t* before) {
  constexpr int kBatch = 16;  // loads in flight
  const int parts = max(static_cast<int>(blockDim.x) / problem.experts, 1);
  for (int i = threadIdx.x; i < parts * problem.experts; i += blockDim.x) {
    const int e = i % problem.experts;
    int32_t total = 0;
    int32_t earlier = 0;
    for (int first = i / problem.experts; first < gridDim.x; first += kBatch * parts) {
      int32_t counts[kBatch];
#pragma unroll
      for (int j = 0; j < kBatch; ++j) {
        // Repeating the last chunk instead would queue all blocks' loads at a few lines of L2.
        const int chunk = first + j * parts;
        counts[j] = chunk < gridDim.x ? __ldcg(problem.chunk_counts + chunk * problem.experts + e) : 0;
      }
#pragma unroll
      for (int j = 0; j < kBatch; ++j) {
        total += counts[j];
        earlier += first + j * parts < blockIdx.x ? counts[j] : 0;
      }
    }
    atomicAdd(totals + e, total);
    atomicAdd(before + e, earlier);
  }
}

// Adds each expert's offset to `next_row`, and returns the end of the last expert's rows.
__device__ int32_t scan_experts(const SortProblem& problem, const int32_t* totals, int32_t* next_row) {
  const auto align = static_cast<uint32_t>(problem.align);
  int32_t start = 0;
  for (int first = 0; first < problem.experts; first += blockDim.x) {
    const int e = first + threadIdx.x;
    const uint32_t count = e < problem.experts ? totals[e] : 0;
    const auto padded = static_cast<int32_t>(align == 1 ? count : (count + align - 1) / align * align);
    const auto rows = block_exclusive_sum(padded);
    if (e < problem.experts) next_row[e] += start + rows.before;
    if (e < problem.experts && blockIdx.x == 0) {
      problem.counts[e] = count;
      problem.offsets[e] = start + rows.before;
    }
    start += rows.total;
  }
  if (global_thread() == 0) problem.offsets[problem.experts] = start;
  return start;
}

// After the last chunk, each expert's next row is the first of its padding.
__device__ void mark_padding(const SortProblem& problem, const int32_t* next_row) {
  const auto align = static_cast<uint32_t>(problem.align);
  for (int e = threadIdx.x / kWarp; e < problem.experts; e += blockDim.x / kWarp) {
    const uint32_t end = (next_row[e] + align - 1) / align * align;
    for (uint32_t row = next_row[e] + lane_id(); row < end; row += kWarp) problem.picks[row] = -1;
  }
}

// The lanes whose pick has this expert, by a vote on each bit. __match_any_sync takes a step for each
// distinct value, and a token's experts are all distinct.
__device__ uint32_t lanes_of_expert(int expert, int experts) {
  uint32_t lanes = __ballot_sync(kAllLanes, expert >= 0);
#pragma unroll
  for (int bit = 1; bit < kMaxExperts; bit *= 2) {
    if (bit >= experts) break;
    const bool set = (expert & bit) != 0;
    lanes &= __ballot_sync(kAllLanes, set) ^ (set ? 0 : ~0U);
  }
  return lanes;
}

template <int kWarps>
__global__ void __launch_bounds__(kWarps* kWarp) place_kernel(const __grid_constant__ SortProblem problem) {
  const SortMemory<kWarps> memory(problem.experts);
  const Chunk chunk(problem);
  pdl_trigger_and_wait();
  int expert = chunk.expert(problem, chunk.begin);
  gridDim.x == 1 ? count_chunk(problem, expert, memory.totals)
                 : add_up_chunks(problem, memory.totals, memory.next_row);
  __syncthreads();
  const int32_t used_rows = scan_experts(problem, memory.totals, memory.next_row);
  for (int64_t row = used_rows + global_thread(); row < problem.rows; row += int64_t{gridDim.x} * blockDim.x)
    problem.picks[row] = -1;

  for (int64_t first = chunk.begin; first < chunk.end; first += blockDim.x) {
    const int64_t pick = first + threadIdx.x;
    const int following = chunk.expert(problem, first + blockDim.x);
    const uint32_t peers = lanes_of_expert(expert, problem.experts);
    const int in_earlier_lanes = __popc(peers & ((1U << lane_id()) - 1));
    const bool leads = expert >= 0 && in_earlier_lanes == 0;
    __syncwarp();
    if (leads) memory.of_own_warp(expert) = __popc(peers);
    __syncthreads();
    int32_t slot = expert;
    if (expert >= 0) {
      slot = memory.next_row[expert] + memory.in_earlier_warps(expert) + in_earlier_lanes;
      problem.picks[slot] = static_cast<int32_t>(pick);
    }
    if (pick < chunk.end) problem.slots[pick] = slot;
    __syncthreads();
    if (leads) {
      memory.of_own_warp(expert) = 0;
      atomicAdd(memory.next_row + expert, __popc(peers));
    }
    expert = following;
  }
  if (problem.align == 1 || blockIdx.x != gridDim.x - 1) return;
  __syncthreads();
  mark_padding(problem, memory.next_row);
}

template <int kWarps>
void place(const Context& context, const SortProblem& problem) {
  size_t bytes = SortPlan::shared_bytes(kWarps, problem.experts);
  if (problem.plan.chunks > 1) bytes = larger(bytes, shared_bytes_to_run_alone(context));
  launch(context, place_kernel<kWarps>, {problem.plan.chunks, kWarps * kWarp, bytes}, problem);
}

}  // namespace

template <>
void SortProblem::run<Backend::Cuda>(const Context& context) const {
  if (plan.chunks > 1) launch(context, count_kernel, {plan.chunks, plan.warps * kWarp}, *this);
  plan.warps == SortPlan::kManyWarps ? place<SortPlan::kManyWarps>(context, *this)
                                     : place<SortPlan::kFewWarps>(context, *this);
}

}  // namespace moesaic

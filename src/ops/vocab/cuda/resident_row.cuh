// What the kernels with no filter share, to read the logits only once.
//
// Masses are integers relative to the row's best logit, so their sum needs a second pass. Between the two,
// the row stays on chip: a cluster of blocks shares it, and each thread holds its vectors in registers and,
// beyond those, in shared memory. The integers are those of the other kernels, so the results have the same
// bits.
//
// From Hopper on, each block prefetches a later one's logits to L2, so that memory stays busy while it sums.
// With few rows it prefetches its own, while the kernel before ends.
#pragma once

#include <cuda_pipeline_primitives.h>

#include "cuda/ptx/cluster.cuh"
#include "cuda/runtime/launch.cuh"
#include "cuda/runtime/spread.cuh"
#include "ops/vocab/cuda/mass_accumulator.cuh"
#include "ops/vocab/cuda/row_stream.cuh"
#include "ops/vocab/problem.h"

namespace moesaic::gpu {

// The threads that hold a run of a row's vectors together, and their number among those of the block.
struct HeldByBlock {
  static __device__ __forceinline__ unsigned threads() { return blockDim.x; }
  static __device__ __forceinline__ unsigned thread() { return threadIdx.x; }
  static __device__ __forceinline__ unsigned group() { return 0; }
};
struct HeldByWarp {
  static __device__ __forceinline__ unsigned threads() { return kWarp; }
  static __device__ __forceinline__ unsigned thread() { return lane_id(); }
  static __device__ __forceinline__ unsigned group() { return threadIdx.x / kWarp; }
};

// A thread's share of one part of a row, which is cut into parts of `share` vectors. The first part has the
// columns outside the vectors too. Constructing it starts all the loads.
template <class T, class Holder>
class ResidentLogits {
 public:
  using Vector128 = typename RowStream<T>::Vector128;

  __device__ __forceinline__ ResidentLogits(const RowStream<T>& row, int part, int share) {
    vectors_ = min(share, row.vectors - part * share);
    first_slot_ = Holder::group() * (share - kRegisterVectors * Holder::threads());
    const Vector128* first = reinterpret_cast<const Vector128*>(row.row + row.head) + part * share;
#pragma unroll
    for (int j = 0; j < kRegisterVectors; ++j) {
      if (index(j) < vectors_) registers_[j] = row.vector(part * share + index(j));
    }
    for (int i = index(kRegisterVectors); i < vectors_; i += Holder::threads())
      __pipeline_memcpy_async(shared(i), first + i, sizeof(uint4));
    __pipeline_commit();
    if (part == 0) row.for_each_leftover([&](int column) { leftover_ = row.row[column]; });
  }

  // This thread's logit from outside the vectors, or -inf.
  __device__ __forceinline__ float leftover() const { return to_float(leftover_); }

  // Waits for the loads. Returns NaN if there is one.
  __device__ __forceinline__ float largest() const {
    __pipeline_wait_prior(0);
    float top = leftover();
    for_each_vector(
        [&](const Vector128& vector) { top = MaxKeepingNaN{}(top, RowStream<T>::largest_in(vector)); });
    return top;
  }

  template <bool kWithEntropy>
  __device__ __forceinline__ MassSums sums(Tempering tempering) const {
    MassAccumulator mass;
    MassAccumulator entropy_sum;
    const auto add = [&](float logit) {
      // Only the entropy needs a finite exponent.
      const float exponent =
          kWithEntropy ? tempering.exponent(logit) : (logit - tempering.top) * tempering.rate;
      const float relative = Math<float>::exp2(exponent);
      mass.add(relative);
      if (kWithEntropy) entropy_sum.add(relative * -exponent);
    };
    for_each_vector([&](const Vector128& vector) {
#pragma unroll
      for (int i = 0; i < RowStream<T>::kWidth; ++i) add(vector[i]);
    });
    add(leftover());
    return {mass.total(), entropy_sum.total()};
  }

 private:
  static constexpr int kRegisterVectors = LogProbsPlan::kRegisterVectors;

  static __device__ __forceinline__ int index(int j) { return j * Holder::threads() + Holder::thread(); }
  __device__ __forceinline__ uint4* shared(int i) const {
    extern __shared__ uint4 beyond_registers[];
    return beyond_registers + (first_slot_ + i - kRegisterVectors * Holder::threads());
  }

  template <class Visit>
  __device__ __forceinline__ void for_each_vector(const Visit& visit) const {
#pragma unroll
    for (int j = 0; j < kRegisterVectors; ++j) {
      if (index(j) < vectors_) visit(registers_[j]);
    }
#pragma unroll 2
    for (int i = index(kRegisterVectors); i < vectors_; i += Holder::threads())
      visit(Vector128::load(reinterpret_cast<const T*>(shared(i))));
  }

  int vectors_;     // in the part
  int first_slot_;  // of the part, in shared memory
  Vector128 registers_[kRegisterVectors];
  T leftover_ = from_float<T>(-kInfinity);  // widening it at once would hold up the loads after it
};

// Gathers kWords words from each warp of a cluster, in shared memory.
template <int kWords>
class WarpGather {
 public:
  // One thread of a receiving block calls it, before the cluster's barrier.
  __device__ __forceinline__ void prepare(int parts) { barrier_.expect(kWords * warps(parts)); }

  // The whole block calls it, with words on which each warp agrees. They go to the first `receivers` blocks.
  __device__ __forceinline__ void send(const uint64_t (&words)[kWords], int part, int parts, int receivers) {
    const int warp = warps(part) + threadIdx.x / kWarp;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      if (parts > 1 && lane_id() < receivers) barrier_.store(lane_id(), &slots_[i][warp], words[i]);
      if (parts == 1 && lane_id() == 0) slots_[i][warp] = words[i];
    }
    if (parts == 1) __syncthreads();
  }

  // Waits for all warps, and returns this lane's share of their words `i`, combined by `op`.
  template <class Op>
  __device__ __forceinline__ uint64_t receive(int i, int parts, Op op) {
    if (parts > 1) barrier_.wait();
    uint64_t word = 0;
#pragma unroll 1
    for (int warp = lane_id(); warp < warps(parts); warp += kWarp) word = op(word, slots_[i][warp]);
    return word;
  }

  // After `receive`.
  __device__ __forceinline__ uint64_t word_of(int warp, int i) const { return slots_[i][warp]; }

  static __device__ __forceinline__ int warps(int blocks) { return blocks * (blockDim.x / kWarp); }

 private:
  ClusterMbarrier barrier_;
  uint64_t slots_[kWords][LogProbsPlan::kMaxCluster * kMaxThreads / kWarp];
};

// Every thread of the cluster gets the largest of their `own`, or NaN if one has that.
__device__ __forceinline__ float cluster_top(WarpGather<1>& tops, float own, int part, int parts) {
  tops.send({reduce_lanes(key_keeping_nan(own), Max{})}, part, parts, parts);
  return key_value(reduce_lanes(static_cast<uint32_t>(tops.receive(0, parts, Max{})), Max{}));
}

// What the host works out once, in place of every warp.
struct RowSplit {
  int parts;
  int share;       // vectors to a part
  float rate;      // see Tempering
  bool few_rows;   // whether each block has a multiprocessor to itself
  int rows_ahead;  // of the row that a block prefetches, or 0 for none
};

// One thread calls it.
template <class T>
__device__ __forceinline__ void prefetch_part(const Vocabulary& vocabulary, int64_t token, int part,
                                              int share) {
#if __CUDA_ARCH__ >= 900
  const RowStream<T> row(vocabulary.logits.at<T>(token), vocabulary.columns);
  const int vectors = min(share, row.vectors - part * share);
  const uint4* first = reinterpret_cast<const uint4*>(row.row + row.head) + part * share;
  if (vectors > 0) asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(first), "r"(16 * vectors));
#endif
}

inline RowSplit split_of(const LogProbsProblem& problem, const LogProbsPlan& plan, const DeviceInfo& device) {
  // Further ahead, rows leave L2 before their turn. Less than a block for each multiprocessor comes too late.
  constexpr int kVectorsAhead = (10 << 20) / sizeof(uint4);
  const int blocks_ahead = kVectorsAhead / larger(plan.vectors, 1);
  return {.parts = plan.cluster,
          .share = plan.vectors,
          .rate = Tempering::rate_of(problem.temperature.scalar),
          .few_rows = plan.few_rows,
          .rows_ahead = blocks_ahead >= device.multiprocessors ? blocks_ahead / plan.cluster : 0};
}

inline Launch resident_launch(const Context& context, const Vocabulary& vocabulary, const LogProbsPlan& plan,
                              const RowSplit& split) {
  const size_t bytes =
      larger(plan.shared_vectors() * sizeof(uint4), split.few_rows ? shared_bytes_to_run_alone(context) : 0);
  return {vocabulary.tokens * plan.cluster, plan.threads, bytes, plan.cluster};
}

}  // namespace moesaic::gpu

// The worker and the shared memory of the kernels that have a token's whole row.
#pragma once

#include "cuda/runtime/launch.cuh"
#include "ops/vocab/cuda/value_histogram.cuh"
#include "ops/vocab/cuda/worker.cuh"

namespace moesaic::gpu {

static_assert(LogProbsPlan::kThreads % kIndexStride == 0);

// Its list is within what the value histogram takes anyway.
template <class T>
using OneRankWorker = BlockWorker<T, 6144>;

inline Launch one_rank_launch(const Vocabulary& vocabulary, const LogProbsPlan& plan) {
  constexpr size_t kWorkerBytes = kSharedBytesWith<OneRankWorker<float>::Memory>;
  static_assert(kWorkerBytes <= kSharedBytesWith<HistogramMemory>,
                "the worker takes over from the histogram");
  const bool counts = plan.kernel == LogProbsPlan::Kernel::Histogram;
  return {vocabulary.tokens * plan.cluster, plan.threads,
          counts ? kSharedBytesWith<HistogramMemory> : kWorkerBytes, plan.cluster};
}

}  // namespace moesaic::gpu

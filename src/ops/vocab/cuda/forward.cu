// Log-probs on one rank, a block per token. ops/vocab/pass.h has the algorithm.
//
// A call with no filter has a kernel of its own (unfiltered.cu). Otherwise bfloat16 rows are read once, into
// a histogram with a bin for each value (value_histogram.cuh). Other dtypes, replayed sets, and the rows that
// the histogram leaves in doubt take the general search (worker.cuh). When rows are few, a cluster of blocks
// shares each, and its first block finishes.
//
// All warps have the same role. Dynamic shared memory holds the TokenState and then either the histogram or
// the general search's WorkerMemory.
#include "cuda/ptx/memory.cuh"
#include "cuda/runtime/launch.cuh"
#include "ops/vocab/cuda/one_rank.cuh"
#include "ops/vocab/cuda/unfiltered.h"

namespace moesaic {
namespace {

using namespace gpu;

constexpr int kThreads = LogProbsPlan::kThreads;

template <class T>
__device__ __forceinline__ void run_worker(const LogProbsProblem& problem, int64_t token, bool settled,
                                           int parts) {
  OneRankWorker<T> worker;
  start_token(problem, token);
  worker.on_leader([&] {
    if (!settled) worker.selection.begin(problem, token);
  });
  if (!settled) worker.select_in_parts(parts);
  if (block_in_cluster() == 0) finish_on_one_rank(worker, problem, token);
}

template <class T>
__global__ void __launch_bounds__(kMaxThreads, 1)
    general_kernel(const __grid_constant__ LogProbsProblem problem) {
  pdl_trigger_and_wait();
  run_worker<T>(problem, cluster_index(), false, blocks_in_cluster());
}

template <int kBlockThreads>
__global__ void __launch_bounds__(kBlockThreads, kMaxThreads / kBlockThreads)
    histogram_kernel(const __grid_constant__ LogProbsProblem problem, int parts) {
  DeviceSelection& selection = token_state().selection;
  const Vocabulary& vocabulary = problem.vocabulary;
  const int64_t token = blockIdx.x / parts;
  const int part = blockIdx.x % parts;
  ValueHistogram<kBlockThreads> histogram(problem, selection, block_memory<HistogramMemory>());
  histogram.clear();
  if (parts > 1) cluster_arrive();
  if (threadIdx.x == 0) prefetch_to_l2(vocabulary.targets.rows.at(token));
  pdl_trigger_and_wait();

  const int64_t target = vocabulary.targets.index(token);
  const RowStream<BFloat16> row(vocabulary.logits.at<BFloat16>(token),
                                target == problem.ignore_index ? 0 : vocabulary.columns);
  if (parts == 1) row.prefetch_start();
  const bool leads = part == 0 && threadIdx.x == kBlockThreads - 1;  // the last thread has the fewest vectors
  const BFloat16 target_logit = leads && target >= 0 && target < row.columns ? row.row[target] : BFloat16{};
  __syncthreads();
  if (leads) selection.begin(problem, token);
  histogram.merge(histogram.count(row, part, parts), part, parts);
  if (part != 0) return;
  if (leads && selection.is_live()) selection.set_max(histogram.top(), to_float(target_logit));
  histogram.find_occupied_groups();
  __syncthreads();

  const bool settled = !selection.is_live() || histogram.select(token_state().words);
  if (settled && !selection.needs_ties_before()) {
    if (threadIdx.x == 0) selection.finish(problem, token, 0);
    return;
  }
  run_worker<BFloat16>(problem, token, settled, 1);
}

}  // namespace

template <>
void LogProbsProblem::run<Backend::Cuda>(const Context& context) const {
  const LogProbsPlan plan = plan_log_probs(*this, device_info(context));
  if (plan.kernel == LogProbsPlan::Kernel::Unfiltered) return launch_unfiltered(context, *this, plan);
  const Launch shape = one_rank_launch(vocabulary, plan);
  if (plan.kernel == LogProbsPlan::Kernel::Histogram) {
    return launch(context,
                  plan.threads == kMaxThreads ? histogram_kernel<kMaxThreads> : histogram_kernel<kThreads>,
                  shape, *this, plan.cluster);
  }
  with_float_type(vocabulary.format.dtype,
                  [&](auto type) { launch(context, general_kernel<decltype(type)>, shape, *this); });
}

}  // namespace moesaic

// Log-probs with no filter, in one read of the logits (resident_row.cuh).
//
// All warps have the same role. Each sends its maximum to every block of the cluster, and its sums to the
// first, whose first warp finishes the token. Dynamic shared memory holds the logits, and a thread reads only
// what it copied there itself.
#include "ops/vocab/cuda/unfiltered.h"

#include "ops/vocab/cuda/resident_row.cuh"
#include "ops/vocab/selection.h"

namespace moesaic {
namespace {

using namespace gpu;

template <class T, bool kWithEntropy>
__global__ void __launch_bounds__(kMaxThreads)
    unfiltered_kernel(const __grid_constant__ LogProbsProblem problem, const RowSplit split) {
  __shared__ WarpGather<1> tops;
  __shared__ WarpGather<kWithEntropy ? 2 : 1> totals;
  const Vocabulary& vocabulary = problem.vocabulary;
  const int parts = split.parts;
  const int64_t token = cluster_index();
  const int part = block_in_cluster();
  const bool leads = part == 0 && threadIdx.x == 0;
  const T* first_logit = vocabulary.logits.at<T>(token);
  const void* target_address = vocabulary.targets.rows.at(token);
  if (threadIdx.x == 0) prefetch_to_l2(target_address);
  if (parts > 1) {
    if (threadIdx.x == 0) tops.prepare(parts);
    if (leads) totals.prepare(parts);
    cluster_arrive_relaxed();
  }
  const bool prefetches = threadIdx.x == blockDim.x - 1;
  if (prefetches && split.few_rows) prefetch_part<T>(vocabulary, token, part, split.share);
  pdl_trigger_and_wait();

  const int64_t target = load_index(target_address, vocabulary.targets.dtype, 0);
  const RowStream<T> row(first_logit, target == problem.ignore_index ? 0 : vocabulary.columns);
  const ResidentLogits<T, HeldByBlock> logits(row, part, split.share);
  const T target_logit = leads && target >= 0 && target < row.columns ? row.row[target] : T{};
  const int64_t later = token + split.rows_ahead;
  if (prefetches && later > token && later < vocabulary.tokens &&
      vocabulary.targets.index(later) != problem.ignore_index)
    prefetch_part<T>(vocabulary, later, part, split.share);
  if (parts > 1) cluster_wait();

  const float top = cluster_top(tops, logits.largest(), part, parts);
  MassSums sums = logits.template sums<kWithEntropy>({top, split.rate});
  if constexpr (kWithEntropy) {
    totals.send({warp_sum(sums.mass), warp_sum(sums.entropy_sum)}, part, parts, 1);
  } else {
    totals.send({warp_sum(sums.mass)}, part, parts, 1);
  }
  if (part != 0 || threadIdx.x >= kWarp) return;

  Selection<Math<float>> selection;
  selection.begin(problem, target, {.temperature = problem.temperature.scalar});
  if (selection.is_live()) selection.set_max(top, to_float(target_logit));
  sums.mass = warp_sum(totals.receive(0, parts, Sum{}));
  if constexpr (kWithEntropy) sums.entropy_sum = warp_sum(totals.receive(1, parts, Sum{}));
  selection.set_total(sums, sums);
  if (leads) selection.finish(problem, token, 0);
}

}  // namespace

void launch_unfiltered(const Context& context, const LogProbsProblem& problem, const LogProbsPlan& plan) {
  const Vocabulary& vocabulary = problem.vocabulary;
  const RowSplit split = split_of(problem, plan, device_info(context));
  const Launch shape = resident_launch(context, vocabulary, plan, split);
  with_float_type_and_flag(vocabulary.format.dtype, problem.with_entropy, [&](auto type, auto with_spread) {
    launch(context, unfiltered_kernel<decltype(type), with_spread()>, shape, problem, split);
  });
}

}  // namespace moesaic

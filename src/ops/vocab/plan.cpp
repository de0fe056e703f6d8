#include "ops/vocab/plan.h"

#include "ops/vocab/problem.h"

namespace moesaic {
namespace {

// As many blocks to a row as it takes to occupy the GPU, while each still has enough to count.
int cluster_for(const Vocabulary& vocabulary, const gpu::DeviceInfo& device) {
  constexpr int kMinColumns = 8192;
  for (int blocks = LogProbsPlan::kMaxCluster; blocks > 1 && device.clusters; blocks /= 2) {
    // Clusters of more than two cannot be laid out on all multiprocessors.
    const int room = blocks == 2 ? device.multiprocessors : device.multiprocessors * 3 / 4;
    if (vocabulary.tokens * blocks <= room && vocabulary.columns >= blocks * kMinColumns) return blocks;
  }
  return 1;
}

}  // namespace

// Counting each 16-bit value pays once a row is much longer than the scan of the counts.
CpuListPlan plan_cpu_lists(const Vocabulary& vocabulary) {
  const bool counts_values =
      vocabulary.format.bits() == 16 && vocabulary.columns >= CpuListPlan::kShortKeys / 8;
  return {counts_values, round_up(counts_values ? CpuListPlan::kShortKeys : vocabulary.columns, 16) + 16};
}

LogProbsPlan plan_log_probs(const Vocabulary& vocabulary, const gpu::DeviceInfo& device) {
  if (vocabulary.format.dtype != DType::BFloat16 || vocabulary.replays)
    return {false, 1, LogProbsPlan::kThreads};
  const int cluster = cluster_for(vocabulary, device);
  // Two blocks hide each other's serial steps. One that has a multiprocessor to itself takes all its threads.
  const bool alone = vocabulary.tokens * cluster <= device.multiprocessors ||
                     device.shared_bytes < 2 * 4 * LogProbsPlan::kHistogramBins;
  return {true, cluster, alone ? 2 * LogProbsPlan::kThreads : LogProbsPlan::kThreads};
}

std::vector<Pass> plan_sharded_passes(const LogProbsProblem& problem, bool saves) {
  const Vocabulary& vocabulary = problem.vocabulary;
  const bool filters = !vocabulary.replays;
  const bool may_be_greedy = problem.temperature.per_token || problem.temperature.scalar == 0;
  const bool top_k = filters && (problem.top_k.per_token || problem.top_k.scalar >= 1 || may_be_greedy);
  const bool top_p = filters && (problem.top_p.per_token || problem.top_p.scalar < 1);
  const bool min_p = filters && (problem.min_p.per_token || problem.min_p.scalar > 0);
  const bool row_mass = problem.order == FilterOrder::Joint && top_k && top_p;
  const bool small_k = problem.top_k.scalar >= 1 && problem.top_k.scalar <= kMaxGatheredKeys;
  std::vector<Pass> passes;
  if (small_k && !vocabulary.full_entropy && !row_mass) {
    passes.push_back({Pass::LocalTopK});
  } else {
    const PassPlan plan{vocabulary.format.bits(), top_k, top_p,
                        problem.top_p.scalar >= 1 || min_p || problem.with_entropy, row_mass};
    for (Pass pass; pass.kind != Pass::Done; pass = pass.next(plan)) passes.push_back(pass);
  }
  const bool may_split =
      (top_p && vocabulary.ties != FilterTies::All) || (top_k && vocabulary.ties == FilterTies::Lowest);
  if (saves && may_split) passes.push_back({Pass::Ties});
  passes.push_back({Pass::Done});
  return passes;
}

}  // namespace moesaic

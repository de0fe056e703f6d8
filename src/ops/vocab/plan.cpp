#include "ops/vocab/plan.h"

#include <bit>
#include <optional>

#include "ops/vocab/problem.h"

namespace moesaic {
namespace {

// Clusters of more than two blocks cannot be laid out on all multiprocessors.
int room_for_any_clusters(const gpu::DeviceInfo& device) { return device.multiprocessors * 3 / 4; }

// Whether each block gets a multiprocessor.
bool has_room_for(int64_t clusters, int blocks, const gpu::DeviceInfo& device) {
  return clusters * blocks <= (blocks == 2 ? device.multiprocessors : room_for_any_clusters(device));
}

// As many blocks to a row as it takes to occupy the GPU, while each still has enough to count.
int cluster_for(const Vocabulary& vocabulary, const gpu::DeviceInfo& device) {
  constexpr int kMinColumns = 8192;
  for (int blocks = LogProbsPlan::kMaxCluster; blocks > 1 && device.clusters; blocks /= 2) {
    if (has_room_for(vocabulary.tokens, blocks, device) && vocabulary.columns >= blocks * kMinColumns)
      return blocks;
  }
  return 1;
}

// A temperature for each token could be 0, which is a filter.
bool has_no_filter(const LogProbsProblem& problem) {
  const bool per_token = problem.top_k.per_token || problem.top_p.per_token || problem.min_p.per_token ||
                         problem.temperature.per_token;
  return !per_token && !problem.vocabulary.replays && problem.top_k.scalar < 1 && problem.top_p.scalar >= 1 &&
         problem.min_p.scalar == 0 && problem.temperature.scalar > 0;
}

int vectors_of(const Vocabulary& vocabulary) {
  return vocabulary.columns * size_of(vocabulary.format.dtype) / 16;
}

// Few rows are spread over the GPU, a block to a multiprocessor and a few vectors to a thread.
std::optional<LogProbsPlan> split_few_rows(const Vocabulary& vocabulary, const gpu::DeviceInfo& device) {
  constexpr int kMinVectors = 512;
  constexpr unsigned kMaxThreads = 640;  // more warps cost more instructions than they hide latency
  for (int blocks = LogProbsPlan::kMaxCluster; blocks > 1 && device.clusters; --blocks) {
    const auto vectors = static_cast<unsigned>(ceil_div(vectors_of(vocabulary), blocks));
    if (!has_room_for(vocabulary.tokens, blocks, device) || vectors < kMinVectors) continue;
    const auto threads = static_cast<int>(smaller(std::bit_floor(vectors / 3), kMaxThreads));
    return LogProbsPlan{LogProbsPlan::Kernel::Unfiltered, blocks, threads, static_cast<int>(vectors)};
  }
  return {};
}

// Four blocks of this many vectors fit a multiprocessor of an H100, so that some load while the others sum.
constexpr int kMaxOverlappingVectors = 4800;

LogProbsPlan split_many_rows(const Vocabulary& vocabulary, const gpu::DeviceInfo& device) {
  constexpr int kBestVectors = 3900;
  int64_t blocks = ceil_div(vectors_of(vocabulary), kBestVectors);
  // A grid of a few waves ends sooner with smaller blocks.
  if (blocks > 1 && vocabulary.tokens * blocks <= int64_t{12} * device.multiprocessors) blocks *= 2;
  blocks = clamped<int64_t>(blocks, 1, device.clusters ? LogProbsPlan::kMaxCluster : 1);
  const auto vectors = static_cast<unsigned>(ceil_div(vectors_of(vocabulary), blocks));
  const unsigned threads = vectors > kMaxOverlappingVectors
                               ? 512
                               : clamped(std::bit_ceil(vectors / LogProbsPlan::kRegisterVectors), 32U, 256U);
  return {LogProbsPlan::Kernel::Unfiltered, static_cast<int>(blocks), static_cast<int>(threads),
          static_cast<int>(vectors)};
}

// The histogram reads a row once too. It costs more for each row, but less for each logit than the sums of
// the entropy, or than blocks too large to overlap.
bool prefers_histogram(const LogProbsProblem& problem, const gpu::DeviceInfo& device) {
  constexpr int kMaxVectorsWithEntropy = 8192;
  const int most = kMaxOverlappingVectors * (device.clusters ? LogProbsPlan::kMaxCluster : 1);
  return problem.vocabulary.format.dtype == DType::BFloat16 &&
         vectors_of(problem.vocabulary) >
             (problem.with_entropy ? smaller(most, kMaxVectorsWithEntropy) : most);
}

bool fits(const LogProbsPlan& plan, const gpu::DeviceInfo& device) {
  constexpr int kStaticSharedBytes = 8 << 10;
  return 16 * plan.shared_vectors() + kStaticSharedBytes <= device.shared_bytes;
}

std::optional<LogProbsPlan> plan_unfiltered(const LogProbsProblem& problem, const gpu::DeviceInfo& device) {
  if (!has_no_filter(problem) || prefers_histogram(problem, device)) return {};
  std::optional<LogProbsPlan> plan = split_few_rows(problem.vocabulary, device);
  if (!plan || !fits(*plan, device)) plan = split_many_rows(problem.vocabulary, device);
  if (!fits(*plan, device)) return {};
  plan->few_rows = problem.vocabulary.tokens * plan->cluster <= room_for_any_clusters(device);
  return plan;
}

// Of the two kernels that search for thresholds.
LogProbsPlan plan_search(const Vocabulary& vocabulary, const gpu::DeviceInfo& device) {
  const int cluster = vocabulary.replays ? 1 : cluster_for(vocabulary, device);
  const bool counts = vocabulary.format.dtype == DType::BFloat16 && !vocabulary.replays;
  // Two blocks hide each other's serial steps. One that has a multiprocessor to itself takes all its threads.
  const bool alone = vocabulary.tokens * cluster <= device.multiprocessors ||
                     device.shared_bytes < 2 * 4 * LogProbsPlan::kHistogramBins;
  return {counts ? LogProbsPlan::Kernel::Histogram : LogProbsPlan::Kernel::General, cluster,
          alone ? 2 * LogProbsPlan::kThreads : LogProbsPlan::kThreads};
}

}  // namespace

// The histogram takes a third of the time of an exponential for each logit, plus a fixed time for its bins
// and for the values that occur, of which float16 has several times more.
CpuListPlan plan_cpu_lists(const Vocabulary& vocabulary) {
  constexpr int64_t kBins = CpuListPlan::kShortKeys;
  const int columns = vocabulary.columns;
  const bool counts_values = vocabulary.format.bits() == 16 && columns >= kBins / 8;
  const bool bfloat16 = vocabulary.format.dtype == DType::BFloat16;
  return {.counts_values = counts_values,
          .counts_for_sums = counts_values && columns >= (bfloat16 ? kBins : 8 * kBins),
          .narrows_top_p = columns >= 512,
          .small_top_k = smaller(columns / 256, bfloat16 ? 256 : 512),
          .capacity = round_up(counts_values ? kBins : columns + 1, 16) + 16};
}

LogProbsPlan plan_log_probs(const LogProbsProblem& problem, const gpu::DeviceInfo& device) {
  if (const auto plan = plan_unfiltered(problem, device)) return *plan;
  return plan_search(problem.vocabulary, device);
}

LogProbsPlan plan_sample(const SampleProblem& problem, const gpu::DeviceInfo& device) {
  if (auto plan = plan_unfiltered(problem.filter, device); plan && problem.max_kept == 0) {
    plan->vectors = static_cast<int>(round_up(larger(plan->vectors, 1), plan->threads));
    if (fits(*plan, device)) return *plan;
  }
  return plan_search(problem.filter.vocabulary, device);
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

// Log-probs on one rank: a block per token, or for few bfloat16 rows a cluster.
#include "cuda/launch.cuh"
#include "log_probs/cuda/value_histogram.cuh"

namespace moesaic {
namespace {

using namespace cuda;

constexpr int kThreads = 512;
constexpr int kListCapacity = 6144;  // fills what the value histogram takes anyway
using Histogram = ValueHistogram<kThreads>;

template <class T>
__global__ void __launch_bounds__(kThreads, 2) general_kernel(const __grid_constant__ LogProbsTask task) {
  __shared__ DeviceSelection selection;
  __shared__ uint64_t words[kMostSweepWords];
  __shared__ alignas(16) WorkerMemory<kListCapacity> memory;
  await_inputs();
  BlockWorker<T, kListCapacity> worker(task, blockIdx.x, selection, words, memory);
  worker.lead([&] { selection.begin(task, blockIdx.x); });
  if (selection.is_live()) worker.select();
  finish_on_one_rank(worker, task, blockIdx.x);
}

__global__ void __launch_bounds__(kThreads, 2)
    histogram_kernel(const __grid_constant__ LogProbsTask task, int parts) {
  __shared__ DeviceSelection selection;
  __shared__ uint64_t words[kMostSweepWords];
  __shared__ union {
    Histogram::Memory histogram;
    WorkerMemory<kListCapacity> worker;
  } memory;
  const Vocabulary& vocabulary = task.vocabulary;
  const int64_t token = blockIdx.x / parts;
  const int part = blockIdx.x % parts;
  Histogram histogram(task, selection, memory.histogram);
  histogram.clear();
  await_inputs();

  const int64_t target = vocabulary.targets.index(token);
  const RowStream<BFloat16> row(vocabulary.logits.at<BFloat16>(token),
                                target == task.ignore_index ? 0 : vocabulary.columns);
  const bool leads = part == 0 && threadIdx.x == kThreads - 1;  // the last thread has the fewest vectors
  const BFloat16 target_logit = leads && target >= 0 && target < row.columns ? row.row[target] : BFloat16{};
  __syncthreads();
  float top = histogram.count(row, part, parts);
  if (leads) selection.begin(task, token);
  top = block_top(top);
  if (parts > 1) top = histogram.merge_cluster(top, part, parts);
  if (part != 0) return;
  if (leads && selection.is_live()) selection.set_extent(top, to_float(target_logit));
  __syncthreads();

  const bool settled = !selection.is_live() || histogram.select(words);
  if (settled && !selection.needs_ties_before()) {
    if (threadIdx.x == 0) selection.finish(task, token, 0);
    return;
  }
  BlockWorker<BFloat16, kListCapacity> worker(task, token, selection, words, memory.worker);
  if (!settled) {
    worker.lead([&] { selection.begin(task, token); });
    worker.select();
  }
  finish_on_one_rank(worker, task, token);
}

// Blocks per row: as many as it takes to occupy the GPU, while each still has enough to count.
int parts_for(const Context& context, const Vocabulary& vocabulary) {
  constexpr int kFewestColumns = 8192;
  const DeviceInfo& device = device_info(context);
  int parts = 1;
  while (device.hopper_code && parts < Histogram::kMostParts &&
         vocabulary.tokens * parts <= device.multiprocessors * 3 / 4 &&
         vocabulary.columns >= 2 * parts * kFewestColumns) {
    parts *= 2;
  }
  return parts;
}

}  // namespace

template <>
void LogProbsTask::run<Backend::Cuda>(const Context& context) const {
  if (vocabulary.format.dtype == DType::BFloat16 && !vocabulary.replays) {
    const int parts = parts_for(context, vocabulary);
    return launch(context, histogram_kernel,
                  {.blocks = vocabulary.tokens * parts, .threads = kThreads, .cluster = parts}, *this, parts);
  }
  with_float_type(vocabulary.format.dtype, [&](auto type) {
    launch(context, general_kernel<decltype(type)>, {vocabulary.tokens, kThreads}, *this);
  });
}

}  // namespace moesaic

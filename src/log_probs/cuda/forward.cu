// Log-probs on one rank: a block per token, or for few bfloat16 rows a cluster.
#include "cuda/launch.cuh"
#include "log_probs/cuda/value_histogram.cuh"
#include "log_probs/cuda/worker.cuh"

namespace moesaic {
namespace {

using namespace cuda;

constexpr int kThreads = 512;
static_assert(kThreads % kPeakRun == 0);
constexpr int kListCapacity = 6144;  // fills what the value histogram takes anyway

using Memory = WorkerMemory<kListCapacity>;
union EitherMemory {
  HistogramMemory histogram;
  Memory worker;
};

template <class T>
__device__ __forceinline__ void run_worker(const LogProbsTask& task, int64_t token, bool settled) {
  BlockWorker<T, kListCapacity> worker;
  start_token(task, token);
  worker.lead([&] {
    if (!settled) worker.selection.begin(task, token);
  });
  if (!settled && worker.selection.is_live()) worker.select();
  finish_on_one_rank(worker, task, token);
}

template <class T>
__global__ void __launch_bounds__(kThreads, 2) general_kernel(const __grid_constant__ LogProbsTask task) {
  await_inputs();
  run_worker<T>(task, blockIdx.x, false);
}

template <int kBlockThreads>
__global__ void __launch_bounds__(kBlockThreads, kMostThreads / kBlockThreads)
    histogram_kernel(const __grid_constant__ LogProbsTask task, int parts) {
  DeviceSelection& selection = token_state().selection;
  const Vocabulary& vocabulary = task.vocabulary;
  const int64_t token = blockIdx.x / parts;
  const int part = blockIdx.x % parts;
  ValueHistogram<kBlockThreads> histogram(task, selection, block_memory<HistogramMemory>());
  histogram.clear();
  if (threadIdx.x == 0) prefetch_to_l2(vocabulary.targets.rows.at(token));
  await_inputs();

  const int64_t target = vocabulary.targets.index(token);
  const RowStream<BFloat16> row(vocabulary.logits.at<BFloat16>(token),
                                target == task.ignore_index ? 0 : vocabulary.columns);
  const bool leads = part == 0 && threadIdx.x == kBlockThreads - 1;  // the last thread has the fewest vectors
  const BFloat16 target_logit = leads && target >= 0 && target < row.columns ? row.row[target] : BFloat16{};
  __syncthreads();
  if (leads) selection.begin(task, token);
  float top = histogram.count(row, part, parts);
  top = block_top(top);
  if (parts > 1) top = histogram.merge_cluster(top, part, parts);
  if (part != 0) return;
  if (leads && selection.is_live()) selection.set_extent(top, to_float(target_logit));
  __syncthreads();

  const bool settled = !selection.is_live() || histogram.select(token_state().words);
  if (settled && !selection.needs_ties_before()) {
    if (threadIdx.x == 0) selection.finish(task, token, 0);
    return;
  }
  run_worker<BFloat16>(task, token, settled);
}

// Blocks per row: as many as it takes to occupy the GPU, while each still has enough to count.
int parts_for(const DeviceInfo& device, const Vocabulary& vocabulary) {
  constexpr int kFewestColumns = 8192;
  for (int parts = HistogramMemory::kMostParts; parts > 1 && device.hopper_code; parts /= 2) {
    // Clusters of more than two cannot be laid out on all multiprocessors.
    const int room = parts == 2 ? device.multiprocessors : device.multiprocessors * 3 / 4;
    if (vocabulary.tokens * parts <= room && vocabulary.columns >= parts * kFewestColumns) return parts;
  }
  return 1;
}

void launch_histogram(const Context& context, const LogProbsTask& task) {
  const DeviceInfo& device = device_info(context);
  const int parts = parts_for(device, task.vocabulary);
  const int64_t blocks = task.vocabulary.tokens * parts;
  // Two blocks hide each other's serial steps. One that has a multiprocessor to itself takes all its threads.
  const bool alone = blocks <= device.multiprocessors;
  launch(context, alone ? histogram_kernel<kMostThreads> : histogram_kernel<kThreads>,
         {blocks, alone ? kMostThreads : kThreads, kSharedBytesWith<EitherMemory>, parts}, task, parts);
}

}  // namespace

template <>
void LogProbsTask::run<Backend::Cuda>(const Context& context) const {
  if (vocabulary.format.dtype == DType::BFloat16 && !vocabulary.replays)
    return launch_histogram(context, *this);
  with_float_type(vocabulary.format.dtype, [&](auto type) {
    launch(context, general_kernel<decltype(type)>, {vocabulary.tokens, kThreads, kSharedBytesWith<Memory>},
           *this);
  });
}

}  // namespace moesaic

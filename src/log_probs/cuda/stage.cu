// One stage of log-probs over a sharded vocabulary: a block per token.
#include "cuda/launch.cuh"
#include "log_probs/cuda/worker.cuh"
#include "log_probs/stages.h"

namespace moesaic {
namespace {

using namespace cuda;

// Shards are narrow, so small blocks, many at a time, hide the serial steps between sweeps.
constexpr int kThreads = 128;
static_assert(kThreads % kPeakRun == 0);
constexpr int kListCapacity = 1024;

template <class T>
__global__ void __launch_bounds__(kThreads, 8) stage_kernel(const __grid_constant__ StageTask task) {
  // Every other stage goes backwards, and so starts with the rows that the one before left in L2.
  const int64_t index = task.index % 2 == 0 ? blockIdx.x : gridDim.x - 1 - blockIdx.x;
  start_token(task.call, task.first_token + index);
  await_inputs();
  BlockWorker<T, kListCapacity> worker;
  Stage(worker, task, index).run();
}

}  // namespace

template <>
void StageTask::run<Backend::Cuda>(const Context& context) const {
  // Only a stage that reads logits lists them. The others get more blocks from the room that this saves.
  const bool reads_logits = produced.kind != Sweep::Ties && produced.kind != Sweep::Done;
  const Launch with_list{tokens, kThreads, kSharedBytesWith<WorkerMemory<kListCapacity>>};
  const Launch without_list{tokens, kWarp, kSharedBytesWith<ListlessMemory>};
  with_float_type(call.vocabulary.format.dtype, [&](auto type) {
    launch(context, stage_kernel<decltype(type)>, reads_logits ? with_list : without_list, *this);
  });
}

}  // namespace moesaic

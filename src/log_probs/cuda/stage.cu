// One stage of log-probs over a sharded vocabulary: a block per token.
#include "cuda/launch.cuh"
#include "log_probs/cuda/worker.cuh"

namespace moesaic {
namespace {

using namespace cuda;

// Shards are narrow, so small blocks, many at a time, hide the serial steps between sweeps.
constexpr int kThreads = 128;
constexpr int kListCapacity = 1024;

template <class T>
__global__ void __launch_bounds__(kThreads, 8) stage_kernel(const __grid_constant__ StageTask task) {
  __shared__ DeviceSelection selection;
  __shared__ uint64_t words[kMostSweepWords];
  __shared__ alignas(16) WorkerMemory<kListCapacity> memory;
  await_inputs();
  BlockWorker<T, kListCapacity> worker(task.call, task.first_token + blockIdx.x, selection, words, memory);
  Stage(worker, task, blockIdx.x).run();
}

}  // namespace

template <>
void StageTask::run<Backend::Cuda>(const Context& context) const {
  const bool reads_logits = produced.kind < Sweep::Ties;
  with_float_type(call.vocabulary.format.dtype, [&](auto type) {
    launch(context, stage_kernel<decltype(type)>, {tokens, reads_logits ? kThreads : kWarp}, *this);
  });
}

}  // namespace moesaic

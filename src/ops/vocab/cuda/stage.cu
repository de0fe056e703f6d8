// One stage of log-probs over a sharded vocabulary: a block per token, which runs the steps of
// ops/vocab/stages.h as the Worker of worker.cuh. Dynamic shared memory holds the TokenState and the
// WorkerMemory.
#include "cuda/runtime/launch.cuh"
#include "ops/vocab/cuda/worker.cuh"
#include "ops/vocab/stages.h"

namespace moesaic {
namespace {

using namespace gpu;

// Shards are narrow, so small blocks, many at a time, hide the serial steps between passes.
constexpr int kThreads = 128;
static_assert(kThreads % kIndexStride == 0);
constexpr int kListCapacity = 512;
static_assert(kMaxGatheredKeys <= kListCapacity / 2, "a shard's best keys must be listed as Listed::KeptSet");

template <class T>
__global__ void __launch_bounds__(kThreads, 8) stage_kernel(const __grid_constant__ StageProblem problem) {
  // Every other stage goes backwards, and so starts with the rows that the one before left in L2.
  const int64_t index = problem.index % 2 == 0 ? blockIdx.x : gridDim.x - 1 - blockIdx.x;
  start_token(problem.call, problem.first_token + index);
  pdl_trigger_and_wait();
  BlockWorker<T, kListCapacity> worker;
  Stage(worker, problem, index).run();
}

}  // namespace

template <>
void StageProblem::run<Backend::Cuda>(const Context& context) const {
  // Only a stage that reads logits lists them. The others get more blocks from the room that this saves.
  const bool reads_logits = produced.kind != Pass::Ties && produced.kind != Pass::Done;
  const Launch with_list{tokens, kThreads, kSharedBytesWith<WorkerMemory<kListCapacity>>};
  const Launch without_list{tokens, kWarp, kSharedBytesWith<ListlessMemory>};
  with_float_type(call.vocabulary.format.dtype, [&](auto type) {
    launch(context, stage_kernel<decltype(type)>, reads_logits ? with_list : without_list, *this);
  });
}

}  // namespace moesaic

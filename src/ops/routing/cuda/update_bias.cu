// update_bias in one block: it adds up the counts, and then each thread moves the bias of its experts.
#include "cuda/reduce.cuh"
#include "cuda/runtime/launch.cuh"
#include "ops/routing/route_problem.h"

namespace moesaic {
namespace {

using namespace gpu;

constexpr int kThreads = 256;

__global__ void update_bias_kernel(const __grid_constant__ UpdateBiasProblem problem) {
  pdl_trigger_and_wait();
  int64_t total = 0;
  bool negative = false;
  for (int expert = threadIdx.x; expert < problem.experts; expert += kThreads) {
    total += problem.counts.index(expert);
    negative |= problem.counts.index(expert) < 0;
  }
  total = reduce_block(total, Sum{});
  negative = __syncthreads_or(negative);
  for (int expert = threadIdx.x; expert < problem.experts; expert += kThreads)
    problem.update(expert, total, negative);
}

}  // namespace

template <>
void UpdateBiasProblem::run<Backend::Cuda>(const Context& context) const {
  launch(context, update_bias_kernel, {1, kThreads}, *this);
}

}  // namespace moesaic

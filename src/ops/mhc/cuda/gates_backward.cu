// Step 1 of MhcPreBackwardProblem. A thread takes a token back through its gates and Sinkhorn, and then the
// warp adds up its tokens' terms of the gradients of base and scale.
#include "ops/mhc/cuda/streams.cuh"
#include "ops/mhc/gates_backward.h"

namespace moesaic {
namespace {

using namespace gpu;

__device__ __forceinline__ void write_term_peak(const MhcPreBackwardProblem& problem, int64_t first,
                                                int row) {
  float peak = 0;
#pragma unroll
  for (int t = 0; t < kWarp; ++t)
    peak = fmaxf(
        peak, fabsf(problem.terms[min(first + t, problem.shape.tokens - 1) * problem.terms_width() + row]));
  problem.term_peaks[first / kWarp * problem.gates.rows + row] = peak;
}

// Blocks are one warp, to spread over the GPU. Except with four streams, the Sinkhorn tapes are in dynamic
// shared memory: a stack of over 1 KiB would make the driver reserve local memory for every thread that the
// GPU can hold.
static_assert(MhcBackwardPlan::kCudaGateRun == kWarp);
template <int N>
__global__ void __launch_bounds__(kWarp)
    gates_backward_kernel(const __grid_constant__ MhcPreBackwardProblem problem) {
  pdl_trigger_and_wait();
  using Tape = typename GatesBackward<N>::Tape;
  extern __shared__ uint4 tapes[];
  Tape own_tape;
  if (global_thread() < problem.shape.tokens)
    GatesBackward<N>(problem, global_thread())
        .run(N == 4 ? own_tape : reinterpret_cast<Tape*>(tapes)[lane_id()]);
  __syncwarp();
  const int width = problem.gate_terms_width();
  const int64_t first = int64_t{blockIdx.x} * kWarp;
  for (int i = lane_id(); i < width; i += kWarp) {
    float* terms = problem.gate_terms + first * width + i;
    double sum = 0;
#pragma unroll
    for (int t = 0; t < kWarp; ++t) sum += first + t < problem.shape.tokens ? terms[t * width] : 0;
    *terms = static_cast<float>(sum);
  }
  if (problem.plan.scales_terms && lane_id() < problem.gates.rows) write_term_peak(problem, first, lane_id());
}

template <int N>
void launch_gates_backward(const Context& context, const MhcPreBackwardProblem& problem) {
  launch(context, gates_backward_kernel<N>,
         {.blocks = ceil_div(problem.shape.tokens, kWarp),
          .threads = kWarp,
          .shared_bytes = N == 4 ? 0 : kWarp * sizeof(typename Sinkhorn<N>::Tape),
          .dependent = false},
         problem);
}

}  // namespace

template <>
void MhcPreBackwardProblem::run<Backend::Cuda>(const Context& context) const {
  switch (shape.streams) {
    case 2:
      launch_gates_backward<2>(context, *this);
      break;
    case 4:
      launch_gates_backward<4>(context, *this);
      break;
    case 8:
      launch_gates_backward<8>(context, *this);
      break;
    default:
      launch_gates_backward<0>(context, *this);
  }
  plan.mma_16_bit ? launch_mma_dgrad_wgrad(context, *this) : launch_tf32_dgrad_wgrad(context, *this);
}

}  // namespace moesaic

// RMSNorm in one read, a group of threads to a row (row_group.cuh). All warps have the same role, and shared
// memory holds one sum for each.
#include "cuda/ptx/memory.cuh"
#include "cuda/runtime/launch.cuh"
#include "ops/norm/cuda/row_group.cuh"
#include "shared/rms.h"

namespace moesaic {
namespace {

using namespace gpu;

template <class X>
__device__ __forceinline__ float sum_of_squares(const NormVector<X>& x) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < NormPlan::kVector; ++i) sum = fmaf(x[i], x[i], sum);
  return sum;
}

template <class Y, class X>
__device__ __forceinline__ NormVector<Y> normalized(const NormVector<X>& x, float factor,
                                                    const NormVector<float>& scale, bool rounds_first) {
  if (!rounds_first) return NormVector<Y>::generate([&](int i) { return x[i] * factor * scale[i]; });
  const auto rounded = NormVector<X>::generate([&](int i) { return x[i] * factor; });
  return NormVector<Y>::generate([&](int i) { return rounded[i] * scale[i]; });
}

// In decoding the weight is not in L2, and can be fetched while the kernel before still runs.
__device__ __forceinline__ void prefetch_weight(const NormProblem& problem) {
  constexpr int kLineBytes = 128;
  const int offset = threadIdx.x * kLineBytes;
  if (blockIdx.x == 0 && offset < problem.width * (problem.weight_dtype == DType::Float32 ? 4 : 2))
    prefetch_to_l2(static_cast<const char*>(problem.weight) + offset);
}

template <class X, class Y, bool kAligned>
__global__ void __launch_bounds__(NormPlan::kMaxThreads)
    rms_norm_kernel(const __grid_constant__ NormProblem problem, const NormPlan plan, float inverse_width) {
  __shared__ float of_warp[1][RowGroup<kAligned>::kMaxWarps];
  pdl_trigger();
  const RowGroup<kAligned> group(plan, problem.width);
  const int64_t token = int64_t{blockIdx.x} * plan.groups + group.index();
  // Groups past the end work on the last row, to take part in the sum, and store nothing.
  const X* x = problem.x.at<X>(min(token, problem.tokens - 1));
  Y* y = static_cast<Y*>(problem.y) + token * problem.width;
  prefetch_weight(problem);
  pdl_wait();

  const HeldVectors<X> held = group.load_held(x);
  const HeldVectors<float> scales = group.held_scales(problem);
  float squares[1] = {};
#pragma unroll
  for (const NormVector<X>& vector : held.vectors) squares[0] += sum_of_squares(vector);
  group.for_each_other([&](int64_t column) { squares[0] += sum_of_squares(group.load(x, column)); });
  group.sum(squares, of_warp);
  if (token >= problem.tokens) return;

  const float factor = rms_factor(squares[0], inverse_width, problem.eps);
#pragma unroll
  for (int j = 0; j < NormPlan::kHeldVectors; ++j)
    group.store(y, group.column(j), normalized<Y>(held[j], factor, scales[j], problem.rounds_first));
  group.for_each_other([&](int64_t column) {
    const NormVector<X> vector = group.load(x, column);
    group.store(y, column, normalized<Y>(vector, factor, group.scale(problem, column), problem.rounds_first));
  });
}

}  // namespace

template <>
void NormProblem::run<Backend::Cuda>(const Context& context) const {
  const NormPlan plan = plan_norm(width);
  with_norm_types(*this, is_aligned(y), [&]<class X, class Y>(X, Y, auto aligned) {
    launch(context, rms_norm_kernel<X, Y, aligned()>, {ceil_div(tokens, plan.groups), plan.threads()}, *this,
           plan, 1.F / static_cast<float>(width));
  });
}

}  // namespace moesaic

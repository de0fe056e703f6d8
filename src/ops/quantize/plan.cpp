#include "ops/quantize/plan.h"

namespace moesaic {
namespace {

// Up to this many values the call is bound by latency, and 8 a lane shorten it. Beyond, 16 a lane halve the
// cost of each group's division and make the store 16 bytes.
constexpr int64_t kFewValues = 1 << 23;
// The masked kernel's grid is fixed, since the host does not know the counts. A second wave evens out the end
// of the first; more would delay a call with few live rows.
constexpr int64_t kMaskedWaves = 2;
constexpr int64_t kSpreadBlocks = 2;  // to a multiprocessor

QuantizePath path_of(const QuantizeProblem& problem) {
  if (!problem.x.aligned() || !is_aligned(problem.codes)) return QuantizePath::Unaligned;
  const bool usual = problem.dtype == DType::BFloat16 && problem.x.is_flat() && problem.group_shift == 7 &&
                     !problem.encoding.int8 && !problem.activation.weights;
  return usual ? QuantizePath::Specialized : QuantizePath::Aligned;
}

}  // namespace

QuantizePlan plan_quantize(const QuantizeProblem& problem, const gpu::DeviceInfo& device) {
  const LiveRows& live = problem.live;
  const int64_t values = live.capacity * problem.width;
  QuantizePlan plan{path_of(problem)};
  plan.per_lane = plan.path == QuantizePath::Specialized && !live.counts && values <= kFewValues ? 8 : 16;
  plan.blocks = live.experts * ceil_div(values / plan.per_lane, QuantizePlan::kThreads);
  if (!live.counts) return plan;
  plan.spread = static_cast<uint32_t>(smaller(plan.blocks, kSpreadBlocks * device.multiprocessors));
  plan.blocks = smaller(plan.blocks, kMaskedWaves * QuantizePlan::kResidentBlocks * device.multiprocessors);
  return plan;
}

}  // namespace moesaic

#include "ops/norm/plan.h"

#include <bit>

#include "cuda/runtime/device.h"

namespace moesaic {
namespace {

NormPlan groups_in(int block_threads, int64_t width) {
  constexpr int kWarp = 32;
  const auto wanted = static_cast<unsigned>(clamped<int64_t>(
      ceil_div(width, int64_t{NormPlan::kVector} * NormPlan::kHeldVectors), 1, NormPlan::kMaxThreads));
  const auto threads = static_cast<int>(wanted <= kWarp ? std::bit_ceil(wanted) : round_up(wanted, kWarp));
  return {threads, larger(block_threads / threads, 1), static_cast<int>(ceil_div(1 << 20, threads))};
}

}  // namespace

NormPlan plan_norm(int64_t width) { return groups_in(NormPlan::kMaxThreads / 2, width); }

NormPlan plan_norm_backward(int64_t width) { return groups_in(NormPlan::kMaxThreads, width); }

int64_t plan_norm_chunks(const Context& context, int64_t tokens, int64_t width) {
  constexpr int64_t kTokensPerCpuChunk = 32;
  constexpr int64_t kMaxCpuChunks = 256;
  if (context.device.kind != Device::Kind::Cuda)
    return smaller(ceil_div(tokens, kTokensPerCpuChunk), kMaxCpuChunks);
  return smaller<int64_t>(ceil_div(tokens, plan_norm_backward(width).groups),
                          gpu::device_info(context).multiprocessors);
}

}  // namespace moesaic

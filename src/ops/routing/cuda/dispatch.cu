// dispatch, as a scatter, so that a token is read once whatever top_k is.
//
// The first warps of the grid fill the unused rows. Each of the others takes 32 words of one token, a word to
// a lane: the lanes look up the token's rows, and the warp stores its words to each. The stores are
// streaming ones, which are faster once the rows overflow L2. A load from memory waits long behind them, so
// each warp prefetches for a later one. There is no shared memory.
#include "cuda/divisor.cuh"
#include "cuda/ptx/memory.cuh"
#include "cuda/runtime/launch.cuh"
#include "ops/routing/cuda/unused_rows.cuh"

namespace moesaic {
namespace {

using namespace gpu;

constexpr int kThreads = 256;
// Further ahead, the stores evict a token from L2 before its turn.
constexpr int64_t kBytesAhead = 3 << 20;

template <class Word>
__global__ void __launch_bounds__(kThreads)
    dispatch_kernel(const __grid_constant__ DispatchProblem problem, int64_t fill_warps,
                    const Divisor warps_per_token, int64_t tokens_ahead) {
  const Placement& placement = problem.placement;
  const int64_t words = problem.row_bytes / sizeof(Word);
  Word* rows = reinterpret_cast<Word*>(problem.rows);
  const int64_t warp = int64_t{blockIdx.x} * (kThreads / kWarp) + warp_id() - fill_warps;
  pdl_trigger_and_wait();
  if (warp < 0) return fill_unused_rows(placement, rows, words, warp + fill_warps, fill_warps);
  const int64_t token = warps_per_token.quotient(warp);
  if (token >= placement.tokens) return;
  const int64_t column = (warp - token * warps_per_token.value) * kWarp + lane_id();
  const auto word_of = [&](int64_t source) { return problem.x.at<Word>(source) + min(column, words - 1); };
  const Word word = *word_of(token);
  if (token + tokens_ahead < placement.tokens) prefetch_to_l2(word_of(token + tokens_ahead));
  for (int first = 0; first < placement.top_k; first += kWarp) {
    const int count = min(placement.top_k - first, kWarp);
    const int32_t own_row =
        lane_id() < count ? placement.row_of(token * placement.top_k + first + lane_id()) : -1;
    for (int j = 0; j < count; ++j) {
      const int32_t row = __shfl_sync(kAllLanes, own_row, j);
      if (row >= 0 && column < words) __stcs(rows + row * words + column, word);
    }
  }
}

template <class Word>
bool try_dispatch(const Context& context, const DispatchProblem& problem) {
  constexpr int64_t kBytes = sizeof(Word);
  if (problem.row_bytes % kBytes != 0 || !problem.x.aligned(kBytes) || !is_aligned(problem.rows, kBytes))
    return false;
  const int64_t fill_warps = plan_fill_warps(problem.placement.rows);
  const Divisor warps_per_token(ceil_div(problem.row_bytes / kBytes, kWarp));
  const int64_t warps = fill_warps + problem.placement.tokens * warps_per_token.value;
  launch(context, dispatch_kernel<Word>, {ceil_div(warps, kThreads / kWarp), kThreads}, problem, fill_warps,
         warps_per_token, ceil_div(kBytesAhead, larger<int64_t>(problem.row_bytes, 1)));
  return true;
}

__global__ void __launch_bounds__(kThreads)
    weights_kernel(const __grid_constant__ DispatchWeightsProblem problem) {
  pdl_trigger_and_wait();
  if (global_thread() < problem.count()) problem.write(global_thread());
}

}  // namespace

template <>
void DispatchProblem::run<Backend::Cuda>(const Context& context) const {
  if (!try_dispatch<uint4>(context, *this) && !try_dispatch<uint32_t>(context, *this))
    try_dispatch<uint8_t>(context, *this);
}

template <>
void DispatchWeightsProblem::run<Backend::Cuda>(const Context& context) const {
  launch(context, weights_kernel, {ceil_div(count(), kThreads), kThreads}, *this);
}

}  // namespace moesaic

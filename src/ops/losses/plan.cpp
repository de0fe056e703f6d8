#include "ops/losses/plan.h"

#include <bit>

#include "shared/lane_layout.h"

namespace moesaic {
namespace {

// More chunks fill a GPU more evenly; fewer make less to store and add up.
int64_t chunk_rows_for(int64_t rows, int experts, int sums_width) {
  constexpr int64_t kMaxChunks = 4096;
  constexpr int64_t kPartialSumsBudget = 3 << 19;
  // For the widest rows that budget would leave most of a GPU idle. Chunks of this length still keep the
  // partial sums to an eighth of the logits.
  constexpr int64_t kWideChunkRows = 32;
  constexpr int kWideSums = 2 * 1024 + 1;
  // A block takes many narrow rows at a time. Rows that need several warps go one by one, so long chunks of
  // them would leave too few under way.
  const int64_t step = lane_layout_for(experts).lanes > 32 ? 4 : 32;
  const auto rows_for = [&](int64_t chunks) {
    return round_up(larger<int64_t>(ceil_div(rows, chunks), 1), step);
  };
  const int64_t within_budget = rows_for(smaller(kMaxChunks, kPartialSumsBudget / sums_width));
  if (sums_width <= kWideSums) return within_budget;
  return larger(rows_for(kMaxChunks), smaller(within_budget, kWideChunkRows));
}

}  // namespace

LossPlan plan_loss(int64_t rows, int64_t longest_sequence, int experts, int sums_width) {
  constexpr int64_t kMinThreads = 128;
  const int64_t chunk_rows = chunk_rows_for(rows, experts, sums_width);
  // A warp's start and its sums at the end cost as much as several rows. So where sequences cut the chunks
  // short, blocks shrink with them.
  const int64_t threads = LossPlan::kMaxThreads * smaller(longest_sequence, chunk_rows) / chunk_rows;
  return {chunk_rows, static_cast<int>(std::bit_ceil(static_cast<uint32_t>(larger(threads, kMinThreads))))};
}

FinishPlan plan_finish(int64_t segments, int64_t columns) {
  constexpr int64_t kMaxTermsOfOneBlock = 1 << 14;
  if (segments * columns <= kMaxTermsOfOneBlock) return {0};
  return {static_cast<int>(
      smaller<int64_t>(ceil_div(segments, FinishPlan::kThreads / 32), FinishPlan::kMaxBlocks))};
}

}  // namespace moesaic

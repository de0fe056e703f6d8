// The steps of inverse transform sampling that both back ends share. The kept set and its integer masses are
// found as for `log_probs`, and the masses are then added in the order of the ids until they pass the
// uniform's share of their total.
#pragma once

#include "ops/vocab/selection.h"

namespace moesaic {

MOESAIC_HOST_DEVICE double uniform_of(const SampleProblem& problem, int64_t token) {
  const Rows& rows = problem.uniform.rows;
  return problem.uniform.dtype == DType::Float32 ? *rows.at<float>(token) : *rows.at<double>(token);
}
MOESAIC_HOST_DEVICE bool is_uniform(double value) { return value >= 0 && value <= 1; }

// The drawn token is the first at which the sum of the masses exceeds this.
MOESAIC_HOST_DEVICE uint64_t point_of(double uniform, DType dtype, uint64_t total) {
  const double share = smaller(uniform, dtype == DType::Float32 ? 1 - 0x1p-24 : 1 - 0x1p-53);
  return smaller(static_cast<uint64_t>(share * static_cast<double>(total)), total - 1);
}

// Until a token is drawn, the first stands in for the target.
template <class Exp>
MOESAIC_HOST_DEVICE void begin_draw(Selection<Exp>& selection, const SampleProblem& problem, int64_t token) {
  selection.begin(problem.filter, 0, settings_of(problem.filter, token));
}

// Begins again, for a set that has more than `max_kept` tokens. Its best are the best of the row. Of the
// rules for ties, only Lowest keeps exactly k; which of the equal logits those are is still up to the
// caller's rule.
template <class Exp>
MOESAIC_HOST_DEVICE void begin_cut(Selection<Exp>& selection, const SampleProblem& problem) {
  selection.begin(problem.filter, 0,
                  {.top_k = static_cast<double>(problem.max_kept), .temperature = selection.temperature});
  selection.ties = FilterTies::Lowest;
}

// Writes the results. `drawn` and its `logit` count only if the selection is live.
template <class Exp>
MOESAIC_HOST_DEVICE void finish_draw(Selection<Exp> selection, const SampleProblem& problem, int64_t token,
                                     int drawn, float logit) {
  if (selection.is_live()) selection.set_max(selection.full_top, logit);
  problem.tokens[token] = selection.is_live() ? drawn : -1;
  selection.finish(problem.filter, token, 0);
}

}  // namespace moesaic

// Inverse transform sampling. The kept set and its integer masses are found as for `log_probs`, and the
// masses are then added in the order of the ids until they pass the uniform's share of their total.
#include "cpu/parallel.h"
#include "ops/vocab/cpu/kept_set.h"
#include "ops/vocab/cpu/worker.h"

namespace moesaic {
namespace {

using namespace cpu;

uint64_t point_of(const Values& uniform, int64_t token, uint64_t total) {
  const double below_one = uniform.dtype == DType::Float32 ? 1 - 0x1p-24 : 1 - 0x1p-53;
  const double share = smaller(uniform.number_or(token, 0.0), below_one);
  return smaller(static_cast<uint64_t>(share * static_cast<double>(total)), total - 1);
}

// Draws from the worker's set and writes the results, unless the set is larger than `max_kept`.
bool try_draw(const SampleProblem& problem, int64_t token, Worker& worker) {
  auto& selection = worker.selection;
  int32_t* kept = problem.kept != nullptr ? problem.kept + token * problem.max_kept : nullptr;
  if (selection.is_live()) {
    const KeptSet set(worker.row(), selection, problem.filter.vocabulary.prefers_high_ids());
    if (problem.max_kept > 0 && !set.list(kept, problem.max_kept)) return false;
    const int drawn = set.draw(point_of(problem.uniform, token, selection.kept.mass));
    selection.target = drawn;
    selection.set_max(selection.full_top, worker.row()[drawn]);
  } else if (kept != nullptr) {
    std::fill_n(kept, problem.max_kept, -1);
  }
  problem.tokens[token] = selection.is_live() ? selection.target : -1;
  selection.finish(problem.filter, token, 0);
  return true;
}

void sample_row(const SampleProblem& problem, int64_t token, int index) {
  const LogProbsProblem& filter = problem.filter;
  Worker worker(filter, token, index);
  worker.selection.begin(filter, 0, settings_of(filter, token));
  worker.select();
  if (try_draw(problem, token, worker)) return;
  // The best of the set are the best of the row. Of the rules for ties, only Lowest keeps exactly k; which of
  // the equal logits those are is still up to the caller's rule.
  Worker cut(filter, token, index);
  cut.selection.begin(
      filter, 0,
      {.top_k = static_cast<double>(problem.max_kept), .temperature = worker.selection.temperature});
  cut.selection.ties = FilterTies::Lowest;
  cut.select();
  try_draw(problem, token, cut);
}

}  // namespace

template <>
void SampleProblem::run<kBackend>(const Context& context) const {
  parallel_for(context, filter.vocabulary.tokens, filter.vocabulary.columns,
               [&](int64_t token, int index) { sample_row(*this, token, index); });
}

}  // namespace moesaic

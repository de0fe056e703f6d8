// One thread takes a token. ops/vocab/draw.h has the algorithm.
#include "cpu/parallel.h"
#include "ops/vocab/cpu/kept_set.h"
#include "ops/vocab/cpu/worker.h"
#include "ops/vocab/draw.h"

namespace moesaic {
namespace {

using namespace cpu;

// Draws from the worker's set and writes the results, unless the set is larger than `max_kept`.
bool try_draw(const SampleProblem& problem, int64_t token, Worker& worker) {
  auto& selection = worker.selection;
  int32_t* kept = problem.kept != nullptr ? problem.kept + token * problem.max_kept : nullptr;
  int drawn = 0;
  if (selection.is_live()) {
    const KeptSet set(worker.row(), selection, problem.filter.vocabulary.prefers_high_ids());
    if (problem.max_kept > 0 && !set.list(kept, problem.max_kept)) return false;
    drawn = set.draw(point_of(uniform_of(problem, token), problem.uniform.dtype, selection.kept.mass));
  } else if (kept != nullptr) {
    std::fill_n(kept, problem.max_kept, -1);
  }
  finish_draw(selection, problem, token, drawn, worker.row()[drawn]);
  return true;
}

void sample_row(const SampleProblem& problem, int64_t token, int index) {
  const LogProbsProblem& filter = problem.filter;
  Worker worker(filter, token, index);
  begin_draw(worker.selection, problem, token);
  worker.select();
  if (try_draw(problem, token, worker)) return;
  Worker cut(filter, token, index);
  cut.selection = worker.selection;
  begin_cut(cut.selection, problem);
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

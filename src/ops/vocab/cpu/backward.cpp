#include <algorithm>

#include "cpu/parallel.h"
#include "ops/vocab/gradient.h"

namespace moesaic {
namespace {

using namespace cpu;

template <class T>
void backward_row(const LogProbsBackwardProblem& problem, int64_t token) {
  const Vocabulary& vocabulary = problem.vocabulary;
  const Saved saved = problem.saved[token];
  if (problem.next_saved != nullptr) problem.next_saved[token] = saved;
  const T* row = vocabulary.logits.at<T>(token);
  T* grads = static_cast<T*>(problem.grad_logits) + token * vocabulary.width;
  const int columns = saved.outcome == Outcome::Ignored ? 0 : vocabulary.columns;
  std::fill(grads + columns, grads + vocabulary.width, T{});
  if (saved.outcome <= Outcome::Invalid) {
    std::fill_n(grads, columns, from_float<T>(kNaN));
    return;
  }

  const RowGradient gradient(problem, token, saved);
  const auto keep = [&](int64_t column, float extra) {
    store(grads + column, gradient.at(splat(to_float(row[column])), Ints{} - 1) + extra, 1);
  };
  for_each_vector(columns, [&](int64_t i, int count) {
    const Floats logits = load(row + i, count);
    store(grads + i,
          gradient.at(logits, saved.ties_kept < 0 ? logits >= saved.threshold : logits > saved.threshold),
          count);
  });
  for (int i = 0, left = saved.ties_kept; left > 0 && i < columns; ++i) {
    const int column = vocabulary.prefers_high_ids() ? columns - 1 - i : i;
    if (to_float(row[column]) != saved.threshold) continue;
    keep(column, 0);
    --left;
    if (problem.next_saved != nullptr) problem.next_saved[token].ties_kept = left;
  }
  for (int64_t i = 0; i < vocabulary.kept_count; ++i) {
    const int64_t id = vocabulary.kept_id(token, i);
    if (vocabulary.holds(id)) keep(id - vocabulary.start, 0);
  }
  const int64_t target = vocabulary.targets.index(token);
  if (saved.outcome == Outcome::TargetInside && vocabulary.holds(target))
    keep(target - vocabulary.start, gradient.at_target);
}

}  // namespace

template <>
void LogProbsBackwardProblem::run<kBackend>(const Context& context) const {
  with_float_type(vocabulary.format.dtype, [&](auto type) {
    parallel_for(context, vocabulary.tokens, vocabulary.width,
                 [&](int64_t token, int /*worker*/) { backward_row<decltype(type)>(*this, token); });
  });
}

}  // namespace moesaic

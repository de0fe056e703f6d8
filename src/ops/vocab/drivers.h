// The order of passes for one token, for both back ends.
//
// A back end supplies a Worker, which all its threads that share the token call together:
//   selection, words         the token's state, and the last pass's result
//   on_leader(step)          runs `step` on one thread, between barriers
//   for_each(count, step)    runs `step(i)` for i below count on any threads, between barriers
//   largest(count, term)     the largest `term(i)` for i below count, as a uint32_t on every thread
//   absorb(pass)             has the selection absorb `words`, on one thread between barriers
//   scan_row(pass)           runs a pass over the logits (in a replay, the kept ones), into `words`
//   with_list(list, body)    calls `body` with the list, or with a copy that is faster to read. A list has
//                            `list.size()` entries `list[i]`, each a key and its count
//   search_list(list, plan)  does what `run_passes` over the list would, after the Max pass; it may use up
//                            a copy
//   count_ties_before()      see Selection::ties_before; for this rank's shard
//   list_best(keys)          finds the shard's top-k threshold and writes the keys above it
#pragma once

#include "ops/vocab/fingerprint.h"
#include "ops/vocab/selection.h"

namespace moesaic {

struct KeyCount {
  uint32_t key;
  uint32_t count;
};

// Runs the passes that the token wants after `done`, through `scan(pass)`.
template <class Worker, class Scan>
MOESAIC_HOST_DEVICE void run_passes(Worker& worker, Pass done, const PassPlan& plan, const Scan& scan) {
  auto& selection = worker.selection;
  for (Pass pass = done.next(plan); pass.kind != Pass::Done; pass = pass.next(plan)) {
    if (!selection.wants(pass)) continue;
    if (!pass.is_digit() || selection.is_first_digit(pass))
      worker.on_leader([&] { selection.prepare(pass); });
    scan(pass);
    worker.absorb(pass);
  }
}

template <class Selection>
MOESAIC_HOST_DEVICE PassPlan whole_plan(const LogProbsProblem& problem, const Selection& selection) {
  return {selection.format.bits(), true, true, selection.needs_total(problem)};
}

// Runs a Max or RowMass pass over the row, if the token wants it.
template <class Worker>
MOESAIC_HOST_DEVICE void run_row_pass(Worker& worker, const LogProbsProblem& problem, Pass pass) {
  if (!worker.selection.wants(pass)) return;
  worker.scan_row(pass);
  worker.on_leader([&] { worker.selection.absorb(problem, pass, worker.words); });
}

MOESAIC_HOST_DEVICE void store_key(void* keys, KeyFormat format, int slot, uint32_t key) {
  if (format.bits() == 32) {
    static_cast<uint32_t*>(keys)[slot] = key;
  } else {
    static_cast<uint16_t*>(keys)[slot] = static_cast<uint16_t>(key);
  }
}

// The columns of a shard that are preferred to the target among equal logits.
struct ColumnRange {
  int begin;
  int end;
};

MOESAIC_HOST_DEVICE ColumnRange columns_before(const Vocabulary& vocabulary, int64_t target) {
  const auto column = [&](int64_t id) {
    return static_cast<int>(clamped<int64_t>(id - vocabulary.start, 0, vocabulary.columns));
  };
  return vocabulary.prefers_high_ids() ? ColumnRange{column(target + 1), vocabulary.columns}
                                       : ColumnRange{0, column(target)};
}

// Selection::ties_before on one rank, or a bound on it that decides the target's fate alike. Where nearly the
// whole row is tied, the target's column decides it, and the row need not be read again.
template <class Worker>
MOESAIC_HOST_DEVICE uint32_t ties_before_or_bound(Worker& worker, const Vocabulary& vocabulary) {
  const auto& selection = worker.selection;
  const ColumnRange range = columns_before(vocabulary, selection.target);
  const int columns = range.end - range.begin;
  const int untied = vocabulary.columns - static_cast<int>(selection.own_ties);
  const auto kept = static_cast<int>(selection.ties_kept);
  return columns < kept || columns - untied >= kept ? columns : worker.count_ties_before();
}

// Few targets lie on a split threshold, so the order of ties is looked up only for those.
template <class Worker>
MOESAIC_HOST_DEVICE void finish_on_one_rank(Worker& worker, const LogProbsProblem& problem, int64_t token) {
  const uint32_t ties_before =
      worker.selection.needs_ties_before() ? ties_before_or_bound(worker, problem.vocabulary) : 0;
  worker.on_leader([&] {
    worker.selection.ties_before = ties_before;
    worker.selection.finish(problem, token, 0);
  });
}

// The replayed ids of a token as a list of keys. Ids in other shards count 0 times.
struct ReplayedKeys {
  const Vocabulary& vocabulary;
  int64_t token;

  MOESAIC_HOST_DEVICE int size() const { return static_cast<int>(vocabulary.kept_count); }
  MOESAIC_HOST_DEVICE uint32_t key_of(int64_t id) const {
    if (!vocabulary.holds(id)) return 0;
    return vocabulary.format.key(
        load_float(vocabulary.logits.at(token), vocabulary.format.dtype, id - vocabulary.start));
  }
  MOESAIC_HOST_DEVICE KeyCount operator[](int i) const {
    const uint32_t key = key_of(vocabulary.kept_id(token, i));
    return {key, static_cast<uint32_t>(key != 0)};
  }
  // The sum of these does not depend on the order of the ids.
  MOESAIC_HOST_DEVICE uint32_t checksum(int i) const {
    const int64_t id = vocabulary.kept_id(token, i);
    return id == -1 ? 0 : static_cast<uint32_t>(fingerprint_of(id) >> 32);
  }
  MOESAIC_HOST_DEVICE KeptVerdict verdict(int i, int64_t target) const {
    const int64_t id = vocabulary.kept_id(token, i);
    if (id < -1 || id >= vocabulary.size) return kBadKeptId;
    return id == target ? kTargetKept : kTargetNotKept;
  }
};

}  // namespace moesaic

// The order of sweeps for one token, for both back ends.
//
// A back end supplies a Worker, which all its threads that share the token call together:
//   selection, words        the token's state, and the last sweep's result
//   lead(step)              runs `step` on one thread, between barriers
//   for_each(count, step)   runs `step(i)` for i below count on any threads, between barriers
//   sweep_row(sweep)        sweeps the logits (in a replay, the kept ones) into `words`
//   sweep_list(list, sweep) sweeps `list.size()` entries `list[i]` of a key and its count
//   with_list(list, body)   calls `body` with the list, or with a copy that is faster to read
//   search_list(list, plan) does what `run_sweeps` over the list would, after the Extent sweep
//   count_ties_before()     see Selection::ties_before; for this rank's shard
//   list_best(keys)         finds the shard's top-k edge and writes the keys above it
#pragma once

#include "log_probs/selection.h"

namespace moesaic {

struct KeyCount {
  uint32_t key;
  uint32_t count;
};

// Runs the sweeps that the token wants after `done`, through `sweep_with(sweep)`.
template <class Worker, class SweepWith>
MOESAIC_SHARED void run_sweeps(Worker& worker, const LogProbsTask& task, Sweep done, const SweepPlan& plan,
                               const SweepWith& sweep_with) {
  auto& selection = worker.selection;
  for (Sweep sweep = done.next(plan); sweep.kind != Sweep::Done; sweep = sweep.next(plan)) {
    if (!selection.wants(sweep)) continue;
    if (!sweep.is_digit() || selection.is_first_digit(sweep)) worker.lead([&] { selection.prepare(sweep); });
    sweep_with(sweep);
    worker.lead([&] { selection.absorb(task, sweep, worker.words); });
  }
}

template <class Selection>
MOESAIC_SHARED SweepPlan whole_plan(const LogProbsTask& task, const Selection& selection) {
  return {selection.format.bits(), true, true, selection.needs_total(task)};
}

template <class Worker>
MOESAIC_SHARED void sweep_extent(Worker& worker, const LogProbsTask& task) {
  worker.sweep_row({Sweep::Extent});
  worker.lead([&] { worker.selection.absorb(task, {Sweep::Extent}, worker.words); });
}

// Few targets lie on a split edge, so the order of ties is looked up only for those.
template <class Worker>
MOESAIC_SHARED void finish_on_one_rank(Worker& worker, const LogProbsTask& task, int64_t token) {
  const uint32_t ties_before = worker.selection.needs_ties_before() ? worker.count_ties_before() : 0;
  worker.lead([&] {
    worker.selection.ties_before = ties_before;
    worker.selection.finish(task, token, 0);
  });
}

MOESAIC_SHARED void store_key(void* keys, KeyFormat format, int slot, uint32_t key) {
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

MOESAIC_SHARED ColumnRange columns_before(const Vocabulary& vocabulary, int64_t target) {
  const auto column = [&](int64_t id) {
    return static_cast<int>(clamped<int64_t>(id - vocabulary.start, 0, vocabulary.columns));
  };
  return vocabulary.prefers_high_ids() ? ColumnRange{column(target + 1), vocabulary.columns}
                                       : ColumnRange{0, column(target)};
}

// The replayed ids of a token as a list of keys. Ids in other shards count 0 times.
struct ReplayedKeys {
  const Vocabulary& vocabulary;
  int64_t token;

  MOESAIC_SHARED int size() const { return static_cast<int>(vocabulary.kept_count); }
  MOESAIC_SHARED uint32_t key_of(int64_t id) const {
    if (!vocabulary.holds(id)) return 0;
    return vocabulary.format.key(
        load_float(vocabulary.logits.at(token), vocabulary.format.dtype, id - vocabulary.start));
  }
  MOESAIC_SHARED KeyCount operator[](int i) const {
    const uint32_t key = key_of(vocabulary.kept_id(token, i));
    return {key, static_cast<uint32_t>(key != 0)};
  }
  MOESAIC_SHARED KeptVerdict verdict(int i, int64_t target) const {
    const int64_t id = vocabulary.kept_id(token, i);
    if (id < -1 || id >= vocabulary.size) return kBadKeptId;
    return id == target ? kTargetKept : kTargetNotKept;
  }
};

}  // namespace moesaic

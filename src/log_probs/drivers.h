// The order of sweeps for one token, on one rank and in stages across ranks, for both back ends.
//
// A back end supplies a Worker, which all its threads that share the token call together:
//   selection, words        the token's state, and the last sweep's result
//   lead(step)              runs `step` on one thread, between barriers
//   for_each(count, step)   runs `step(i)` for i below count on any threads, between barriers
//   sweep_row(sweep)        sweeps the logits (in a replay, the kept ones) into `words`
//   sweep_list(list, sweep) sweeps `list.size()` entries `list[i]` of a key and its count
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

// All ranks' Best messages for one token.
struct GatheredKeys {
  const uint64_t* first;
  int64_t rank_stride;
  int ranks;
  int per_rank;
  bool wide;

  MOESAIC_SHARED const BestHeader& header(int rank) const {
    return *reinterpret_cast<const BestHeader*>(first + rank * rank_stride);
  }
  MOESAIC_SHARED int size() const { return ranks * per_rank; }
  MOESAIC_SHARED KeyCount operator[](int i) const {
    const int slot = i % per_rank;
    const BestHeader* own = &header(i / per_rank);
    const uint32_t key = wide ? reinterpret_cast<const uint32_t*>(own + 1)[slot]
                              : reinterpret_cast<const uint16_t*>(own + 1)[slot];
    return {key, slot == per_rank - 1 ? own->last_key_count : static_cast<uint32_t>(key != 0)};
  }
  MOESAIC_SHARED uint32_t count(int rank, uint32_t key) const {
    uint32_t total = 0;
    for (int i = rank * per_rank; i < (rank + 1) * per_rank; ++i)
      total += (*this)[i].key == key ? (*this)[i].count : 0;
    return total;
  }
};

MOESAIC_SHARED void store_key(void* keys, KeyFormat format, int slot, uint32_t key) {
  if (format.bits() == 32) {
    static_cast<uint32_t*>(keys)[slot] = key;
  } else {
    static_cast<uint16_t*>(keys)[slot] = static_cast<uint16_t>(key);
  }
}

template <class Worker>
class Stage {
 public:
  MOESAIC_SHARED Stage(Worker& worker, const StageTask& task, int64_t index)
      : worker_(worker),
        selection_(worker.selection),
        task_(task),
        index_(index),
        state_(task.state + index * kLogProbsStateWords) {}

  MOESAIC_SHARED void run() {
    if (task_.is_first) {
      begin();
    } else {
      copy(selection_words(), state_ + kBinWords, kSelectionWords);
      absorb(task_.absorbed);
    }
    if (task_.produced.kind == Sweep::Done) {
      worker_.lead([&] { selection_.finish(task_.call, index_, earlier_ties()); });
    } else {
      produce(task_.produced, task_.message + index_ * task_.words(task_.produced));
    }
    copy(state_ + kBinWords, selection_words(), kSelectionWords);
  }

 private:
  // A token's state is this rank's own counts of the last digit, then its Selection.
  using Selection = std::remove_reference_t<decltype(Worker::selection)>;
  using Word = uint64_t __attribute__((may_alias));
  static constexpr int kSelectionWords = sizeof(Selection) / sizeof(uint64_t);
  static_assert(kBinWords + kSelectionWords <= kLogProbsStateWords);

  MOESAIC_SHARED const Vocabulary& vocabulary() const { return task_.call.vocabulary; }
  MOESAIC_SHARED Word* selection_words() { return reinterpret_cast<Word*>(&selection_); }
  MOESAIC_SHARED void copy(Word* to, const Word* from, int count) {
    worker_.for_each(count, [&](int i) { to[i] = from[i]; });
  }
  MOESAIC_SHARED bool precedes(int rank, int other) const {
    return vocabulary().prefers_high_ids() ? rank > other : rank < other;
  }

  MOESAIC_SHARED void begin() {
    worker_.lead([&] { selection_.begin(task_.call, task_.first_token + index_); });
    if (index_ != 0) return;
    const bool gathers = task_.produced.kind == Sweep::Best;
    uint64_t* bounds = task_.message + task_.tokens * task_.words(task_.produced);
    worker_.for_each(gathers ? 2 : 2 * task_.ranks, [&](int i) {
      // Others' slots hold the smallest int64, which a maximum ignores.
      bounds[i] = gathers || i / 2 == task_.rank ? vocabulary().start + i % 2 * vocabulary().width
                                                 : uint64_t{1} << 63;
    });
  }

  MOESAIC_SHARED bool shards_tile() const {
    const int64_t stride = task_.absorbed.kind == Sweep::Best ? task_.message_words(task_.absorbed) : 2;
    const uint64_t* bounds = task_.received + task_.tokens * task_.words(task_.absorbed);
    uint64_t end = 0;
    bool tile = true;
    for (int rank = 0; rank < task_.ranks; ++rank) {
      tile &= bounds[rank * stride] == end;
      end = bounds[rank * stride + 1];
    }
    return tile && end >= static_cast<uint64_t>(vocabulary().size);
  }

  MOESAIC_SHARED void absorb(Sweep sweep) {
    if (task_.is_second) {
      worker_.lead([&] {
        if (!shards_tile()) selection_.status = Status::BadShards;
      });
    }
    if (sweep.kind == Sweep::Ties || !selection_.wants(sweep)) return;
    const uint64_t* received = task_.received + index_ * task_.words(sweep);
    if (sweep.kind == Sweep::Best) {
      return absorb_best({received, task_.message_words(sweep), task_.ranks, task_.gathered_keys(),
                          vocabulary().format.bits() == 32});
    }
    copy(worker_.words, received, task_.words(sweep));
    worker_.lead([&] {
      selection_.absorb(task_.call, sweep, worker_.words);
      if (!sweep.is_last_digit()) return;
      selection_.own_ties = count_in(state_, static_cast<int>(selection_.prefix & ((1U << sweep.bits) - 1)));
      selection_.ties_before = static_cast<uint32_t>(worker_.words[kBinWords]);
    });
  }

  // Every logit that top-k keeps is in some shard's list, so the lists can stand in for the row.
  MOESAIC_SHARED void absorb_best(const GatheredKeys& keys) {
    worker_.sweep_list(keys, {Sweep::Extent});
    int owner = 0;
    for (int rank = 0; rank < task_.ranks; ++rank) owner = keys.header(rank).target_key != 0 ? rank : owner;
    const uint32_t target_key = keys.header(owner).target_key;
    worker_.lead([&] {
      worker_.words[kTargetKey] = target_key;
      selection_.absorb(task_.call, {Sweep::Extent}, worker_.words);
    });
    run_sweeps(worker_, task_.call, {Sweep::Extent}, whole_plan(task_.call, selection_),
               [&](Sweep sweep) { worker_.sweep_list(keys, sweep); });
    worker_.lead([&] {
      if (!selection_.split) return;
      if (task_.produced.kind == Sweep::Ties)
        selection_.own_ties = keys.count(task_.rank, selection_.format.key(selection_.edge));
      if (!selection_.needs_ties_before()) return;
      selection_.ties_before = keys.header(owner).ties_before;
      for (int rank = 0; rank < task_.ranks; ++rank)
        selection_.ties_before += precedes(rank, owner) ? keys.count(rank, target_key) : 0;
    });
  }

  MOESAIC_SHARED void produce(Sweep sweep, uint64_t* message) {
    const int words = task_.words(sweep);
    if (sweep.kind == Sweep::Ties) return worker_.lead([&] { *message = selection_.own_ties; });
    if (sweep.kind == Sweep::Best || !selection_.wants(sweep))
      worker_.for_each(words, [&](int i) { message[i] = 0; });
    if (!selection_.wants(sweep)) return;
    if (sweep.kind == Sweep::Best) return produce_best(reinterpret_cast<BestHeader*>(message));
    worker_.lead([&] { selection_.prepare(sweep); });
    worker_.sweep_row(sweep);
    if (sweep.is_last_digit()) {
      // The order of ties matters only if the target's value can still turn out to be the edge.
      const bool near_edge =
          SweepFilter(selection_, sweep).has_prefix(selection_.format.key(selection_.target_logit));
      const uint32_t ties_before = near_edge ? worker_.count_ties_before() : 0;
      worker_.lead([&] { worker_.words[kBinWords] = ties_before; });
      copy(state_, worker_.words, kBinWords);
    }
    copy(message, worker_.words, words);
  }

  MOESAIC_SHARED void produce_best(BestHeader* header) {
    const KeyFormat format = selection_.format;
    const bool owner = vocabulary().holds(selection_.target);
    // As "all" keeps whole ties, the search leaves their number in `ties_kept`.
    worker_.lead([&] { selection_.ties = FilterTies::All; });
    worker_.list_best(header + 1);
    const bool listed = owner && selection_.is_live() && selection_.target_logit >= selection_.edge;
    const uint32_t ties_before = listed ? worker_.count_ties_before() : 0;
    worker_.lead([&] {
      // A shard without a finite best sends just that: NaN and +inf spoil the row, -inf adds nothing to it.
      const bool live = selection_.is_live();
      *header = {live ? selection_.ties_kept : 1, owner ? format.key(selection_.target_logit) : 0,
                 ties_before};
      store_key(header + 1, format, task_.gathered_keys() - 1,
                format.key(live ? selection_.edge : selection_.full_top));
      selection_.begin(task_.call, task_.first_token + index_);
    });
  }

  MOESAIC_SHARED uint32_t earlier_ties() const {
    uint64_t ties = 0;
    for (int rank = 0; task_.absorbed.kind == Sweep::Ties && rank < task_.ranks; ++rank) {
      ties += precedes(rank, task_.rank) ? task_.received[rank * task_.tokens + index_] : 0;
    }
    return static_cast<uint32_t>(ties);
  }

  Worker& worker_;
  Selection& selection_;
  const StageTask& task_;
  int64_t index_;
  uint64_t* state_;
};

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

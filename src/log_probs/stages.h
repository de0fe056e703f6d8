// One token's stage between two collectives, on a Worker of drivers.h.
#pragma once

#include "log_probs/drivers.h"

namespace moesaic {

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
  MOESAIC_SHARED KeyCount operator[](int i) const { return entry(header(i / per_rank), i % per_rank); }
  MOESAIC_SHARED KeyCount entry(const BestHeader& own, int slot) const {
    const uint32_t key = wide ? reinterpret_cast<const uint32_t*>(&own + 1)[slot]
                              : reinterpret_cast<const uint16_t*>(&own + 1)[slot];
    return {key, slot == per_rank - 1 ? own.last_key_count : static_cast<uint32_t>(key != 0)};
  }
  // A key is either the rank's last, or above it.
  MOESAIC_SHARED uint32_t count(int rank, uint32_t key) const {
    const KeyCount last = entry(header(rank), per_rank - 1);
    if (key <= last.key) return key == last.key ? last.count : 0;
    uint32_t total = 0;
    for (int slot = 0; slot < per_rank - 1; ++slot)
      total += static_cast<uint32_t>(entry(header(rank), slot).key == key);
    return total;
  }
};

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
    if (task_.index == 0) {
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
    if (task_.index == 1) {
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
    int owner = 0;
    for (int rank = 0; rank < task_.ranks; ++rank) owner = keys.header(rank).target_key != 0 ? rank : owner;
    const uint32_t target_key = keys.header(owner).target_key;
    worker_.with_list(keys, [&](const auto& list) {
      worker_.sweep_list(list, {Sweep::Extent});
      worker_.lead([&] {
        worker_.words[kTargetKey] = target_key;
        selection_.absorb(task_.call, {Sweep::Extent}, worker_.words);
      });
      worker_.search_list(list, whole_plan(task_.call, selection_));
    });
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

}  // namespace moesaic

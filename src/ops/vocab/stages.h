// One token's stage between two collectives, on a Worker of drivers.h.
#pragma once

#include "ops/vocab/drivers.h"

namespace moesaic {

// All ranks' LocalTopK messages for one token.
struct GatheredKeys {
  const uint64_t* first;
  int64_t rank_stride;
  int ranks;
  int per_rank;
  bool wide;

  MOESAIC_HOST_DEVICE const BestHeader& header(int rank) const {
    return *reinterpret_cast<const BestHeader*>(first + rank * rank_stride);
  }
  MOESAIC_HOST_DEVICE int size() const { return ranks * per_rank; }
  MOESAIC_HOST_DEVICE KeyCount operator[](int i) const { return entry(header(i / per_rank), i % per_rank); }
  MOESAIC_HOST_DEVICE KeyCount entry(const BestHeader& own, int slot) const {
    const uint32_t key = wide ? reinterpret_cast<const uint32_t*>(&own + 1)[slot]
                              : reinterpret_cast<const uint16_t*>(&own + 1)[slot];
    return {key, slot == per_rank - 1 ? own.last_key_count : static_cast<uint32_t>(key != 0)};
  }
  // How many of the rank's logits have this key, which must be at least its k-th best.
  MOESAIC_HOST_DEVICE uint32_t count(int rank, uint32_t key) const {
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
  MOESAIC_HOST_DEVICE Stage(Worker& worker, const StageProblem& problem, int64_t index)
      : worker_(worker),
        selection_(worker.selection),
        problem_(problem),
        index_(index),
        state_(problem.state + index * kLogProbsStateWords) {}

  MOESAIC_HOST_DEVICE void run() {
    if (problem_.index == 0) {
      begin();
    } else {
      copy(selection_words(), state_ + kBinWords, kSelectionWords);
      absorb(problem_.absorbed);
    }
    const Pass pass = problem_.produced;
    // A shard's search for its best keys overwrites the selection, and the next stage needs it as it is now.
    if (pass.kind == Pass::LocalTopK) save_selection();
    if (pass.kind == Pass::Done) {
      worker_.on_leader([&] { selection_.finish(problem_.call, index_, earlier_ties()); });
    } else {
      produce(pass, problem_.message + index_ * problem_.words(pass));
    }
    if (pass.kind != Pass::LocalTopK) save_selection();
  }

 private:
  // A token's state is this rank's own counts of the last digit, then its Selection.
  using Selection = std::remove_reference_t<decltype(Worker::selection)>;
  using Word = uint64_t __attribute__((may_alias));
  static constexpr int kSelectionWords = sizeof(Selection) / sizeof(uint64_t);
  static_assert(kBinWords + kSelectionWords <= kLogProbsStateWords);

  MOESAIC_HOST_DEVICE const Vocabulary& vocabulary() const { return problem_.call.vocabulary; }
  MOESAIC_HOST_DEVICE Word* selection_words() { return reinterpret_cast<Word*>(&selection_); }
  MOESAIC_HOST_DEVICE void copy(Word* to, const Word* from, int count) {
    worker_.for_each(count, [&](int i) { to[i] = from[i]; });
  }
  MOESAIC_HOST_DEVICE void save_selection() { copy(state_ + kBinWords, selection_words(), kSelectionWords); }
  MOESAIC_HOST_DEVICE bool precedes(int rank, int other) const {
    return vocabulary().prefers_high_ids() ? rank > other : rank < other;
  }

  MOESAIC_HOST_DEVICE void begin() {
    worker_.on_leader([&] { selection_.begin(problem_.call, problem_.first_token + index_); });
    if (index_ != 0) return;
    const bool gathers = problem_.produced.kind == Pass::LocalTopK;
    uint64_t* bounds = problem_.message + problem_.tokens * problem_.words(problem_.produced);
    worker_.for_each(gathers ? 2 : 2 * problem_.ranks, [&](int i) {
      // Others' slots hold the smallest int64, which a maximum ignores.
      bounds[i] = gathers || i / 2 == problem_.rank ? vocabulary().start + i % 2 * vocabulary().width
                                                    : uint64_t{1} << 63;
    });
  }

  // Whether the rank's shard starts where the one before ends, and the last one covers the vocabulary.
  MOESAIC_HOST_DEVICE bool shard_fits(int rank) const {
    const int64_t stride =
        problem_.absorbed.kind == Pass::LocalTopK ? problem_.message_words(problem_.absorbed) : 2;
    const uint64_t* bounds =
        problem_.received + problem_.tokens * problem_.words(problem_.absorbed) + rank * stride;
    const uint64_t start = rank == 0 ? 0 : bounds[1 - stride];
    const uint64_t least_end = rank == problem_.ranks - 1 ? vocabulary().size : 0;
    return (bounds[0] == start) & (bounds[1] >= least_end);
  }

  // What an ignored token holds is never looked at.
  MOESAIC_HOST_DEVICE uint64_t fingerprint() const {
    const Selection& own = selection_;
    if (!own.is_live()) return fingerprint_of(problem_.fingerprint, own.status);
    return fingerprint_of(problem_.fingerprint, own.target, own.top_k, bit_cast<uint64_t>(own.top_p),
                          bit_cast<uint64_t>(own.min_p), bit_cast<uint64_t>(own.temperature),
                          vocabulary().replays ? static_cast<uint32_t>(worker_.words[kKeptChecksum]) : 0);
  }

  MOESAIC_HOST_DEVICE BestHeader signed_header(uint32_t last_key_count, uint32_t target_key,
                                               uint32_t ties_before) const {
    const auto bits = static_cast<uint32_t>(fingerprint() >> 44);
    return {last_key_count, bits & 0x3ffU, target_key, ties_before, bits >> 10};
  }

  MOESAIC_HOST_DEVICE const uint64_t* received() const {
    return problem_.received + index_ * problem_.words(problem_.absorbed);
  }
  MOESAIC_HOST_DEVICE GatheredKeys gathered() const {
    return {received(), problem_.message_words(problem_.absorbed), problem_.ranks, problem_.gathered_keys(),
            vocabulary().format.bits() == 32};
  }

  MOESAIC_HOST_DEVICE bool rank_agrees(int rank) const {
    if (problem_.absorbed.kind == Pass::Max) return max_words_agree(received());
    const BestHeader own = gathered().header(rank);
    const BestHeader first = gathered().header(0);
    return (own.fingerprint_low == first.fingerprint_low) & (own.fingerprint_high == first.fingerprint_high);
  }

  // A thread to a rank, so that the loads from their messages overlap.
  MOESAIC_HOST_DEVICE void check_ranks() {
    enum Fault : uint8_t { kNone, kDisagrees, kMisplaced };
    const uint32_t fault = worker_.largest(problem_.ranks, [&](int rank) {
      const bool agrees = rank_agrees(rank);
      return !shard_fits(rank) ? kMisplaced : agrees ? kNone : kDisagrees;
    });
    if (fault == kNone) return;
    worker_.on_leader(
        [&] { selection_.status = fault == kMisplaced ? Status::BadShards : Status::RanksDisagree; });
  }

  MOESAIC_HOST_DEVICE void absorb(Pass pass) {
    if (problem_.index == 1) check_ranks();
    if (pass.kind == Pass::Ties || !selection_.wants(pass)) return;
    if (pass.kind == Pass::LocalTopK) return absorb_best(gathered());
    copy(worker_.words, received(), problem_.words(pass));
    worker_.on_leader([&] {
      selection_.absorb(problem_.call, pass, worker_.words);
      if (!pass.is_last_digit()) return;
      selection_.own_ties = count_in(state_, static_cast<int>(selection_.prefix & ((1U << pass.bits) - 1)));
      selection_.ties_before = static_cast<uint32_t>(worker_.words[kBinWords]);
    });
  }

  // Every logit that top-k keeps is in some shard's list, so the lists can stand in for the row.
  MOESAIC_HOST_DEVICE void absorb_best(const GatheredKeys& keys) {
    const auto owner = static_cast<int>(worker_.largest(
        problem_.ranks, [&](int rank) { return keys.header(rank).target_key != 0 ? rank : 0; }));
    worker_.with_list(keys, [&](const auto& list) {
      const uint32_t top_key = worker_.largest(list.size(), [&](int i) { return list[i].key; });
      worker_.on_leader([&] {
        worker_.words[kRowTopKey] = top_key;
        worker_.words[kTargetKey] = keys.header(owner).target_key;
        selection_.ties_before = keys.header(owner).ties_before;
        selection_.absorb(problem_.call, {Pass::Max}, worker_.words);
      });
      worker_.search_list(list, whole_plan(problem_.call, selection_));
    });
    worker_.on_leader([&] {
      if (!selection_.split) return;
      const uint32_t key = selection_.format.key(selection_.threshold);
      if (problem_.produced.kind == Pass::Ties) selection_.own_ties = keys.count(problem_.rank, key);
      if (!selection_.needs_ties_before()) return;
      for (int rank = 0; rank < problem_.ranks; ++rank)
        selection_.ties_before += precedes(rank, owner) ? keys.count(rank, key) : 0;
    });
  }

  MOESAIC_HOST_DEVICE void produce(Pass pass, uint64_t* message) {
    const int words = problem_.words(pass);
    if (pass.kind == Pass::Ties) return worker_.on_leader([&] { *message = selection_.own_ties; });
    if (pass.kind == Pass::Max) return produce_max(message, words);
    if (pass.kind == Pass::LocalTopK || !selection_.wants(pass))
      worker_.for_each(words, [&](int i) { message[i] = 0; });
    if (pass.kind == Pass::LocalTopK) return produce_best(reinterpret_cast<BestHeader*>(message));
    if (!selection_.wants(pass)) return;
    worker_.on_leader([&] { selection_.prepare(pass); });
    worker_.scan_row(pass);
    if (pass.is_last_digit()) {
      // The order of ties matters only if the target's value can still turn out to be the threshold.
      const bool near_threshold =
          PassFilter(selection_, pass).has_prefix(selection_.format.key(selection_.target_logit));
      const uint32_t ties_before = near_threshold ? worker_.count_ties_before() : 0;
      worker_.on_leader([&] { worker_.words[kBinWords] = ties_before; });
      copy(state_, worker_.words, kBinWords);
    }
    copy(message, worker_.words, words);
  }

  MOESAIC_HOST_DEVICE void produce_max(uint64_t* message, int words) {
    if (selection_.is_live()) {
      worker_.scan_row({Pass::Max});
    } else {
      worker_.for_each(words, [&](int i) { worker_.words[i] = 0; });
    }
    worker_.on_leader([&] { embed_fingerprint(worker_.words, fingerprint()); });
    copy(message, worker_.words, words);
  }

  MOESAIC_HOST_DEVICE void produce_best(BestHeader* header) {
    if (!selection_.is_live()) return worker_.on_leader([&] { *header = signed_header(0, 0, 0); });
    // As "all" keeps whole ties, the search leaves their number in `ties_kept`.
    worker_.on_leader([&] { selection_.ties = FilterTies::All; });
    worker_.list_best(header + 1);
    const bool owner = vocabulary().holds(selection_.target);
    const bool listed = owner && selection_.is_live() && selection_.target_logit >= selection_.threshold;
    const uint32_t ties_before = listed ? worker_.count_ties_before() : 0;
    worker_.on_leader([&] {
      // A shard whose best logit is not finite sends only that one. NaN and +inf spoil the row; -inf adds
      // nothing.
      const bool live = selection_.is_live();
      const KeyFormat format = selection_.format;
      const uint32_t last_key_count = live ? selection_.ties_kept : 1;
      const uint32_t target_key = owner ? format.key(selection_.target_logit) : 0;
      store_key(header + 1, format, problem_.gathered_keys() - 1,
                format.key(live ? selection_.threshold : selection_.full_top));
      selection_.status = Status::Live;  // as it is on the other ranks, for the fingerprint
      *header = signed_header(last_key_count, target_key, ties_before);
    });
  }

  MOESAIC_HOST_DEVICE uint32_t earlier_ties() const {
    uint64_t ties = 0;
    for (int rank = 0; problem_.absorbed.kind == Pass::Ties && rank < problem_.ranks; ++rank) {
      ties += precedes(rank, problem_.rank) ? problem_.received[rank * problem_.tokens + index_] : 0;
    }
    return static_cast<uint32_t>(ties);
  }

  Worker& worker_;
  Selection& selection_;
  const StageProblem& problem_;
  int64_t index_;
  uint64_t* state_;
};

}  // namespace moesaic

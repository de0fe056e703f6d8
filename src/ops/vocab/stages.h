// One token's stage between two collectives, on a Worker of drivers.h.
#pragma once

#include "ops/vocab/drivers.h"

namespace moesaic {

// All ranks' Best messages for one token.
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
    if (problem_.produced.kind == Pass::Done) {
      worker_.on_leader([&] { selection_.finish(problem_.call, index_, earlier_ties()); });
    } else {
      produce(problem_.produced, problem_.message + index_ * problem_.words(problem_.produced));
    }
    copy(state_ + kBinWords, selection_words(), kSelectionWords);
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
  MOESAIC_HOST_DEVICE bool precedes(int rank, int other) const {
    return vocabulary().prefers_high_ids() ? rank > other : rank < other;
  }

  MOESAIC_HOST_DEVICE void begin() {
    worker_.on_leader([&] { selection_.begin(problem_.call, problem_.first_token + index_); });
    if (index_ != 0) return;
    const bool gathers = problem_.produced.kind == Pass::Best;
    uint64_t* bounds = problem_.message + problem_.tokens * problem_.words(problem_.produced);
    worker_.for_each(gathers ? 2 : 2 * problem_.ranks, [&](int i) {
      // Others' slots hold the smallest int64, which a maximum ignores.
      bounds[i] = gathers || i / 2 == problem_.rank ? vocabulary().start + i % 2 * vocabulary().width
                                                    : uint64_t{1} << 63;
    });
  }

  MOESAIC_HOST_DEVICE bool shards_tile() const {
    const int64_t stride =
        problem_.absorbed.kind == Pass::Best ? problem_.message_words(problem_.absorbed) : 2;
    const uint64_t* bounds = problem_.received + problem_.tokens * problem_.words(problem_.absorbed);
    uint64_t end = 0;
    bool tile = true;
    for (int rank = 0; rank < problem_.ranks; ++rank) {
      tile &= bounds[rank * stride] == end;
      end = bounds[rank * stride + 1];
    }
    return tile && end >= static_cast<uint64_t>(vocabulary().size);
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

  MOESAIC_HOST_DEVICE bool ranks_agree() const {
    if (problem_.absorbed.kind == Pass::Max) return max_words_agree(received());
    const GatheredKeys keys = gathered();
    bool agree = true;
    for (int rank = 1; rank < problem_.ranks; ++rank) {
      agree &= (keys.header(rank).fingerprint_low == keys.header(0).fingerprint_low) &
               (keys.header(rank).fingerprint_high == keys.header(0).fingerprint_high);
    }
    return agree;
  }

  MOESAIC_HOST_DEVICE void absorb(Pass pass) {
    if (problem_.index == 1) {
      worker_.on_leader([&] {
        const bool agree = ranks_agree();
        const bool tile = shards_tile();
        if (!agree) selection_.status = Status::RanksDisagree;
        if (!tile) selection_.status = Status::BadShards;
      });
    }
    if (pass.kind == Pass::Ties || !selection_.wants(pass)) return;
    if (pass.kind == Pass::Best) return absorb_best(gathered());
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
    int owner = 0;
    for (int rank = 0; rank < problem_.ranks; ++rank)
      owner = keys.header(rank).target_key != 0 ? rank : owner;
    const uint32_t target_key = keys.header(owner).target_key;
    worker_.with_list(keys, [&](const auto& list) {
      worker_.scan_list(list, {Pass::Max});
      worker_.on_leader([&] {
        worker_.words[kTargetKey] = target_key;
        selection_.absorb(problem_.call, {Pass::Max}, worker_.words);
      });
      worker_.search_list(list, whole_plan(problem_.call, selection_));
    });
    worker_.on_leader([&] {
      if (!selection_.split) return;
      if (problem_.produced.kind == Pass::Ties)
        selection_.own_ties = keys.count(problem_.rank, selection_.format.key(selection_.threshold));
      if (!selection_.needs_ties_before()) return;
      selection_.ties_before = keys.header(owner).ties_before;
      for (int rank = 0; rank < problem_.ranks; ++rank)
        selection_.ties_before += precedes(rank, owner) ? keys.count(rank, target_key) : 0;
    });
  }

  MOESAIC_HOST_DEVICE void produce(Pass pass, uint64_t* message) {
    const int words = problem_.words(pass);
    if (pass.kind == Pass::Ties) return worker_.on_leader([&] { *message = selection_.own_ties; });
    if (pass.kind == Pass::Max) return produce_max(message, words);
    if (pass.kind == Pass::Best || !selection_.wants(pass))
      worker_.for_each(words, [&](int i) { message[i] = 0; });
    if (pass.kind == Pass::Best) return produce_best(reinterpret_cast<BestHeader*>(message));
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
    worker_.on_leader([&] { sign_max_words(worker_.words, fingerprint()); });
    copy(message, worker_.words, words);
  }

  MOESAIC_HOST_DEVICE void produce_best(BestHeader* header) {
    if (!selection_.is_live()) return worker_.on_leader([&] { *header = signed_header(0, 0, 0); });
    const KeyFormat format = selection_.format;
    const bool owner = vocabulary().holds(selection_.target);
    // As "all" keeps whole ties, the search leaves their number in `ties_kept`.
    worker_.on_leader([&] { selection_.ties = FilterTies::All; });
    worker_.list_best(header + 1);
    const bool listed = owner && selection_.is_live() && selection_.target_logit >= selection_.threshold;
    const uint32_t ties_before = listed ? worker_.count_ties_before() : 0;
    worker_.on_leader([&] {
      // A shard whose best logit is not finite sends only that one. NaN and +inf spoil the row; -inf adds
      // nothing.
      const bool live = selection_.is_live();
      const uint32_t last_key_count = live ? selection_.ties_kept : 1;
      const uint32_t target_key = owner ? format.key(selection_.target_logit) : 0;
      store_key(header + 1, format, problem_.gathered_keys() - 1,
                format.key(live ? selection_.threshold : selection_.full_top));
      selection_.begin(problem_.call, problem_.first_token + index_);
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

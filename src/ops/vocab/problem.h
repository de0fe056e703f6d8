// The log-prob kernels' arguments.
#pragma once

#include "core/backend.h"
#include "core/rows.h"
#include "moesaic/log_probs.h"
#include "ops/vocab/pass.h"
#include "ops/vocab/plan.h"

namespace moesaic {

// The logits of one rank, and what the forward and backward pass both need to know of a token.
struct Vocabulary {
  Rows logits;
  KeyFormat format;
  int64_t tokens;
  int64_t width;
  int columns;  // of `width`, those that are not padding
  int64_t start;
  int64_t size;
  Values targets;
  bool replays;
  Values kept;
  int64_t kept_count;
  FilterTies ties;
  bool full_entropy;

  MOESAIC_HOST_DEVICE int64_t kept_id(int64_t token, int64_t i) const {
    return load_index(kept.rows.at(token), kept.dtype, i);
  }
  MOESAIC_HOST_DEVICE bool holds(int64_t id) const { return id >= start && id - start < columns && id >= 0; }
  MOESAIC_HOST_DEVICE bool prefers_high_ids() const { return ties != FilterTies::Lowest; }
};

enum class Outcome : int32_t { Ignored, Invalid, TargetOutside, TargetInside };

// What the backward pass knows of a token. A logit is kept if it is above `threshold`, or on it and among
// this rank's first `ties_kept` in order of preference; -1 keeps them all.
struct Saved {
  Tempering tempering;
  float log_sum;       // base 2, over the kept set
  float full_top;      // the whole row's best logit
  float full_log_sum;  // base 2, over the whole row
  float entropy;
  float threshold;
  int32_t ties_kept;
  Outcome outcome;
};
static_assert(sizeof(Saved) == kLogProbsSavedWords * sizeof(int32_t));

struct LogProbsProblem {
  Vocabulary vocabulary;
  Setting top_k;
  Setting top_p;
  Setting min_p;
  Setting temperature;
  int64_t ignore_index;
  FilterOrder order;
  bool keep_target;
  bool with_entropy;
  float* log_probs;
  float* entropy;
  Saved* saved;
  CpuListPlan lists;  // CPU only, like the next
  uint32_t* scratch;  // `lists.words()` for each worker

  template <Backend>
  void run(const Context& context) const;
};

struct SampleProblem {
  LogProbsProblem filter;  // without targets; it has the outputs that scoring has too
  Values uniform;
  int max_kept;  // 0 if the set is not asked for
  int64_t* tokens;
  int32_t* kept;

  template <Backend>
  void run(const Context& context) const;
};

inline constexpr int kMaxGatheredKeys = 64;

// A shard's LocalTopK message for one token. Slot k - 1 of its keys holds the shard's k-th best, the other
// slots the keys above that, or 0.
struct BestHeader {
  // A count needs 22 bits. The fingerprint takes the rest, so that the message does not grow.
  uint32_t last_key_count : 22;
  uint32_t fingerprint_low : 10;
  uint32_t target_key;  // 0 unless this shard holds the target
  uint32_t ties_before : 22;
  uint32_t fingerprint_high : 10;
};
static_assert(kMaxVocabulary < 1 << 22);

// Absorbs the ranks' combined result of one pass, then makes this rank's message for the next.
struct StageProblem {
  LogProbsProblem call;
  int rank;
  int ranks;
  int64_t first_token;
  int64_t tokens;
  int index;             // in stage 1, `received` ends with each rank's first and last id
  uint64_t fingerprint;  // of what all ranks must agree on for the whole call
  Pass absorbed;
  Pass produced;
  uint64_t* state;
  const uint64_t* received;
  uint64_t* message;

  MOESAIC_HOST_DEVICE int gathered_keys() const { return static_cast<int>(call.top_k.scalar); }
  MOESAIC_HOST_DEVICE int words(Pass pass) const {
    const Vocabulary& vocabulary = call.vocabulary;
    switch (pass.kind) {
      case Pass::Max:
        return vocabulary.replays ? 4 : 2;
      case Pass::Total:
        return vocabulary.full_entropy ? 4 : 1 + static_cast<int>(call.with_entropy);
      case Pass::LocalTopK:
        return static_cast<int>(
            ceil_div(sizeof(BestHeader) + gathered_keys() * vocabulary.format.bits() / 8, 8));
      case Pass::RowMass:
      case Pass::Ties:
        return 1;
      default:
        return kBinWords + static_cast<int>(pass.is_last_digit());
    }
  }
  MOESAIC_HOST_DEVICE int64_t message_words(Pass pass) const {
    const int bounds =
        pass.kind == Pass::Max ? 2 * ranks : 2 * static_cast<int>(pass.kind == Pass::LocalTopK);
    return tokens * words(pass) + bounds;
  }

  template <Backend>
  void run(const Context& context) const;
};

struct LogProbsBackwardProblem {
  Vocabulary vocabulary;
  Values grad_log_probs;
  Values grad_entropy;
  const Saved* saved;
  void* grad_logits;
  Saved* next_saved;  // or null; see log_probs_slice_backward

  template <Backend>
  void run(const Context& context) const;
};

}  // namespace moesaic

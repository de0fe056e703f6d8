// The log-prob kernels' arguments.
#pragma once

#include "core/backend.h"
#include "core/rows.h"
#include "log_probs/sweep.h"
#include "moesaic/log_probs.h"

namespace moesaic {

struct Setting {
  Values values;
  double scalar;

  MOESAIC_SHARED double at(int64_t token) const { return values.number_or(token, scalar); }
};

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

  MOESAIC_SHARED int64_t kept_id(int64_t token, int64_t i) const {
    return load_index(kept.rows.at(token), kept.dtype, i);
  }
  MOESAIC_SHARED bool holds(int64_t id) const { return id >= start && id - start < columns && id >= 0; }
  MOESAIC_SHARED bool prefers_high_ids() const { return ties != FilterTies::Lowest; }
};

enum class Outcome : int32_t { Ignored, Invalid, TargetOutside, TargetInside };

// What the backward pass knows of a token. A logit is kept if it is above `edge`, or on it and among this
// rank's first `ties_kept` in order of preference; -1 keeps them all.
struct Saved {
  Tempering tempering;
  float log_sum;  // in bits, like the next two
  float full_top;
  float full_log_sum;
  float entropy;
  float edge;
  int32_t ties_kept;
  Outcome outcome;
};
static_assert(sizeof(Saved) == kLogProbsSavedWords * sizeof(int32_t));

struct LogProbsTask {
  Vocabulary vocabulary;
  Setting top_k;
  Setting top_p;
  Setting min_p;
  Setting temperature;
  int64_t ignore_index;
  bool keep_target;
  bool with_entropy;
  float* log_probs;
  float* entropy;
  Saved* saved;
  uint32_t* scratch;  // CPU only: scratch_words() for each worker

  static constexpr int64_t kShortKeys = 1 << 16;
  // Counting each 16-bit value pays once a row is much longer than the scan of the counts.
  bool counts_values() const {
    return vocabulary.format.bits() == 16 && vocabulary.columns >= kShortKeys / 8;
  }
  int64_t list_capacity() const {
    return round_up(counts_values() ? kShortKeys : vocabulary.columns, 16) + 16;
  }
  int64_t scratch_words() const { return 2 * list_capacity() + (counts_values() ? kShortKeys : 0); }

  template <Backend>
  void run(const Context& context) const;
};

inline constexpr int kMostGatheredKeys = 64;

// A shard's Best message for one token. Slot k - 1 of its keys holds the shard's k-th best, the other slots
// the keys above that, or 0.
struct BestHeader {
  uint32_t last_key_count;
  uint32_t target_key;  // 0 unless this shard holds the target
  uint32_t ties_before;
};

// Absorbs the ranks' combined result of one sweep, then makes this rank's message for the next.
struct StageTask {
  LogProbsTask call;
  int rank;
  int ranks;
  int64_t first_token;
  int64_t tokens;
  int index;  // in stage 1, `received` ends with each rank's first and last id
  Sweep absorbed;
  Sweep produced;
  uint64_t* state;
  const uint64_t* received;
  uint64_t* message;

  MOESAIC_SHARED int gathered_keys() const { return static_cast<int>(call.top_k.scalar); }
  MOESAIC_SHARED int words(Sweep sweep) const {
    const Vocabulary& vocabulary = call.vocabulary;
    switch (sweep.kind) {
      case Sweep::Extent:
        return vocabulary.replays ? 4 : 2;
      case Sweep::Total:
        return vocabulary.full_entropy ? 4 : 1 + static_cast<int>(call.with_entropy);
      case Sweep::Best:
        return static_cast<int>(
            ceil_div(sizeof(BestHeader) + gathered_keys() * vocabulary.format.bits() / 8, 8));
      case Sweep::Ties:
        return 1;
      default:
        return kBinWords + static_cast<int>(sweep.is_last_digit());
    }
  }
  MOESAIC_SHARED int64_t message_words(Sweep sweep) const {
    const int bounds =
        sweep.kind == Sweep::Extent ? 2 * ranks : 2 * static_cast<int>(sweep.kind == Sweep::Best);
    return tokens * words(sweep) + bounds;
  }

  template <Backend>
  void run(const Context& context) const;
};

struct LogProbsBackwardTask {
  Vocabulary vocabulary;
  Values grad_log_probs;
  Values grad_entropy;
  const Saved* saved;
  void* grad_logits;

  template <Backend>
  void run(const Context& context) const;
};

// The gradient of one token's logits. A distribution p with entropy H adds p * (offset + slope * log2 p).
struct RowGradient {
  struct Term {
    Tempering tempering;
    float log_sum;
    float offset;
    float slope;

    template <class F>
    MOESAIC_SHARED F at(F logit) const {
      const F log_p = tempering.exponent(logit) - log_sum;
      const F factor = Math<F>::fma(log_p, Math<F>::splat(slope), Math<F>::splat(offset));
      // Adding 0 turns -0 into 0, so it makes no difference whether a weightless logit counts as kept.
      return Math<F>::fma(Math<F>::exp2(log_p), factor, F{});
    }
  };
  Term kept{};
  Term full{};
  bool has_full = false;
  float at_target = 0;

  MOESAIC_SHARED RowGradient(const LogProbsBackwardTask& task, int64_t token, const Saved& saved) {
    const float inverse_temperature = saved.tempering.rate * kLn2;
    const float grad_entropy = task.grad_entropy.number_or(token, 0.F) * inverse_temperature;
    if (saved.outcome == Outcome::TargetInside)
      at_target = task.grad_log_probs.number_or(token, 0.F) * inverse_temperature;
    kept = {saved.tempering, saved.log_sum, -at_target, 0};
    full = {{saved.full_top, saved.tempering.rate}, saved.full_log_sum, 0, 0};
    has_full = task.vocabulary.full_entropy && task.grad_entropy;
    const float offset = -grad_entropy * saved.entropy;
    const float slope = -grad_entropy * kLn2;
    if (has_full) {
      full.offset = offset;
      full.slope = slope;
    } else {
      kept.offset += offset;
      kept.slope = slope;
    }
  }

  template <class F, class Mask>
  MOESAIC_SHARED F at(F logit, Mask is_kept) const {
    const F grad = is_kept ? kept.at(logit) : F{};
    return has_full ? grad + full.at(logit) : grad;
  }
};

}  // namespace moesaic

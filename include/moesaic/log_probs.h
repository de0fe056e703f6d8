// Log-probabilities of targets under a filtered distribution. docs/log_probs.md has the rules.
//
// The kept set is found without a sort, from integer masses, so the bits are the same however the vocabulary
// is sharded.
#pragma once

#include "moesaic/core.h"

namespace moesaic {

enum class FilterTies : std::uint8_t { Highest, Lowest, All };
/// `Joint` measures top-p on the whole row and intersects it with top-k.
enum class FilterOrder : std::uint8_t { TopKFirst, Joint };
enum class Entropy : std::uint8_t { Filtered, Full };

struct LogProbsOptions {
  PerToken top_k = 0.0;
  PerToken top_p = 1.0;
  PerToken min_p = 0.0;
  PerToken temperature = 1.0;
  FilterTies ties = FilterTies::Highest;
  std::optional<View> kept;  ///< [..., K], distinct ids padded with -1: replay this set instead of filtering.
  bool keep_target = false;
  std::int64_t ignore_index = -100;
  std::optional<std::int64_t> vocab_size;
  Entropy entropy = Entropy::Filtered;
  FilterOrder order = FilterOrder::TopKFirst;
};

inline constexpr int kLogProbsSavedWords = 9;
inline constexpr int kLogProbsStateWords = 56;

struct LogProbsOutputs {
  Output log_probs;  ///< float32, like targets.
  Output entropy;    ///< The same; optional.
  Output saved;      ///< int32 [..., kLogProbsSavedWords], for the backward pass; optional.
};

/// From logits [..., V] and int32 or int64 targets [...].
MOESAIC_API void log_probs(const Context& context, const View& logits, const View& targets,
                           const LogProbsOptions& options, const LogProbsOutputs& outputs);

/// This rank's run of the vocabulary. Shards are equal unless `vocab_start` is given.
struct Shard {
  int rank = 0;
  int ranks = 1;
  std::optional<std::int64_t> vocab_start;
};

/// What the ranks must do with their int64 messages. `Gather` concatenates them in rank order.
enum class Collective : std::uint8_t { None, Max, Sum, Gather };

struct LogProbsStage {
  int index = 0;
  std::int64_t first_token = 0;  ///< Among the flattened tokens, for working in chunks.
  View state;                    ///< int64 [tokens of the chunk, kLogProbsStateWords], kept between stages.
  std::optional<View> received;  ///< The result of the last collective.
};

/// One local step of `log_probs` over a sharded vocabulary. Call it with index 0, 1, 2, ... and run the
/// collective that it returns on `message`, until it returns None. That call fills `outputs`, for the chunk's
/// tokens as one dimension. Every rank passes the same options and asks for the same outputs at every stage.
/// If the ranks' targets or options differ, stage 1 throws on all of them; on CUDA those tokens become NaN.
MOESAIC_API Collective log_probs_stage(const Context& context, const View& logits, const View& targets,
                                       const LogProbsOptions& options, const Shard& shard,
                                       const LogProbsStage& stage, const Output& message,
                                       const LogProbsOutputs& outputs);

/// The gradient of this rank's logits, in their dtype. It needs no collective.
MOESAIC_API void log_probs_backward(const Context& context, const std::optional<View>& grad_log_probs,
                                    const std::optional<View>& grad_entropy, const View& logits,
                                    const View& targets, const LogProbsOptions& options, const Shard& shard,
                                    const View& saved, const Output& grad_logits);

}  // namespace moesaic

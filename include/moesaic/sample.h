// Drawing tokens from the filtered distribution that `log_probs` scores. docs/log_probs.md has the rules.
#pragma once

#include "moesaic/log_probs.h"

namespace moesaic {

/// The filters are those of LogProbsOptions.
struct SampleOptions {
  PerToken top_k = 0.0;
  PerToken top_p = 1.0;
  PerToken min_p = 0.0;
  PerToken temperature = 1.0;
  FilterTies ties = FilterTies::Highest;
  FilterOrder order = FilterOrder::TopKFirst;
  std::optional<std::int64_t> max_kept;  ///< A larger set is cut to this many of its best before the draw.
  std::optional<std::int64_t> vocab_size;
};

struct SampleOutputs {
  Output log_probs;  ///< float32 [...]: the bits that `log_probs` gives for the drawn token.
  Output tokens;     ///< int64 [...]; -1 where the log-probability is NaN.
  Output kept;       ///< int32 [..., max_kept], padded with -1; optional.
  Output saved;      ///< As in LogProbsOutputs; optional.
};

/// From logits [..., V] and `uniform` [...], float32 or float64, from 0 to 1.
MOESAIC_API void sample(const Context& context, const View& logits, const View& uniform,
                        const SampleOptions& options, const SampleOutputs& outputs);

/// The gradient of the log-probabilities, with the tokens and the kept set held constant.
MOESAIC_API void sample_backward(const Context& context, const View& grad_log_probs, const View& logits,
                                 const View& tokens, const SampleOptions& options, const View& saved,
                                 const Output& grad_logits);

}  // namespace moesaic

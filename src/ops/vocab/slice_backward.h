// The step of `linear_log_probs`' backward pass. It is not part of the API.
#pragma once

#include "moesaic/log_probs.h"

namespace moesaic {

// `log_probs_backward` for one slice of a shard, where the slices come in their order of preference among
// equal logits. `next_saved`, which is optional, is `saved` for the next slice: without the ties that this
// one kept.
void log_probs_slice_backward(const Context& context, const std::optional<View>& grad_log_probs,
                              const std::optional<View>& grad_entropy, const View& logits,
                              const View& targets, const LogProbsOptions& options, const Shard& shard,
                              const View& saved, const Output& grad_logits, const Output& next_saved);

}  // namespace moesaic

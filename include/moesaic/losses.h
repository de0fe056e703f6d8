// Router losses over the logits [..., E] of one or more layers. docs/losses.md has the formulas.
//
// Results repeat exactly. Ranks that hold different tokens call `*_statistics`, add up the results with one
// all-reduce, and pass the sum to `finish_loss`.
#pragma once

#include <span>

#include "moesaic/core.h"

namespace moesaic {

enum class LossScope : std::uint8_t { Pooled, Layer, Sequence };

struct BalanceOptions {
  std::optional<View> mask;  ///< One weight per token of a layer, finite and 0 or more.
  Score score = Score::Softmax;
  LossScope scope = LossScope::Pooled;
  std::span<const View>
      ids;  ///< [..., top_k] for each layer: count these picks, not the top-k logits. -1 is none.
};

/// `loss` is a float32 scalar. The optional float32 `coefficients`, which the backward pass needs, are [S, E]
/// for the balance loss and [1, 1] for the z-loss. S is 1, the layers, or layers times sequences, by scope.
MOESAIC_API void balance_loss(const Context& context, std::span<const View> logits, std::int64_t top_k,
                              const BalanceOptions& options, const Output& loss,
                              const Output& coefficients = {});
MOESAIC_API void z_loss(const Context& context, std::span<const View> logits, const std::optional<View>& mask,
                        const Output& loss, const Output& coefficients = {});

/// `statistics` are float64: [S, 2E + 1] for the balance loss and [1, 2] for the z-loss.
MOESAIC_API void balance_loss_statistics(const Context& context, std::span<const View> logits,
                                         std::int64_t top_k, const BalanceOptions& options,
                                         const Output& statistics);
MOESAIC_API void z_loss_statistics(const Context& context, std::span<const View> logits,
                                   const std::optional<View>& mask, const Output& statistics);

/// With `own`, this rank's statistics, the loss is this rank's additive share.
MOESAIC_API void finish_loss(const Context& context, const View& total, const std::optional<View>& own,
                             const Output& loss, const Output& coefficients = {});

/// `grad_logits` is [rows of all layers, E], one layer after another, in the dtype of the logits. It is this
/// rank's slice of the gradient of one loss. If every rank differentiates its own copy of the whole loss,
/// pass the sum of their `grad_loss`.
MOESAIC_API void balance_loss_backward(const Context& context, const View& grad_loss,
                                       std::span<const View> logits, const BalanceOptions& options,
                                       const View& coefficients, const Output& grad_logits);
MOESAIC_API void z_loss_backward(const Context& context, const View& grad_loss, std::span<const View> logits,
                                 const std::optional<View>& mask, const View& coefficients,
                                 const Output& grad_logits);

}  // namespace moesaic

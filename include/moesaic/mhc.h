// Manifold-constrained hyper-connections. docs/mhc.md has the formulas.
//
// A residual is [..., n, H], with n from 1 to 8. A token's results do not depend on the batch, and weight
// gradients repeat exactly. Outputs of the residual's dtype must be aligned to 16 bytes; all others are
// float32.
#pragma once

#include "moesaic/core.h"

namespace moesaic {

struct MhcWeights {
  View fn;                          ///< [2n + n*n, n*H]; for the head [n, n*H]
  View scale;                       ///< [3]; for the head [1]
  View base;                        ///< One per row of fn.
  std::optional<View> norm_weight;  ///< [H]: RMSNorm on the layer input.
};

struct MhcOptions {
  double rms_eps = 1e-6;
  double hc_eps = 1e-6;
  std::int64_t sinkhorn_iters = 20;
  double norm_eps = 1e-6;
  std::optional<View> pre;  ///< [..., n]: the shifted form collapses with these weights instead of its own.
};

/// A sublayer's output, and how it joins the streams.
struct MhcUpdate {
  View x;     ///< [..., H]
  View post;  ///< [..., n, 1] or [..., n]
  View comb;  ///< [..., n, n], source stream first
};

struct MhcPreOutputs {
  Output layer_input;  ///< [..., H]
  Output post;         ///< [..., n, 1]
  Output comb;         ///< [..., n, n]
  Output pre;          ///< [..., n]; optional.
  Output saved;        ///< [..., rows of fn + 1], for the backward pass; optional.
};

MOESAIC_API void mhc_pre(const Context& context, const View& residual, const MhcWeights& weights,
                         const MhcOptions& options, const MhcPreOutputs& outputs);

MOESAIC_API void mhc_post(const Context& context, const MhcUpdate& update, const View& residual,
                          const Output& new_residual);

/// `mhc_post` and then `mhc_pre`, bit for bit, in one pass over memory.
MOESAIC_API void mhc_post_pre(const Context& context, const MhcUpdate& update, const View& residual,
                              const MhcWeights& weights, const MhcOptions& options,
                              const Output& new_residual, const MhcPreOutputs& outputs);

/// The collapse of `mhc_pre` alone.
MOESAIC_API void mhc_head(const Context& context, const View& residual, const MhcWeights& weights,
                          const MhcOptions& options, const Output& hidden, const Output& saved = {});

/// A collapse whose weights are known beforehand.
struct MhcCollapse {
  View pre;                         ///< [..., n]
  std::optional<View> norm_weight;  ///< [H]: RMSNorm on the layer input.
  double norm_eps = 1e-6;
};

/// The new residual and the layer input of `mhc_post_pre` with `MhcOptions::pre`, bit for bit.
MOESAIC_API void mhc_post_collapse(const Context& context, const MhcUpdate& update, const View& residual,
                                   const MhcCollapse& collapse, const Output& new_residual,
                                   const Output& layer_input);

struct MhcCoefficients {
  Output pre;    ///< [..., n]
  Output post;   ///< [..., n, 1]
  Output comb;   ///< [..., n, n]
  Output saved;  ///< [..., rows of fn + 1], for the backward pass; optional.
};

/// The coefficients of `mhc_pre`, bit for bit. Nothing is collapsed, so `weights.norm_weight` and
/// `options.pre` must be absent.
MOESAIC_API void mhc_coefficients(const Context& context, const View& residual, const MhcWeights& weights,
                                  const MhcOptions& options, const MhcCoefficients& outputs);

/// The gradients that arrive at the outputs. An absent one is zero.
struct MhcOutputGradients {
  std::optional<View> layer_input;  ///< Required with `norm_weight` or `MhcOptions::pre`.
  std::optional<View> post;
  std::optional<View> comb;
  std::optional<View> pre;
  std::optional<View> residual;  ///< From the residual's other uses; added to its gradient.
};

/// Each has the shape of its input. The last two are optional.
struct MhcPreGradients {
  Output residual;
  Output fn;
  Output scale;
  Output base;
  Output norm_weight;
  Output pre;
};

/// Also serves `mhc_coefficients`, and `mhc_head`, which it tells by the size of `scale`.
MOESAIC_API void mhc_pre_backward(const Context& context, const MhcOutputGradients& incoming,
                                  const View& residual, const MhcWeights& weights, const MhcOptions& options,
                                  const View& saved, const MhcPreGradients& gradients);

struct MhcUpdateGradients {
  Output x;
  Output post;
  Output comb;
};

MOESAIC_API void mhc_post_backward(const Context& context, const View& grad_new_residual,
                                   const MhcUpdate& update, const View& residual, const Output& grad_residual,
                                   const MhcUpdateGradients& update_gradients);

/// `incoming.residual` arrives at `new_residual`, and `gradients.residual` is that of `residual`.
MOESAIC_API void mhc_post_pre_backward(const Context& context, const MhcOutputGradients& incoming,
                                       const MhcUpdate& update, const View& residual,
                                       const View& new_residual, const MhcWeights& weights,
                                       const MhcOptions& options, const View& saved,
                                       const MhcPreGradients& gradients,
                                       const MhcUpdateGradients& update_gradients);

struct MhcCollapseGradients {
  Output pre;
  Output norm_weight;  ///< Optional.
};

MOESAIC_API void mhc_post_collapse_backward(const Context& context, const View& grad_new_residual,
                                            const View& grad_layer_input, const MhcUpdate& update,
                                            const View& residual, const View& new_residual,
                                            const MhcCollapse& collapse, const Output& grad_residual,
                                            const MhcUpdateGradients& update_gradients,
                                            const MhcCollapseGradients& collapse_gradients);

}  // namespace moesaic

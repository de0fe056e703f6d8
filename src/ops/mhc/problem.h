// The hyper-connection kernels' arguments.
#pragma once

#include "core/backend.h"
#include "ops/mhc/gates.h"
#include "ops/mhc/plan.h"

namespace moesaic {

struct MhcPostProblem {
  MhcShape shape;
  Streams residual;
  Rows x;
  const float* post;
  const float* comb;
  void* new_residual;

  template <Backend>
  void run(const Context& context) const;
};

struct MhcPostCollapseProblem {
  MhcPostProblem update;
  const float* pre;
  MhcNorm norm;
  void* layer_input;
  MhcPostCollapsePlan plan;  // for CUDA

  template <Backend>
  void run(const Context& context) const;
};

struct MhcPostBackwardProblem {
  MhcPostProblem forward;
  Streams grad;
  void* grad_x;
  void* grad_residual;
  float* grad_post;
  float* grad_comb;
  // After mhc_post_collapse, stream j's gradient is `grad` plus pre[j] times the collapsed row's, rounded.
  // The collapsed row's gradient may lie in `grad_x`, so that is written last.
  const float* pre;
  Rows grad_collapsed;

  template <Backend>
  void run(const Context& context) const;
};

// With `mixes`, the problem starts from `update` and `residual` is its result.
struct MhcPreProblem {
  MhcShape shape;
  bool mixes;
  MhcPostProblem update;
  Streams residual;
  Gates gates;
  bool collapses = true;  // without it, there are only the coefficients
  void* layer_input;
  float* post;
  float* comb;
  float* pre;
  float* saved;
  // The rest is for CUDA.
  MhcForwardPlan plan;
  int collapse_warps = kMinCollapseWarps;
  float* partials;     // [tokens, slices, sums_width], from the projection kernel to the collapse kernel
  uint64_t* exchange;  // in their place, the single pass's exchange buffer
  uint32_t* arrivals;  // and the counters of its co-residency check

  template <Backend>
  void run(const Context& context) const;
};

// From the layer input's gradient, through the norm, to that of the collapse weights: dot products over each
// token's row.
struct MhcCollapseBackwardProblem {
  MhcShape shape;
  Streams residual;
  Gates gates;         // with `given_pre`, only that and the norm are read
  const float* saved;  // otherwise, the weights are made again from these sums
  Rows grad_layer_input;
  float* grad_weights;  // [tokens, n]
  // The rest is for a norm.
  void* grad_collapsed;           // the gradient in front of it
  int64_t grad_collapsed_stride;  // between tokens, in elements
  int64_t norm_run;               // tokens whose terms of norm_weight's gradient are added up together
  float* norm_terms;              // [runs, H]

  MOESAIC_HOST_DEVICE float weight(int64_t token, int stream) const {
    const float* sums = saved != nullptr ? saved + token * gates.sums_width() : nullptr;
    return gates.collapse_weight(token, sums, stream);
  }
  Rows collapsed_gradient() const {
    if (!gates.norm) return grad_layer_input;
    return {static_cast<const char*>(grad_collapsed), grad_collapsed_stride * size_of(shape.dtype)};
  }

  template <Backend>
  void run(const Context& context) const;
};

// What follows the collapse's backward pass, in two steps.
//   1. For each token, back through the gates to its `terms` (gates_backward.h).
//   2. For each column, the gradient of the residual (dgrad) and that of fn (wgrad).
struct MhcPreBackwardProblem {
  MhcShape shape;
  Streams residual;
  Gates gates;
  const float* saved;
  // These two come from the collapse's backward pass, and are null if nothing was collapsed.
  Rows grad_collapsed;
  const float* grad_collapse_weights;
  const float* grad_post;
  const float* grad_comb;
  const float* grad_pre;
  Streams grad_through;  // what the residual's other uses add to its gradient
  void* grad_residual;
  float* terms;  // [tokens, terms_width]: gradients of the projections, collapse weights, residual's gain
  float* gate_terms;  // [tokens, rows + 3]: each token's term of the gradients of base, then of scale
  MhcBackwardPlan plan;
  float* term_peaks;   // [gate runs, rows]: the largest magnitude of each row's terms, if the plan needs it
  float* fn_partials;  // [chunks, rows, n H]
  // With `mixes`, which needs the 16-bit kernel, the gradient goes on through `update`. `grad_residual`
  // is then that of its residual, and the gradients of its post and comb are partial sums, [spans, tokens,
  // ...].
  bool mixes;
  MhcPostBackwardProblem update;

  MOESAIC_HOST_DEVICE float* fn_partial(int64_t chunk, int row, int stream) const {
    return fn_partials + shape.offset(chunk * gates.rows + row, stream);
  }
  MOESAIC_HOST_DEVICE int gate_terms_width() const { return gates.rows + 3; }
  MOESAIC_HOST_DEVICE int terms_width() const {
    return static_cast<int>(round_up(gates.rows + gates.streams + 1, 4));
  }

  template <Backend>
  void run(const Context& context) const;
};

}  // namespace moesaic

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

struct MhcPostBackwardProblem {
  MhcPostProblem forward;
  Streams grad;
  void* grad_x;
  void* grad_residual;
  float* grad_post;
  float* grad_comb;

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
  void* layer_input;
  float* post;
  float* comb;
  float* pre;
  float* saved;
  // The rest is for CUDA.
  MhcForwardPlan plan;
  float* partials;     // [tokens, slices, sums_width], from the projection kernel to the collapse kernel
  uint64_t* exchange;  // in their place, the single pass's exchange buffer
  uint32_t* arrivals;  // and a counter for each of its split-K groups

  template <Backend>
  void run(const Context& context) const;
};

// It runs in three steps.
//   1. For each token, the gradient of the collapse weights: a dot product over the row.
//   2. For each token, back through the gates to its `terms` (gates_backward.h).
//   3. For each column, the gradient of the residual (dgrad) and that of fn (wgrad).
struct MhcPreBackwardProblem {
  MhcShape shape;
  Streams residual;
  Gates gates;
  const float* saved;
  Rows grad_layer_input;
  const float* grad_post;
  const float* grad_comb;
  const float* grad_pre;
  Streams grad_through;  // what the residual's other uses add to its gradient
  void* grad_residual;
  float* grad_collapse;  // [tokens, n]
  // With a norm: the gradient in front of it, and each token's term of norm_weight's gradient.
  void* grad_collapsed;
  float* norm_terms;
  float* terms;  // [tokens, terms_width]: gradients of the projections, collapse weights, residual's gain
  float* gate_terms;  // [tokens, rows + 3]: each token's term of the gradients of base, then of scale
  MhcBackwardPlan plan;
  float* fn_partials;        // [chunks, rows, n H]
  Rows grad_collapsed_rows;  // `grad_collapsed` with a norm, else `grad_layer_input`
  // With `mixes`, which needs the tensor-core kernel, the gradient goes on through `update`. `grad_residual`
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
  template <class T>
  MOESAIC_HOST_DEVICE const T* collapsed_gradient(int64_t token) const {
    return grad_collapsed_rows.at<T>(token);
  }

  template <Backend>
  void run(const Context& context) const;
};

}  // namespace moesaic

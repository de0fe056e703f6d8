// The backward pass through one token's gates and Sinkhorn, on one thread of either back end.
#pragma once

#include "ops/mhc/problem.h"

namespace moesaic {

// It reads everything before it writes anything. A load cannot pass a store that might alias it, and waiting
// for each load in turn would take most of this step's time.
template <int N>
class GatesBackward {
 public:
  using Tape = typename Sinkhorn<N>::Tape;

  MOESAIC_HOST_DEVICE GatesBackward(const MhcPreBackwardProblem& problem, int64_t token)
      : problem_(problem),
        gates_(problem.gates),
        token_(token),
        n_{gates_.streams},
        sums_(problem.saved + token * gates_.sums_width()),
        inverse_rms_(gates_.inverse_rms(sums_[gates_.rows])),
        sinkhorn_(n_(), gates_.hc_eps, gates_.sinkhorn_iters) {}

  MOESAIC_HOST_DEVICE void run(Tape& tape) const {
    float weights[kMax];
    LogitGradients grads{};
    const float* grad_collapse = gates_.given_pre == nullptr ? problem_.grad_collapse_weights : nullptr;
    for (int i = 0; i < n_(); ++i) {
      weights[i] = gates_.collapse_weight(token_, sums_, i);
      grads.pre[i] = slope(i) * (incoming(problem_.grad_pre, n_(), i) + incoming(grad_collapse, n_(), i));
    }
    if (!gates_.is_head()) through_post_and_comb(grads, tape);
    write_terms(grads, weights);
  }

 private:
  static constexpr int kMax = StreamCount<N>::kMax;
  struct LogitGradients {
    float pre[kMax];
    float post[kMax];
    typename Sinkhorn<N>::Matrix comb;
  };

  MOESAIC_HOST_DEVICE float incoming(const float* grads, int width, int i) const {
    return grads != nullptr ? grads[token_ * width + i] : 0;
  }
  MOESAIC_HOST_DEVICE float slope(int row) const {
    return sigmoid(gates_.logit(sums_, row)) * sigmoid(-gates_.logit(sums_, row));
  }

  MOESAIC_HOST_DEVICE void through_post_and_comb(LogitGradients& grads, Tape& tape) const {
    const int n = n_();
    for (int i = 0; i < n; ++i) grads.post[i] = 2 * slope(n + i) * incoming(problem_.grad_post, n, i);
    typename Sinkhorn<N>::Matrix logits;
    sinkhorn_.each_entry([&](int i) {
      logits[i] = Gates::logit(sums_[2 * n + i], inverse_rms_, gates_.scale.floats()[2],
                               gates_.base.floats()[2 * n + i]);
      grads.comb[i] = incoming(problem_.grad_comb, n * n, i);
    });
    sinkhorn_.backward(logits, grads.comb, tape);
  }

  // Calls `body(part, row of fn, gradient of its logit)`.
  template <class Body>
  MOESAIC_HOST_DEVICE void each_row(const LogitGradients& grads, const Body& body) const {
    for (int i = 0; i < n_(); ++i) body(0, i, grads.pre[i]);
    if (gates_.is_head()) return;
    for (int i = 0; i < n_(); ++i) body(1, n_() + i, grads.post[i]);
    sinkhorn_.each_entry([&](int i) { body(2, 2 * n_() + i, grads.comb[i]); });
  }

  MOESAIC_HOST_DEVICE void write_terms(const LogitGradients& grads, const float* weights) const {
    float scale[3] = {};
    float grad_scale[3] = {};
    each_row(grads, [&](int part, int row, float grad) {
      scale[part] = gates_.scale.floats()[part];
      grad_scale[part] += grad * (sums_[row] * inverse_rms_);
    });
    float* terms = problem_.terms + token_ * problem_.terms_width();
    float* gate_terms = problem_.gate_terms + token_ * problem_.gate_terms_width();
    each_row(grads, [&](int part, int row, float grad) {
      gate_terms[row] = grad;
      terms[row] = grad * scale[part] * inverse_rms_;
    });
    for (int i = 0; i < n_(); ++i) terms[gates_.rows + i] = weights[i];
    const float through_norm = grad_scale[0] * scale[0] + grad_scale[1] * scale[1] + grad_scale[2] * scale[2];
    terms[gates_.rows + n_()] = -through_norm * inverse_rms_ * inverse_rms_ * gates_.inverse_size;
    // The next step fetches the padding along with the terms.
    for (int i = gates_.rows + n_() + 1; i < problem_.terms_width(); ++i) terms[i] = 0;
    for (int part = 0; part < 3; ++part) gate_terms[gates_.rows + part] = grad_scale[part];
  }

  const MhcPreBackwardProblem& problem_;
  const Gates& gates_;
  int64_t token_;
  StreamCount<N> n_;
  const float* sums_;
  float inverse_rms_;
  Sinkhorn<N> sinkhorn_;
};

}  // namespace moesaic

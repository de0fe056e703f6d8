#include <algorithm>

#include "ops/mhc/cpu/token.h"
#include "ops/mhc/gates_backward.h"

namespace moesaic {
namespace {

using namespace cpu;

constexpr int kSpan = 128;  // columns whose part of fn and of its gradient stay in L1 across all tokens
constexpr int kBlockTokens = 4;

// `grad_of(j, column, count)` is the gradient of the new residual's stream j.
template <class T, int N, class Grad>
void post_backward_token(const MhcPostBackwardProblem& problem, StreamCount<N> n, int64_t token,
                         const Grad& grad_of) {
  constexpr int kMax = StreamCount<N>::kMax;
  const MhcPostProblem& forward = problem.forward;
  const MhcShape& shape = forward.shape;
  // The update is one more source, and post its row of comb.
  for (int source = 0; source <= n(); ++source) {
    const bool is_update = source == n();
    const T* values = is_update ? forward.x.at<T>(token) : forward.residual.at<T>(token, source);
    const int64_t row = is_update ? token * n() : (token * n() + source) * n();
    const float* weights = (is_update ? forward.post : forward.comb) + row;
    T* output = is_update ? static_cast<T*>(problem.grad_x) + token * shape.hidden
                          : static_cast<T*>(problem.grad_residual) + shape.offset(token, source);
    Floats dots[kMax] = {};
    for_each_vector(shape.hidden, [&](int64_t i, int count) {
      Floats sum{};
      for (int j = 0; j < n(); ++j) {
        const Floats grad = grad_of(j, i, count);
        dots[j] = fma(grad, load(values + i, count), dots[j]);
        sum = fma(splat(weights[j]), grad, sum);
      }
      store(output + i, sum, count);
    });
    for (int j = 0; j < n(); ++j)
      (is_update ? problem.grad_post : problem.grad_comb)[row + j] = sum_lanes(dots[j]);
  }
}

template <class T, int N>
void post_backward_token(const MhcPostBackwardProblem& problem, StreamCount<N> n, int64_t token) {
  const T* grad = problem.grad.at<T>(token, 0);
  const int64_t stride = problem.grad.stride;
  const auto direct = [=](int j, int64_t column, int count) {
    return load(grad + j * stride + column, count);
  };
  if (problem.pre == nullptr) return post_backward_token<T>(problem, n, token, direct);
  const T* collapsed = problem.grad_collapsed.at<T>(token);
  const float* pre = problem.pre + token * n();
  post_backward_token<T>(problem, n, token, [=](int j, int64_t column, int count) {
    return rounded<T>(fma(splat(pre[j]), load(collapsed + column, count), direct(j, column, count)));
  });
}

// Writes the gradient in front of the norm, and adds to `terms` that of its weight.
template <class T, int N>
void norm_backward_token(const MhcCollapseBackwardProblem& problem, StreamCount<N> n, int64_t token,
                         float* terms) {
  const float* norm_weight = problem.gates.norm.weight.floats();
  const int hidden = problem.shape.hidden;
  const T* residual = problem.residual.at<T>(token, 0);
  const T* grad = problem.grad_layer_input.at<T>(token);
  T* output = static_cast<T*>(problem.grad_collapsed) + token * problem.grad_collapsed_stride;
  float weights[n.kMax];
  for (int i = 0; i < n(); ++i) weights[i] = problem.weight(token, i);
  Floats squares{};
  Floats dot{};
  for_each_vector(hidden, [&](int64_t i, int count) {
    const Floats value = rounded<T>(collapse(residual + i, problem.residual.stride, n, weights, count));
    store(output + i, value, count);
    squares = fma(value, value, squares);
    dot = fma(load(grad + i, count) * load(norm_weight + i, count), value, dot);
  });
  const float inverse = problem.gates.norm.factor(sum_lanes(squares), hidden);
  const float mean = sum_lanes(dot) * inverse / static_cast<float>(hidden);
  for_each_vector(hidden, [&](int64_t i, int count) {
    const Floats normed = load(output + i, count) * inverse;
    store(terms + i, fma(load(grad + i, count), normed, load(terms + i, count)), count);
    store(output + i, (load(grad + i, count) * load(norm_weight + i, count) - normed * mean) * inverse,
          count);
  });
}

template <class T, int N>
void collapse_backward_token(const MhcCollapseBackwardProblem& problem, StreamCount<N> n, int64_t token) {
  const T* grad = problem.collapsed_gradient().at<T>(token);
  for (int stream = 0; stream < n(); ++stream) {
    const T* residual = problem.residual.at<T>(token, stream);
    Floats dot{};
    for_each_vector(problem.shape.hidden, [&](int64_t i, int count) {
      dot = fma(load(grad + i, count), load(residual + i, count), dot);
    });
    problem.grad_weights[token * n() + stream] = sum_lanes(dot);
  }
}

template <class T, int N>
void norm_backward_run(const MhcCollapseBackwardProblem& problem, StreamCount<N> n, int64_t run) {
  float* terms = problem.norm_terms + run * problem.shape.hidden;
  std::fill_n(terms, problem.shape.hidden, 0.F);
  const int64_t end = smaller((run + 1) * problem.norm_run, problem.shape.tokens);
  for (int64_t token = run * problem.norm_run; token < end; ++token) {
    norm_backward_token<T>(problem, n, token, terms);
    collapse_backward_token<T>(problem, n, token);
  }
}

template <int N>
void gates_backward_token(const MhcPreBackwardProblem& problem, StreamCount<N> /*n*/, int64_t token) {
  typename GatesBackward<N>::Tape tape;
  GatesBackward<N>(problem, token).run(tape);
}

// Compact copies: rows of fn lie a power of two apart, and would evict each other.
struct SpanWeights {
  Floats fn[kMaxProjections][kSpan / kLanes];
  Floats grad_fn[kMaxProjections][kSpan / kLanes];
};

// Tokens past the last repeat it, but add nothing to fn's gradient.
template <class T>
void pre_backward_block(const MhcPreBackwardProblem& problem, int64_t first, int stream, int column,
                        int width, SpanWeights& span) {
  const int rows = problem.gates.rows;
  int64_t tokens[kBlockTokens];
  const float* terms[kBlockTokens];
  for (int t = 0; t < kBlockTokens; ++t) {
    tokens[t] = smaller(first + t, problem.shape.tokens - 1);
    terms[t] = problem.terms + tokens[t] * problem.terms_width();
  }
  for_each_vector(width, [&](int64_t i, int count) {
    Floats values[kBlockTokens];
    Floats grads[kBlockTokens];
    for (int t = 0; t < kBlockTokens; ++t) {
      const Floats value = load(problem.residual.at<T>(tokens[t], stream) + column + i, count);
      values[t] = first + t == tokens[t] ? value : Floats{};
      grads[t] = value * terms[t][rows + problem.shape.streams];
      if (problem.grad_collapsed)
        grads[t] +=
            load(problem.grad_collapsed.at<T>(tokens[t]) + column + i, count) * terms[t][rows + stream];
      if (problem.grad_through.rows)
        grads[t] += load(problem.grad_through.at<T>(tokens[t], stream) + column + i, count);
    }
    for (int row = 0; row < rows; ++row) {
      Floats grad_fn = span.grad_fn[row][i / kLanes];
      for (int t = 0; t < kBlockTokens; ++t) {
        grads[t] = fma(splat(terms[t][row]), span.fn[row][i / kLanes], grads[t]);
        grad_fn = fma(splat(terms[t][row]), values[t], grad_fn);
      }
      span.grad_fn[row][i / kLanes] = grad_fn;
    }
    for (int t = 0; t < kBlockTokens; ++t)
      store(static_cast<T*>(problem.grad_residual) + problem.shape.offset(tokens[t], stream) + column + i,
            grads[t], count);
  });
}

template <class T>
void pre_backward_span(const MhcPreBackwardProblem& problem, int stream, int column) {
  const int width = smaller(kSpan, problem.shape.hidden - column);
  SpanWeights span{};
  for (int row = 0; row < problem.gates.rows; ++row) {
    std::memcpy(span.fn[row], problem.gates.fn.floats() + problem.shape.offset(row, stream) + column,
                width * sizeof(float));
  }
  for (int64_t first = 0; first < problem.shape.tokens; first += kBlockTokens)
    pre_backward_block<T>(problem, first, stream, column, width, span);
  for (int row = 0; row < problem.gates.rows; ++row) {
    std::memcpy(problem.fn_partials + problem.shape.offset(row, stream) + column, span.grad_fn[row],
                width * sizeof(float));
  }
}

}  // namespace

template <>
void MhcPostBackwardProblem::run<kBackend>(const Context& context) const {
  const MhcShape& shape = forward.shape;
  with_mhc_types(shape, [&](auto type, auto n) {
    parallel_for(context, shape.tokens, shape.offset(1, 0), [&](int64_t token, int /*worker*/) {
      post_backward_token<decltype(type)>(*this, n, token);
    });
  });
}

template <>
void MhcCollapseBackwardProblem::run<kBackend>(const Context& context) const {
  with_mhc_types(shape, [&](auto type, auto n) {
    using T = decltype(type);
    if (gates.norm) {
      parallel_for(context, ceil_div(shape.tokens, norm_run), shape.offset(norm_run, 0),
                   [&](int64_t run, int /*worker*/) { norm_backward_run<T>(*this, n, run); });
    } else {
      parallel_for(context, shape.tokens, shape.offset(1, 0),
                   [&](int64_t token, int /*worker*/) { collapse_backward_token<T>(*this, n, token); });
    }
  });
}

template <>
void MhcPreBackwardProblem::run<kBackend>(const Context& context) const {
  if (shape.tokens == 0) return;
  const int64_t spans = ceil_div(shape.hidden, kSpan);
  with_mhc_types(shape, [&](auto type, auto n) {
    using T = decltype(type);
    parallel_for(context, shape.tokens, 1024,
                 [&](int64_t token, int /*worker*/) { gates_backward_token(*this, n, token); });
    parallel_for(context, shape.streams * spans, 4 * shape.tokens * kSpan, [&](int64_t item, int /*worker*/) {
      pre_backward_span<T>(*this, static_cast<int>(item / spans), static_cast<int>(item % spans * kSpan));
    });
  });
}

}  // namespace moesaic

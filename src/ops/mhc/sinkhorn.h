// Sinkhorn normalisation of one token's mixing matrix and its gradient, on one thread of either back end.
#pragma once

#include "core/math.h"

namespace moesaic {

// The number of streams: N, or a run-time value when N is 0. With N known, loops unroll and arrays stay in
// registers.
template <int N>
struct StreamCount {
  static constexpr int kMax = N > 0 ? N : kMaxStreams;
  int given;

  MOESAIC_HOST_DEVICE int operator()() const { return N > 0 ? N : given; }
};

template <int N>
class Sinkhorn {
 public:
  static constexpr int kMax = StreamCount<N>::kMax;
  using Matrix = float[kMax * kMax];  // n by n, without gaps
  static constexpr int kRoundsKept = 20;
  // The divisors of some rounds, by row and by column. Its size is odd, so the tapes of a warp's threads in
  // shared memory lie in different banks.
  struct Tape {
    float divisors[kRoundsKept][2][kMax];
    float padding;
  };

  MOESAIC_HOST_DEVICE Sinkhorn(int streams, float eps, int iterations)
      : n_{streams}, eps_(eps), iterations_(iterations) {}

  // From logits, in place.
  MOESAIC_HOST_DEVICE void normalize(Matrix& m) const {
    softmax_rows(m);
    run_rounds(m, 1, [](int, int, int, float) {});
    for (int left = iterations_ - 1; left > 0; left -= kRoundsKept)
      run_on_factors(m, smaller(left, kRoundsKept));
  }

  // Turns the gradient of the result into that of the logits, which it overwrites with their softmax.
  //
  // Each step divides lines by their sums, so it is undone by multiplying, and only the sums need keeping.
  // They are kept for kRoundsKept rounds at a time, and earlier rounds are recomputed.
  MOESAIC_HOST_DEVICE void backward(Matrix& logits, Matrix& grad, Tape& tape) const {
    Matrix& probabilities = logits;
    softmax_rows(probabilities);
    for (int end = iterations_; end > 0; end -= kRoundsKept) {
      auto& divisors = tape.divisors;
      Matrix m;
      each_entry([&](int i) { m[i] = probabilities[i]; });
      run_rounds(m, end, [&](int round, int by_column, int line, float divisor) {
        divisors[round % kRoundsKept][by_column][line] = divisor;
      });
      for (int round = end - 1; round >= larger(end - kRoundsKept, 0); --round) {
        undo_step<true>(m, grad, divisors[round % kRoundsKept][1]);
        if (round > 0) undo_step<false>(m, grad, divisors[round % kRoundsKept][0]);
      }
    }
    each([&](int row) {
      const float mean = dot<false>(probabilities, grad, row);
      each([&](int k) {
        grad[at<false>(row, k)] = probabilities[at<false>(row, k)] * (grad[at<false>(row, k)] - mean);
      });
    });
  }

  template <class Body>
  MOESAIC_HOST_DEVICE void each_entry(const Body& body) const {
    each([&](int row) { each([&](int column) { body(at<false>(row, column)); }); });
  }

 private:
  template <class Body>
  MOESAIC_HOST_DEVICE void each(const Body& body) const {
    if constexpr (N > 0) {
      MOESAIC_UNROLL
      for (int i = 0; i < N; ++i) body(i);
    } else {
      MOESAIC_NO_UNROLL
      for (int i = 0; i < n_(); ++i) body(i);
    }
  }

  template <bool kColumns>
  MOESAIC_HOST_DEVICE int at(int line, int k) const {
    return kColumns ? k * n_() + line : line * n_() + k;
  }

  template <bool kColumns>
  MOESAIC_HOST_DEVICE float dot(const Matrix& a, const Matrix& b, int line) const {
    float sum = 0;
    each([&](int k) { sum = Math<float>::fma(a[at<kColumns>(line, k)], b[at<kColumns>(line, k)], sum); });
    return sum;
  }

  MOESAIC_HOST_DEVICE void softmax_rows(Matrix& m) const {
    each([&](int row) {
      float top = -kInfinity;
      float sum = 0;
      each([&](int k) { top = larger(top, m[at<false>(row, k)]); });
      each([&](int k) { sum += m[at<false>(row, k)] = exponential(m[at<false>(row, k)] - top); });
      const float inverse = Math<float>::reciprocal(sum);
      each([&](int k) { m[at<false>(row, k)] *= inverse; });
    });
  }

  template <class Record>
  MOESAIC_HOST_DEVICE void run_rounds(Matrix& m, int rounds, const Record& record) const {
    each_entry([&](int i) { m[i] += eps_; });
    step<true>(m, [&](int line, float divisor) { record(0, 1, line, divisor); });
    MOESAIC_NO_UNROLL
    for (int round = 1; round < rounds; ++round) {
      step<false>(m, [&](int line, float divisor) { record(round, 0, line, divisor); });
      step<true>(m, [&](int line, float divisor) { record(round, 1, line, divisor); });
    }
  }

  // Whole rounds on a factor for each row and column, with the matrix left alone until the end. That shortens
  // the chain of dependent instructions, which is what a single token waits for. A factor changes about
  // n-fold a round at most, so kRoundsKept rounds cannot overflow.
  MOESAIC_HOST_DEVICE void run_on_factors(Matrix& m, int rounds) const {
    float factors[2][kMax];
    float inverses[2][kMax];
    each([&](int i) { factors[0][i] = factors[1][i] = inverses[0][i] = inverses[1][i] = 1; });
    MOESAIC_NO_UNROLL
    for (int round = 0; round < rounds; ++round) {
      rescale<false>(m, factors[1], factors[0], inverses[0]);
      rescale<true>(m, factors[0], factors[1], inverses[1]);
    }
    each([&](int row) {
      each([&](int k) { m[at<false>(row, k)] = m[at<false>(row, k)] * factors[0][row] * factors[1][k]; });
    });
  }

  template <bool kColumns>
  MOESAIC_HOST_DEVICE void rescale(const Matrix& m, const float* across, float* factors,
                                   float* inverses) const {
    each([&](int line) {
      float inverse = eps_ * inverses[line];
      each([&](int k) { inverse = Math<float>::fma(m[at<kColumns>(line, k)], across[k], inverse); });
      inverses[line] = inverse;
      factors[line] = Math<float>::reciprocal(inverse);
    });
  }

  template <bool kColumns, class Record>
  MOESAIC_HOST_DEVICE void step(Matrix& m, const Record& record) const {
    each([&](int line) {
      float divisor = eps_;
      each([&](int k) { divisor += m[at<kColumns>(line, k)]; });
      record(line, divisor);
      const float inverse = Math<float>::reciprocal(divisor);
      each([&](int k) { m[at<kColumns>(line, k)] *= inverse; });
    });
  }

  template <bool kColumns>
  MOESAIC_HOST_DEVICE void undo_step(Matrix& m, Matrix& grad, const float* divisors) const {
    each([&](int line) {
      const float mean = dot<kColumns>(m, grad, line);
      const float inverse = Math<float>::reciprocal(divisors[line]);
      each([&](int k) {
        grad[at<kColumns>(line, k)] = (grad[at<kColumns>(line, k)] - mean) * inverse;
        m[at<kColumns>(line, k)] *= divisors[line];
      });
    });
  }

  StreamCount<N> n_;
  float eps_;
  int iterations_;
};

}  // namespace moesaic

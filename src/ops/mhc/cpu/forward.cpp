// A tile of tokens is mixed, projected and collapsed in the cache, so memory sees the residual once.
#include <algorithm>

#include "ops/mhc/cpu/projection.h"
#include "ops/mhc/cpu/token.h"

namespace moesaic {
namespace {

using namespace cpu;

// Tokens that a thread takes at once. More leave fewer tiles unprefetched; fewer even out the load.
constexpr int64_t kLongestRun = int64_t{12} * kTileTokens;

template <class T, int N>
void mix_token(const MhcPostProblem& problem, StreamCount<N> n, int64_t token) {
  const T* x = problem.x.at<T>(token);
  const T* residual = problem.residual.at<T>(token, 0);
  // Narrow streams share a page, in which the hardware's prefetcher follows only one.
  const T* next = problem.residual.at<T>(smaller(token + 1, problem.shape.tokens - 1), 0);
  const int64_t stride = problem.residual.stride;
  const int64_t hidden = problem.shape.hidden;
  T* output = static_cast<T*>(problem.new_residual) + problem.shape.offset(token, 0);
  float post[n.kMax];
  float comb[n.kMax * n.kMax];
  std::transform(problem.post + token * n(), problem.post + (token + 1) * n(), post, with_plain_nan);
  std::transform(problem.comb + token * n() * n(), problem.comb + (token + 1) * n() * n(), comb,
                 with_plain_nan);
  for_each_pair(hidden, [&](int64_t column, int count) {
    const Pair<T> update = load_pair(x + column, count);
    Pair<T> sums[StreamCount<N>::kMax];
    for (int j = 0; j < n(); ++j) sums[j] = update * post[j];
    for (int i = 0; i < n(); ++i) {
      prefetch(next + i * stride + column);
      const Pair<T> stream = load_pair(residual + i * stride + column, count);
      for (int j = 0; j < n(); ++j) sums[j] = fma(comb[i * n() + j], stream, sums[j]);
    }
    for (int j = 0; j < n(); ++j) store(output + j * hidden + column, sums[j], count);
  });
}

template <int N>
void write_coefficients(const MhcPreProblem& problem, StreamCount<N> n, int64_t token, const float* sums) {
  const Gates& gates = problem.gates;
  float logits[kMaxProjections];
  for (int row = 0; row < gates.rows; ++row) logits[row] = gates.logit(sums, row);
  if (problem.saved != nullptr)
    std::copy_n(sums, gates.sums_width(), problem.saved + token * gates.sums_width());
  for (int i = 0; problem.pre != nullptr && i < n(); ++i) problem.pre[token * n() + i] = gates.pre(logits[i]);
  if (gates.is_head()) return;
  for (int i = 0; i < n(); ++i) problem.post[token * n() + i] = Gates::post(logits[n() + i]);
  gates.write_comb<N>(logits + 2 * n(), problem.comb + token * n() * n());
}

// `weight(i)` is the collapse weight of stream i.
template <class T, int N, class Weight>
void write_layer_input(const T* residual, int64_t stride, StreamCount<N> n, int hidden, const Weight& weight,
                       const MhcNorm& norm, T* output) {
  float weights[n.kMax];
  for (int i = 0; i < n(); ++i) weights[i] = with_plain_nan(weight(i));
  for_each_pair(hidden, [&](int64_t column, int count) {
    Pair<T> sum{};
    for (int i = 0; i < n(); ++i)
      sum = fma(weights[i], load_pair(residual + i * stride + column, count), sum);
    store(output + column, sum, count);
  });
  if (!norm) return;
  Floats squares{};
  for_each_vector(hidden, [&](int64_t i, int count) {
    squares = fma(load(output + i, count), load(output + i, count), squares);
  });
  const float inverse = norm.factor(sum_lanes(squares), hidden);
  const float* norm_weight = norm.weight.floats();
  for_each_vector(hidden, [&](int64_t i, int count) {
    store(output + i, load(output + i, count) * inverse * load(norm_weight + i, count), count);
  });
}

// The residual rows that the tokens of [first, end) will read and write.
template <class T>
void add_rows(const MhcPreProblem& problem, int64_t first, int64_t end, Lookahead<T>& ahead) {
  for (int64_t token = first; token < end; ++token) {
    for (int i = 0; i < problem.shape.streams; ++i) {
      ahead.add(problem.residual.at<T>(token, i));
      if (problem.mixes) ahead.add(problem.update.residual.at<T>(token, i));
    }
  }
}

// `end` is the end of the run that the tile belongs to.
template <class T, int N>
void run_tile(const MhcPreProblem& problem, StreamCount<N> n, int64_t first, int64_t end) {
  const int count = static_cast<int>(smaller<int64_t>(kTileTokens, end - first));
  for (int t = 0; problem.mixes && t < count; ++t) mix_token<T>(problem.update, n, first + t);
  Lookahead<T> ahead(problem.residual.at<T>(first, 0), problem.shape.hidden);
  add_rows(problem, first + count, smaller(first + count + kTileTokens, end), ahead);
  const TileProjection<T> projection(problem, first, count, ahead);
  for (int t = 0; t < count; ++t) {
    float sums[kMaxProjections + 1];
    projection.write_sums(t, sums);
    const int64_t token = first + t;
    write_coefficients(problem, n, token, sums);
    if (!problem.collapses) continue;
    const auto weight = [&](int i) { return problem.gates.collapse_weight(token, sums, i); };
    write_layer_input(problem.residual.at<T>(token, 0), problem.residual.stride, n, problem.shape.hidden,
                      weight, problem.gates.norm,
                      static_cast<T*>(problem.layer_input) + token * problem.shape.hidden);
  }
}

}  // namespace

template <>
void MhcPostProblem::run<kBackend>(const Context& context) const {
  with_mhc_types(shape, [&](auto type, auto n) {
    parallel_for(context, shape.tokens, shape.offset(1, 0),
                 [&](int64_t token, int /*worker*/) { mix_token<decltype(type)>(*this, n, token); });
  });
}

template <>
void MhcPostCollapseProblem::run<kBackend>(const Context& context) const {
  const MhcShape& shape = update.shape;
  with_mhc_types(shape, [&](auto type, auto n) {
    using T = decltype(type);
    parallel_for(context, shape.tokens, shape.offset(1, 0), [&](int64_t token, int /*worker*/) {
      mix_token<T>(update, n, token);
      const auto weight = [&](int i) { return pre[token * n() + i]; };
      write_layer_input(static_cast<const T*>(update.new_residual) + shape.offset(token, 0), shape.hidden, n,
                        shape.hidden, weight, norm, static_cast<T*>(layer_input) + token * shape.hidden);
    });
  });
}

template <>
void MhcPreProblem::run<kBackend>(const Context& context) const {
  // A thread takes a run of tiles, so that the tile it prefetches is its own. All get equally many.
  const int64_t threads = larger(context.threads, 1);
  const int64_t runs = round_up(ceil_div(shape.tokens, kLongestRun), threads);
  const int64_t length = round_up(ceil_div(shape.tokens, runs), kBlockTokens);
  with_mhc_types(shape, [&](auto type, auto n) {
    const auto run_tiles = [&](int64_t run, int /*worker*/) {
      const int64_t end = smaller((run + 1) * length, shape.tokens);
      for (int64_t first = run * length; first < end; first += kTileTokens)
        run_tile<decltype(type)>(*this, n, first, end);
    };
    parallel_for(context, ceil_div(shape.tokens, length), 4 * shape.offset(length, 0), run_tiles);
  });
}

}  // namespace moesaic

// A tile of tokens is mixed, projected and collapsed while it is in L2, so memory sees the residual once.
#include <algorithm>

#include "mhc/cpu/token.h"

namespace moesaic {
namespace {

using namespace cpu;

constexpr int kTileTokens = 12;  // more tokens read fn less often; fewer leave it more of L2
constexpr int kSpan = 512;       // columns over which a block of fn's rows stays in L1
// The block of accumulators that fills the vector registers.
constexpr int kBlockTokens = kLanes == 16 ? 4 : 3;
constexpr int kBlockRows = kLanes == 16 ? 6 : 4;

template <class T, int N>
void mix_token(const MhcPostTask& task, StreamCount<N> n, int64_t token) {
  const T* x = task.x.at<T>(token);
  const T* residual = task.residual.at<T>(token, 0);
  const int64_t stride = task.residual.stride;
  const int64_t hidden = task.shape.hidden;
  T* output = static_cast<T*>(task.new_residual) + task.shape.offset(token, 0);
  float post[n.kMost];
  float comb[n.kMost * n.kMost];
  std::copy_n(task.post + token * n(), n(), post);
  std::copy_n(task.comb + token * n() * n(), n() * n(), comb);
  for_each_vector(hidden, [&](int64_t column, int count) {
    const Floats update = load(x + column, count);
    Floats streams[StreamCount<N>::kMost];
    for (int i = 0; i < n(); ++i) streams[i] = load(residual + i * stride + column, count);
    for (int j = 0; j < n(); ++j) {
      Floats sum = update * post[j];
      for (int i = 0; i < n(); ++i) sum = fma(splat(comb[i * n() + j]), streams[i], sum);
      store(output + j * hidden + column, sum, count);
    }
  });
}

// Sums stay spread over the lanes until a token's whole row is done.
using LaneSums = Floats[kMostProjections + kBlockRows];

template <class T>
void project_block(const T* const* tokens, const float* const* rows, int64_t width, LaneSums* sums,
                   int first_row) {
  Floats block[kBlockTokens][kBlockRows] = {};
  for_each_vector(width, [&](int64_t column, int count) {
    Floats values[kBlockTokens];
    for (int t = 0; t < kBlockTokens; ++t) values[t] = load(tokens[t] + column, count);
    for (int r = 0; r < kBlockRows; ++r) {
      const Floats weights = load(rows[r] + column, count);
      for (int t = 0; t < kBlockTokens; ++t) block[t][r] = fma(values[t], weights, block[t][r]);
    }
  });
  for (int t = 0; t < kBlockTokens; ++t) {
    for (int r = 0; r < kBlockRows; ++r) sums[t][first_row + r] += block[t][r];
  }
}

// Blocks that reach past the last token or row repeat it.
template <class T>
void project_span(const MhcPreTask& task, int64_t first, int count, int stream, int column, LaneSums* sums,
                  Floats* squares) {
  const int width = smaller(kSpan, task.shape.hidden - column);
  const T* tokens[kTileTokens];
  for (int t = 0; t < kTileTokens; ++t)
    tokens[t] = task.residual.at<T>(first + smaller(t, count - 1), stream) + column;
  for (int row = 0; row < task.gates.rows; row += kBlockRows) {
    const float* rows[kBlockRows];
    for (int r = 0; r < kBlockRows; ++r)
      rows[r] = task.gates.fn + task.shape.offset(smaller(row + r, task.gates.rows - 1), stream) + column;
    for (int t = 0; t < count; t += kBlockTokens) project_block(tokens + t, rows, width, sums + t, row);
  }
  for (int t = 0; t < count; ++t) {
    Floats sum{};
    for_each_vector(width, [&](int64_t i, int lanes) {
      sum = fma(load(tokens[t] + i, lanes), load(tokens[t] + i, lanes), sum);
    });
    squares[t] += sum;
  }
}

template <int N>
void write_coefficients(const MhcPreTask& task, StreamCount<N> n, int64_t token, const float* sums) {
  const Gates& gates = task.gates;
  float logits[kMostProjections];
  for (int row = 0; row < gates.rows; ++row) logits[row] = gates.logit(sums, row);
  if (task.saved != nullptr) std::copy_n(sums, gates.sums_width(), task.saved + token * gates.sums_width());
  for (int i = 0; task.pre != nullptr && i < n(); ++i) task.pre[token * n() + i] = gates.pre(logits[i]);
  if (gates.is_head()) return;
  for (int i = 0; i < n(); ++i) task.post[token * n() + i] = Gates::post(logits[n() + i]);
  gates.write_comb<N>(logits + 2 * n(), task.comb + token * n() * n());
}

template <class T, int N>
void write_layer_input(const MhcPreTask& task, StreamCount<N> n, int64_t token, const float* sums) {
  const int hidden = task.shape.hidden;
  const T* residual = task.residual.at<T>(token, 0);
  T* output = static_cast<T*>(task.layer_input) + token * hidden;
  float weights[n.kMost];
  for (int i = 0; i < n(); ++i) weights[i] = task.gates.collapse_weight(token, sums, i);
  for_each_vector(hidden, [&](int64_t i, int count) {
    store(output + i, collapse(residual + i, task.residual.stride, n, weights, count), count);
  });
  if (task.gates.norm_weight == nullptr) return;
  Floats squares{};
  for_each_vector(hidden, [&](int64_t i, int count) {
    squares = fma(load(output + i, count), load(output + i, count), squares);
  });
  const float inverse = task.gates.inverse_norm(sum_lanes(squares), hidden);
  for_each_vector(hidden, [&](int64_t i, int count) {
    store(output + i, load(output + i, count) * inverse * load(task.gates.norm_weight + i, count), count);
  });
}

template <class T, int N>
void run_tile(const MhcPreTask& task, StreamCount<N> n, int64_t first) {
  const int count = static_cast<int>(smaller<int64_t>(kTileTokens, task.shape.tokens - first));
  for (int t = 0; task.mixes && t < count; ++t) mix_token<T>(task.update, n, first + t);
  LaneSums lane_sums[kTileTokens] = {};
  Floats squares[kTileTokens] = {};
  for (int stream = 0; stream < n(); ++stream) {
    for (int column = 0; column < task.shape.hidden; column += kSpan)
      project_span<T>(task, first, count, stream, column, lane_sums, squares);
  }
  for (int t = 0; t < count; ++t) {
    float sums[kMostProjections + 1];
    for (int row = 0; row < task.gates.rows; ++row) sums[row] = sum_lanes(lane_sums[t][row]);
    sums[task.gates.rows] = sum_lanes(squares[t]);
    write_coefficients(task, n, first + t, sums);
    write_layer_input<T>(task, n, first + t, sums);
  }
}

}  // namespace

template <>
void MhcPostTask::run<kBackend>(const Context& context) const {
  with_mhc_types(shape, [&](auto type, auto n) {
    parallel_for(context, shape.tokens, shape.offset(1, 0),
                 [&](int64_t token, int /*worker*/) { mix_token<decltype(type)>(*this, n, token); });
  });
}

template <>
void MhcPreTask::run<kBackend>(const Context& context) const {
  with_mhc_types(shape, [&](auto type, auto n) {
    parallel_for(
        context, ceil_div(shape.tokens, kTileTokens), 4 * shape.offset(kTileTokens, 0),
        [&](int64_t tile, int /*worker*/) { run_tile<decltype(type)>(*this, n, tile * kTileTokens); });
  });
}

}  // namespace moesaic

// The hyper-connection kernels' arguments, and the per-token arithmetic that both back ends share.
#pragma once

#include "core/backend.h"
#include "core/rows.h"
#include "mhc/sinkhorn.h"

namespace moesaic {

inline constexpr int kMostProjections = kMaxStreams * (kMaxStreams + 2);

struct MhcShape {
  DType dtype;
  int64_t tokens;
  int streams;
  int hidden;

  // If so, every row is aligned to 16 bytes too: the checks see to that.
  MOESAIC_SHARED bool has_whole_vectors() const { return hidden % 8 == 0; }
  MOESAIC_SHARED int64_t offset(int64_t token, int stream) const {
    return (token * streams + stream) * hidden;
  }
  // Whether CUDA uses the tensor cores, and so the bits, must depend on neither the batch nor the strides.
  bool is_tuned() const {
    return dtype == DType::BFloat16 && streams == 4 && has_whole_vectors() && hidden <= 12288;
  }
};

// A tensor [..., n, H].
struct Streams {
  Rows rows;
  int64_t stride;  // between streams, in elements; 0 for an expanded embedding

  template <class T>
  MOESAIC_SHARED const T* at(int64_t token, int stream) const {
    return rows.at<T>(token) + stream * stride;
  }
  static Streams dense(const void* data, const MhcShape& shape) {
    return {{static_cast<const char*>(data), shape.offset(1, 0) * size_of(shape.dtype)}, shape.hidden};
  }
};

struct MhcPostTask {
  MhcShape shape;
  Streams residual;
  Rows x;
  const float* post;
  const float* comb;
  void* new_residual;

  template <Backend>
  void run(const Context& context) const;
};

struct MhcPostBackwardTask {
  MhcPostTask forward;
  Streams grad;
  void* grad_x;
  void* grad_residual;
  float* grad_post;
  float* grad_comb;

  template <Backend>
  void run(const Context& context) const;
};

// From a token's sums to its coefficients. The sums are its `rows` raw projections, then its sum of squares.
struct Gates {
  const float* fn;
  const float* scale;
  const float* base;
  const float* norm_weight;
  const float* given_pre;
  int streams;
  int rows;
  float inverse_size;  // 1 / (n H)
  float rms_eps;
  float hc_eps;
  float norm_eps;
  int sinkhorn_iters;

  MOESAIC_SHARED bool is_head() const { return rows == streams; }
  MOESAIC_SHARED int sums_width() const { return rows + 1; }
  MOESAIC_SHARED int part_of(int row) const {
    return static_cast<int>(row >= streams) + static_cast<int>(row >= 2 * streams);
  }
  MOESAIC_SHARED float inverse_rms(float squares) const {
    return inverse_sqrt(squares * inverse_size + rms_eps);
  }
  static MOESAIC_SHARED float logit(float projection, float inverse_rms, float scale, float base) {
    return Math<float>::fma(projection * inverse_rms, scale, base);
  }
  MOESAIC_SHARED float logit(const float* sums, int row) const {
    return logit(sums[row], inverse_rms(sums[rows]), scale[part_of(row)], base[row]);
  }
  MOESAIC_SHARED float pre(float logit) const { return sigmoid(logit) + hc_eps; }
  static MOESAIC_SHARED float post(float logit) { return 2 * sigmoid(logit); }
  // The weight of a stream in the layer input.
  MOESAIC_SHARED float collapse_weight(int64_t token, const float* sums, int stream) const {
    return given_pre != nullptr ? given_pre[token * streams + stream] : pre(logit(sums, stream));
  }
  MOESAIC_SHARED float inverse_norm(float squares, int hidden) const {
    return inverse_sqrt(squares * Math<float>::reciprocal(static_cast<float>(hidden)) + norm_eps);
  }

  template <int N>
  MOESAIC_SHARED void write_comb(const float* logits, float* comb) const {
    const Sinkhorn<N> sinkhorn(streams, hc_eps, sinkhorn_iters);
    typename Sinkhorn<N>::Matrix m;
    sinkhorn.each_entry([&](int i) { m[i] = logits[i]; });
    sinkhorn.normalize(m);
    sinkhorn.each_entry([&](int i) { comb[i] = m[i]; });
  }
};

// With `mixes`, the task starts from `update` and `residual` is its result.
struct MhcPreTask {
  static constexpr int kTile = 8;               // tokens that the tuned CUDA kernel projects at once
  static constexpr int kTunedSliceWidth = 256;  // the weights of that many columns fill a block's registers
  // What the blocks of the single pass exchange.
  static constexpr int kMailboxes = 8;
  static constexpr int kMailWords = kMailboxes * kTile * 32;  // for each block
  static constexpr int kMostBlocks = 160;

  MhcShape shape;
  bool mixes;
  MhcPostTask update;
  Streams residual;
  Gates gates;
  void* layer_input;
  float* post;
  float* comb;
  float* pre;
  float* saved;
  // CUDA only. The columns are cut into slices, whose sums are added in a fixed order.
  int slice_width;
  int slices;
  float* partials;  // [tokens, slices, sums_width]
  uint64_t* mail;   // the same memory, for the schedule that has no partials
  uint32_t* rolls;  // a word for each of its teams

  template <Backend>
  void run(const Context& context) const;
};

// Runs in three steps. Per token: the gradient of the collapse weights, a dot product over the row. Per token
// again: back through the gates, to its `terms`. Per column: the gradients of the residual and of fn.
struct MhcPreBackwardTask {
  // The tuned CUDA kernel of the last step: its tokens and columns at a time, and what it asks of a device.
  static constexpr int kTile = 16;
  static constexpr int kTunedSpan = 128;
  static constexpr int kTunedSharedBytes = 160 << 10;
  static constexpr int kCudaGateRun = 32;  // CUDA adds the gate terms of that many tokens into the first's

  MhcShape shape;
  Streams residual;
  Gates gates;
  const float* saved;
  Rows grad_layer_input;
  const float* grad_post;
  const float* grad_comb;
  const float* grad_pre;
  Streams grad_through;
  void* grad_residual;
  float* grad_collapse;  // [tokens, n]
  // With a norm: the gradient in front of it, and each token's term of norm_weight's gradient.
  void* grad_collapsed;
  float* norm_terms;
  float* terms;  // [tokens, terms_width]: gradients of the projections, collapse weights, residual's gain
  float* gate_terms;     // [tokens, rows + 3]: each token's term of the gradients of base, then of scale
  int64_t chunk_tokens;  // tokens whose terms of fn's gradient are added by one thread
  int64_t chunks;
  float* fn_partials;        // [chunks, rows, n H]
  Rows grad_collapsed_rows;  // `grad_collapsed` with a norm, else `grad_layer_input`
  bool tuned;
  // With `mixes`, which needs `tuned`, the gradient goes on through `update`: `grad_residual` is that of its
  // residual, and the gradients of its post and comb are partial sums, [spans, tokens, ...].
  bool mixes;
  MhcPostBackwardTask update;

  MOESAIC_SHARED float* fn_partial(int64_t chunk, int row, int stream) const {
    return fn_partials + shape.offset(chunk * gates.rows + row, stream);
  }
  MOESAIC_SHARED int gate_terms_width() const { return gates.rows + 3; }
  MOESAIC_SHARED int terms_width() const {
    return static_cast<int>(round_up(gates.rows + gates.streams + 1, 4));
  }
  template <class T>
  MOESAIC_SHARED const T* collapsed_gradient(int64_t token) const {
    return grad_collapsed_rows.at<T>(token);
  }

  // Reads everything before it writes anything: a load cannot pass a store that might alias it, and one
  // thread waiting for each load in turn took most of this step's time.
  template <int N>
  MOESAIC_SHARED void backward_gates(int64_t token) const {
    constexpr int kMost = StreamCount<N>::kMost;
    const int n = StreamCount<N>{gates.streams}();
    const float* sums = saved + token * gates.sums_width();
    const float inverse_rms = gates.inverse_rms(sums[gates.rows]);
    const auto incoming = [&](const float* grads, int width, int i) {
      return grads != nullptr ? grads[token * width + i] : 0;
    };
    const auto slope = [&](int row) {
      return sigmoid(gates.logit(sums, row)) * sigmoid(-gates.logit(sums, row));
    };
    const Sinkhorn<N> sinkhorn(n, gates.hc_eps, gates.sinkhorn_iters);
    float weights[kMost];
    float grad_pre_logits[kMost];
    float grad_post_logits[kMost] = {};
    typename Sinkhorn<N>::Matrix grad_comb_logits = {};
    for (int i = 0; i < n; ++i) {
      weights[i] = gates.collapse_weight(token, sums, i);
      grad_pre_logits[i] = slope(i) * (incoming(grad_pre, n, i) +
                                       incoming(gates.given_pre == nullptr ? grad_collapse : nullptr, n, i));
    }
    if (!gates.is_head()) {
      for (int i = 0; i < n; ++i) grad_post_logits[i] = 2 * slope(n + i) * incoming(grad_post, n, i);
      typename Sinkhorn<N>::Matrix logits;
      sinkhorn.each_entry([&](int i) {
        logits[i] = Gates::logit(sums[2 * n + i], inverse_rms, gates.scale[2], gates.base[2 * n + i]);
        grad_comb_logits[i] = incoming(grad_comb, n * n, i);
      });
      sinkhorn.backward(logits, grad_comb_logits);
    }
    const auto each_row = [&](const auto& body) {
      for (int i = 0; i < n; ++i) body(0, i, grad_pre_logits[i]);
      if (gates.is_head()) return;
      for (int i = 0; i < n; ++i) body(1, n + i, grad_post_logits[i]);
      sinkhorn.each_entry([&](int i) { body(2, 2 * n + i, grad_comb_logits[i]); });
    };
    float scale[3] = {};
    float grad_scale[3] = {};
    each_row([&](int part, int row, float grad) {
      scale[part] = gates.scale[part];
      grad_scale[part] += grad * (sums[row] * inverse_rms);
    });

    float* own_terms = terms + token * terms_width();
    float* own_gate_terms = gate_terms + token * gate_terms_width();
    each_row([&](int part, int row, float grad) {
      own_gate_terms[row] = grad;
      own_terms[row] = grad * scale[part] * inverse_rms;
    });
    for (int i = 0; i < n; ++i) own_terms[gates.rows + i] = weights[i];
    const float through_norm = grad_scale[0] * scale[0] + grad_scale[1] * scale[1] + grad_scale[2] * scale[2];
    own_terms[gates.rows + n] = -through_norm * inverse_rms * inverse_rms * gates.inverse_size;
    for (int i = gates.rows + n + 1; i < terms_width(); ++i) own_terms[i] = 0;  // fetched with the rest
    for (int part = 0; part < 3; ++part) own_gate_terms[gates.rows + part] = grad_scale[part];
  }

  template <Backend>
  void run(const Context& context) const;
};

}  // namespace moesaic

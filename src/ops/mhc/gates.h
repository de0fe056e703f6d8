// From a token's sums to its coefficients, for both back ends. The sums are its `rows` raw projections, and
// then the sum of squares of its streams.
#pragma once

#include "core/formats.h"
#include "ops/mhc/sinkhorn.h"
#include "shared/rms.h"

namespace moesaic {

// A dense parameter. Widening it takes a kernel, which a call on few tokens would feel, so CUDA's forward
// pass reads any dtype. Everything else is given float32.
struct MhcParameter {
  const void* data = nullptr;
  DType dtype = DType::Float32;

  MOESAIC_HOST_DEVICE const float* floats() const { return static_cast<const float*>(data); }
};

// The RMSNorm on the layer input, if there is one.
struct MhcNorm {
  MhcParameter weight;
  float eps = 0;

  MOESAIC_HOST_DEVICE explicit operator bool() const { return weight.data != nullptr; }
  MOESAIC_HOST_DEVICE float factor(float squares, int hidden) const {
    return rms_factor(squares, Math<float>::reciprocal(static_cast<float>(hidden)), eps);
  }
};

struct Gates {
  MhcParameter fn;
  MhcParameter scale;
  MhcParameter base;
  MhcNorm norm;
  const float* given_pre;
  int streams;
  int rows;
  float inverse_size;  // 1 / (n H)
  float rms_eps;
  float hc_eps;
  int sinkhorn_iters;

  MOESAIC_HOST_DEVICE bool is_head() const { return rows == streams; }
  MOESAIC_HOST_DEVICE int sums_width() const { return rows + 1; }
  MOESAIC_HOST_DEVICE int part_of(int row) const {
    return static_cast<int>(row >= streams) + static_cast<int>(row >= 2 * streams);
  }
  MOESAIC_HOST_DEVICE float inverse_rms(float squares) const {
    return rms_factor(squares, inverse_size, rms_eps);
  }
  static MOESAIC_HOST_DEVICE float logit(float projection, float inverse_rms, float scale, float base) {
    return Math<float>::fma(projection * inverse_rms, scale, base);
  }
  MOESAIC_HOST_DEVICE float logit(const float* sums, int row) const {
    return logit(sums[row], inverse_rms(sums[rows]), scale.floats()[part_of(row)], base.floats()[row]);
  }
  MOESAIC_HOST_DEVICE float pre(float logit) const { return sigmoid(logit) + hc_eps; }
  static MOESAIC_HOST_DEVICE float post(float logit) { return 2 * sigmoid(logit); }
  // The weight of a stream in the layer input.
  MOESAIC_HOST_DEVICE float collapse_weight(int64_t token, const float* sums, int stream) const {
    return given_pre != nullptr ? given_pre[token * streams + stream] : pre(logit(sums, stream));
  }

  template <int N>
  MOESAIC_HOST_DEVICE void write_comb(const float* logits, float* comb) const {
    const Sinkhorn<N> sinkhorn(streams, hc_eps, sinkhorn_iters);
    typename Sinkhorn<N>::Matrix m;
    sinkhorn.each_entry([&](int i) { m[i] = logits[i]; });
    sinkhorn.normalize(m);
    sinkhorn.each_entry([&](int i) { comb[i] = m[i]; });
  }
};

}  // namespace moesaic

// The checks that the forward and backward hyper-connection calls share.
#pragma once

#include <cfloat>

#include "core/call.h"
#include "moesaic/mhc.h"
#include "ops/mhc/problem.h"

namespace moesaic {

// A call's residual, which sets the shapes of everything else.
class Residual {
 public:
  Residual(Call& call, const View& residual) : call_(call), view_(residual) {
    call.check_rank(residual, "residual", Accepts::Floating, 2);
    call.check_range(residual.shape[-2], "the streams of residual", 1, kMaxStreams);
    call.check_range(residual.shape[-1], "the hidden size of residual", 1, INT32_MAX / kMaxProjections);
    shape_ = {residual.dtype, per_token({}).product(), static_cast<int>(residual.shape[-2]),
              static_cast<int>(residual.shape[-1])};
  }

  const MhcShape& shape() const { return shape_; }
  Dims per_token(const Dims& tail) const { return view_.shape.without_last(2).followed_by(tail); }

  Streams streams() const { return streams(view_, "residual"); }
  Streams streams(const View& view, const char* name) const {
    call_.check(view, name, view_.dtype, view_.shape);
    const View readable = call_.readable(view, 2, alignment());
    return {rows_of(readable, 2), readable.strides[-2]};
  }
  Rows hidden_rows(const View& view, const char* name) const {
    call_.check(view, name, view_.dtype, per_token({shape_.hidden}));
    return rows_of(call_.readable(view, 1, alignment()));
  }
  const float* floats(const std::optional<View>& view, const char* name, const Dims& tail) const {
    if (!view) return nullptr;
    call_.check(*view, name, Accepts::Floating, per_token(tail));
    return call_.dense_floats(*view);
  }

  void* streams_output(const Output& output, const char* name) const {
    return aligned_output(output, name, view_.shape);
  }
  void* hidden_output(const Output& output, const char* name) const {
    return aligned_output(output, name, per_token({shape_.hidden}));
  }
  float* float_output(const Output& output, const char* name, const Dims& tail) const {
    return call_.output<float>(output, name, DType::Float32, per_token(tail));
  }

 private:
  int alignment() const { return call_.on_cuda() && shape_.has_whole_vectors() ? 16 : 1; }
  void* aligned_output(const Output& output, const char* name, const Dims& shape) const {
    void* data = call_.output(output, name, view_.dtype, shape);
    call_.require(is_aligned(data, alignment()), name,
                  " must be aligned to 16 bytes, got a pointer that is not");
    return data;
  }

  Call& call_;
  const View& view_;
  MhcShape shape_{};
};

inline Dims post_tail(const Residual& residual, const View& post) {
  const int n = residual.shape().streams;
  return post.shape.rank() == residual.per_token({n}).rank() ? Dims{n} : Dims{n, 1};
}

inline MhcPostProblem update_of(const Residual& residual, const MhcUpdate& update) {
  const int n = residual.shape().streams;
  return {residual.shape(), residual.streams(), residual.hidden_rows(update.x, "x"),
          residual.floats(update.post, "post", post_tail(residual, update.post)),
          residual.floats(update.comb, "comb", {n, n})};
}

inline float epsilon_of(Call& call, double value, const char* name) {
  call.require(value >= 0 && value <= FLT_MAX, name, " must be finite and 0 or more, got ", value);
  return static_cast<float>(value);
}

// Which pass reads the parameters. That decides which of them are widened first (see MhcParameter).
enum class Pass : uint8_t { Forward, Backward };

inline MhcParameter parameter_of(Call& call, const View& view, const char* name, const Dims& shape,
                                 bool keeps_dtype) {
  call.check(view, name, Accepts::Floating, shape);
  const DType dtype = keeps_dtype ? view.dtype : DType::Float32;
  return {call.dense(view, dtype), dtype};
}

inline bool reads_any_dtype(const Call& call, Pass pass) { return call.on_cuda() && pass == Pass::Forward; }

inline MhcNorm norm_of(Call& call, const MhcShape& shape, const std::optional<View>& weight, double eps,
                       Pass pass) {
  return {weight ? parameter_of(call, *weight, "norm_weight", {shape.hidden}, reads_any_dtype(call, pass))
                 : MhcParameter{},
          epsilon_of(call, eps, "norm_eps")};
}

inline Gates gates_of(Call& call, const Residual& residual, const MhcWeights& weights,
                      const MhcOptions& options, bool head, Pass pass) {
  const MhcShape& shape = residual.shape();
  const int n = shape.streams;
  const int rows = head ? n : n * (n + 2);
  const bool keeps_dtype = reads_any_dtype(call, pass);
  call.check_range(options.sinkhorn_iters, "sinkhorn_iters", 1, kMaxSinkhornIterations);
  call.require(!head || !options.pre, "pre has no meaning for the head, got one");
  return {.fn = parameter_of(call, weights.fn, "fn", {rows, shape.offset(1, 0)},
                             keeps_dtype && uses_16_bit_mma(shape)),
          .scale = parameter_of(call, weights.scale, "scale", {head ? 1 : 3}, keeps_dtype),
          .base = parameter_of(call, weights.base, "base", {rows}, keeps_dtype),
          .norm = norm_of(call, shape, weights.norm_weight, options.norm_eps, pass),
          .given_pre = residual.floats(options.pre, "pre", {n}),
          .streams = n,
          .rows = rows,
          .inverse_size = 1 / static_cast<float>(shape.offset(1, 0)),
          .rms_eps = epsilon_of(call, options.rms_eps, "rms_eps"),
          .hc_eps = epsilon_of(call, options.hc_eps, "hc_eps"),
          .sinkhorn_iters = static_cast<int>(options.sinkhorn_iters)};
}

}  // namespace moesaic

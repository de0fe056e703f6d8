// Group quantization to fp8 or int8, and SwiGLU. docs/quantization.md has the formulas and layouts.
//
// With `counts` ([E]), inputs have shape [E, T, width] and only the first counts[e] rows of
// expert e are live.
#pragma once

#include "moesaic/core.h"

namespace moesaic {

enum class ScaleLayout : std::uint8_t { Row, Column, Tma, Packed };
enum class Rounding : std::uint8_t { Nearest, TowardZero };

struct QuantizeOptions {
  std::int64_t group_size = 128;
  DType dtype = DType::Float8E4M3;
  ScaleLayout scale_layout = ScaleLayout::Row;
  bool pow2 = false;
  std::optional<View> counts;
  double eps = 1e-10;
  Rounding rounding = Rounding::Nearest;
};

struct SwigluOptions {
  std::optional<double> limit;
  std::optional<View> weights;  ///< One per row.
};

/// The dtype, shape and strides of the scales that go with codes of that shape. The quantizers zero the
/// padding that the strides leave; see Output::padded for that of the last column.
MOESAIC_API View scales_layout(const Dims& codes_shape, const QuantizeOptions& options, Device device = {});

/// `q` has x's shape. The bits are the same on the CPU and on CUDA. Dead rows are neither read nor written.
MOESAIC_API void quantize(const Context& context, const View& x, const QuantizeOptions& options,
                          const Output& q, const Output& scales);

/// The side of the square blocks of a weight that share a scale.
inline constexpr int kWeightBlock = 128;

/// `quantize`'s rule for each block of `weight` [..., N, K]. `codes` are e4m3 of its shape, and `scales` are
/// float32 [..., ceil(N / 128), ceil(K / 128)].
MOESAIC_API void quantize_weight(const Context& context, const View& weight, bool pow2, const Output& codes,
                                 const Output& scales);

/// `quantize(swiglu(x))`, bit for bit, in one pass.
MOESAIC_API void swiglu_quantize(const Context& context, const View& x, const SwigluOptions& activation,
                                 const QuantizeOptions& options, const Output& q, const Output& scales);

/// Rows of x are [gate | up]; `y` has x's dtype and half its width. Dead rows become zero.
MOESAIC_API void swiglu(const Context& context, const View& x, const SwigluOptions& activation,
                        const std::optional<View>& counts, const Output& y);

/// `grad_weights` is optional, and float32.
MOESAIC_API void swiglu_backward(const Context& context, const View& grad_y, const View& x,
                                 const SwigluOptions& activation, const std::optional<View>& counts,
                                 const Output& grad_x, const Output& grad_weights = {});

/// Reads scales of any layout; int32 scales are packed exponents. Dead rows become zero.
MOESAIC_API void dequantize(const Context& context, const View& q, const View& scales,
                            std::int64_t group_size, DType dtype, const std::optional<View>& counts,
                            const Output& x);

}  // namespace moesaic

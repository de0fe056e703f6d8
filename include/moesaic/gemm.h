// Matrix products whose rows have the same bits in any batch. docs/experts.md has the rules.
//
// Sums are float32, and are rounded once, after the bias. The result has the dtype of the two factors, or
// float32 if theirs differ. A weight with unit stride in either of its last two dimensions is read in place.
#pragma once

#include "moesaic/core.h"

namespace moesaic {

/// A weight [..., N, K]: a floating view, or e4m3 codes and their scales as `quantize_weight` gives them.
///
/// With codes, K must be a multiple of 128. The other factor goes through `quantize` in groups of 128, and
/// gives the result its dtype. Gradients pass straight through both roundings.
struct Weight {
  Weight() = default;
  Weight(const View& plain) : values(plain) {}
  Weight(const View& codes, const View& block_scales, bool pow2_inputs = false,
         const std::optional<View>& unquantized = {})
      : values(codes), scales(block_scales), pow2(pow2_inputs), master(unquantized) {}

  View values;
  std::optional<View> scales;
  /// Whether the scales of the other factor are rounded up to powers of two.
  bool pow2 = false;
  /// What the codes were made from. It is not read, but the weight's gradient needs it, and has its dtype.
  std::optional<View> master;
};

/// y = x weight^T + bias, for x [..., K], weight [N, K] and bias [N]. `out_dtype` float32 skips the rounding.
MOESAIC_API void linear(const Context& context, const View& x, const Weight& weight,
                        const std::optional<View>& bias, std::optional<DType> out_dtype, const Output& y);

/// Each gradient is optional. Only `grad_weight` needs `x`; without it, `grad_x` has the dtype of `grad_y`.
/// `grad_bias` is float32.
MOESAIC_API void linear_backward(const Context& context, const View& grad_y, const std::optional<View>& x,
                                 const Weight& weight, const Output& grad_x, const Output& grad_weight = {},
                                 const Output& grad_bias = {});

/// Which rows each expert owns. At least one of the two must be given.
struct ExpertRows {
  /// [E + 1], for rows [R, K]: each expert's first row. Rows that no expert owns give zeros.
  std::optional<View> offsets;
  /// [E]: how many rows each expert owns. Without `offsets`, rows are [E, T, K], and those past an expert's
  /// count are neither read nor written.
  std::optional<View> counts;
};

/// `linear` of each expert's rows with its weight [E, N, K] and its bias [E, N].
MOESAIC_API void grouped_linear(const Context& context, const View& rows, const Weight& weight,
                                const ExpertRows& owners, const std::optional<View>& bias, const Output& y);

/// As `linear_backward`. It needs `offsets`.
MOESAIC_API void grouped_linear_backward(const Context& context, const View& grad_y,
                                         const std::optional<View>& rows, const Weight& weight,
                                         const ExpertRows& owners, const Output& grad_rows,
                                         const Output& grad_weight = {}, const Output& grad_bias = {});

/// What `quantize` gives for groups of 128: e4m3 codes, and float32 scales with any strides.
struct QuantizedRows {
  View codes;
  View scales;
};

/// For a weight that is quantized too. `y` is bfloat16.
MOESAIC_API void grouped_linear(const Context& context, const QuantizedRows& rows, const Weight& weight,
                                const ExpertRows& owners, const std::optional<View>& bias, const Output& y);

/// Such rows have no gradient.
MOESAIC_API void grouped_linear_backward(const Context& context, const View& grad_y,
                                         const QuantizedRows& rows, const Weight& weight,
                                         const ExpertRows& owners, const Output& grad_weight,
                                         const Output& grad_bias = {});

}  // namespace moesaic

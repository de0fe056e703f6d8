#include "moesaic/quantize.h"

#include <bit>

#include "core/call.h"
#include "ops/quantize/problem.h"
#include "ops/quantize/weight_problem.h"

namespace moesaic {
namespace {

constexpr double kSmallestEps = 1e-35;  // keeps both 448 / eps and eps / 448 normal numbers
constexpr double kLargestEps = 1e35;

LiveRows live_rows(Call& call, const View& x, const char* name, const std::optional<View>& counts) {
  if (!counts) return {.experts = 1, .capacity = x.shape.without_last().product()};
  call.require(x.shape.rank() == 3, name, " must have shape [experts, rows, width] with counts, got ",
               x.shape);
  call.check(*counts, "counts", Accepts::Integer, {x.shape[0]});
  call.check_values(*counts, "counts", 0, x.shape[1]);
  return {call.values(call.indices(*counts)), x.shape[0], x.shape[1]};
}

int group_shift(const Checks& call, int64_t group_size, int64_t width, const char* name) {
  const auto size = static_cast<uint64_t>(group_size);
  call.require(size >= 16 && size <= 256 && std::has_single_bit(size),
               "group_size must be 16, 32, 64, 128 or 256, got ", group_size);
  call.require(width % group_size == 0, name, " must have rows of whole groups of group_size ", group_size,
               ", got ", width, " values a row");
  call.require(width <= INT32_MAX, name, " must have rows of under 2^31 values, got ", width);
  return std::countr_zero(size);
}

SwigluProblem swiglu_problem(Call& call, const View& x, const SwigluOptions& options,
                             const std::optional<View>& counts) {
  call.check_rank(x, "x", Accepts::Floating, 1);
  call.require(x.shape[-1] % 2 == 0, "x must have rows [gate | up] of even width, got shape ", x.shape);
  call.require(!options.limit || *options.limit > 0, "limit must be positive, got ",
               options.limit.value_or(0));
  Activation activation{rounded_limit(options.limit, x.dtype)};
  if (options.weights) {
    call.check(*options.weights, "weights", Accepts::Floating, x.shape.without_last());
    activation.weights = call.values(*options.weights);
  }
  return {call.rows(x), x.dtype, activation, live_rows(call, x, "x", counts), x.shape[-1] / 2};
}

Encoding encoding_of(const Checks& call, const QuantizeOptions& options) {
  const bool int8 = options.dtype == DType::Int8;
  call.require(int8 || options.dtype == DType::Float8E4M3, "dtype must be float8_e4m3fn or int8, got ",
               options.dtype);
  call.check_choice(options.scale_layout, "scale_layout", ScaleLayout::Packed);
  call.check_choice(options.rounding, "rounding", Rounding::TowardZero);
  call.require(int8 || options.rounding == Rounding::Nearest, "rounding toward_zero needs dtype int8, got ",
               options.dtype);
  call.require(options.eps >= kSmallestEps && options.eps <= kLargestEps, "eps must be from ", kSmallestEps,
               " to ", kLargestEps, ", got ", options.eps);
  return {int8, options.pow2 || options.scale_layout == ScaleLayout::Packed,
          options.rounding == Rounding::TowardZero, static_cast<float>(options.eps)};
}

// The scales of one expert's rows, in 4-byte words.
struct ScaleBlock {
  int64_t columns;
  int64_t row_stride;
  int64_t column_stride;
  int64_t words;
  int padding;

  ScaleBlock(ScaleLayout layout, int64_t rows, int64_t groups)
      : columns(layout == ScaleLayout::Packed ? ceil_div(groups, kExponentsPerWord) : groups) {
    const int64_t padded =
        layout == ScaleLayout::Tma || layout == ScaleLayout::Packed ? round_up(rows, 4) : rows;
    row_stride = layout == ScaleLayout::Row ? columns : 1;
    column_stride = layout == ScaleLayout::Row ? 1 : padded;
    words = padded * columns;
    padding = static_cast<int>(padded - rows);
  }
};

void run_quantize(Call& call, QuantizeProblem problem, const View& x, const QuantizeOptions& options,
                  const Output& q, const Output& scales) {
  problem.group_shift = group_shift(call, options.group_size, problem.width, "x");
  problem.encoding = encoding_of(call, options);
  const Dims shape = with_width(x, problem.width);
  const int64_t groups = problem.width >> problem.group_shift;
  const ScaleBlock block(options.scale_layout, problem.live.capacity, groups);
  problem.codes = call.output<uint8_t>(q, "out[0] (q)", options.dtype, shape);
  problem.scales = {
      static_cast<uint32_t*>(call.output(scales, "out[1] (scales)", scales_layout(shape, options, x.device))),
      block.words,
      block.row_stride,
      block.column_stride,
      static_cast<int>(groups),
      options.scale_layout == ScaleLayout::Packed,
      block.padding,
      block.padding == 0 ? 0 : problem.live.experts * block.columns - (scales.padded ? 0 : 1)};
  if (shape.product() > 0) call.run(problem);
}

void check_packed_groups(Call& call, const DequantizeProblem& problem) {
  const ScaleReader& scales = problem.scales;
  if (!scales.is_ambiguous() || !call.can_read_values() || !call.start()) return;
  for (int64_t row = 0; row < problem.live.total(); ++row) {
    call.require(!problem.live.is_live(row) || scales.fits_groups(*scales.rows.at<uint32_t>(row)),
                 "scales must pack ", scales.groups, " exponents a row for group_size ",
                 1 << problem.group_shift, ", got another number in row ", row);
  }
}

}  // namespace

View scales_layout(const Dims& codes_shape, const QuantizeOptions& options, Device device) {
  const Checks call("scales_layout");
  call.require(options.counts ? codes_shape.rank() == 3 : codes_shape.rank() >= 1,
               "codes_shape must be [..., width], and [experts, rows, width] with counts, got ", codes_shape);
  const int64_t groups =
      codes_shape[-1] >> group_shift(call, options.group_size, codes_shape[-1], "codes_shape");
  const Dims leading = codes_shape.without_last();
  const ScaleBlock block(options.scale_layout, options.counts ? leading[1] : leading.product(), groups);
  Dims strides = View::dense(nullptr, DType::Float32, leading).strides;
  for (int axis = 0; axis < leading.rank(); ++axis) strides[axis] *= block.row_stride;
  if (options.counts) strides[0] = block.words;
  return {nullptr, options.scale_layout == ScaleLayout::Packed ? DType::Int32 : DType::Float32, device,
          leading.followed_by({block.columns}), strides.followed_by({block.column_stride})};
}

void quantize(const Context& context, const View& x, const QuantizeOptions& options, const Output& q,
              const Output& scales) {
  Call call(context, "quantize");
  call.check_rank(x, "x", Accepts::Floating, 1);
  run_quantize(call, {call.rows(x), x.dtype, false, {}, live_rows(call, x, "x", options.counts), x.shape[-1]},
               x, options, q, scales);
}

void quantize_weight(const Context& context, const View& weight, bool pow2, const Output& codes,
                     const Output& scales) {
  Call call(context, "quantize_weight");
  call.check_rank(weight, "weight", Accepts::Floating, 2);
  const Dims leading = weight.shape.without_last(2);
  const int64_t n = weight.shape[-2];
  const int64_t k = weight.shape[-1];
  const Dims blocks = leading.followed_by({ceil_div(n, kWeightBlock), ceil_div(k, kWeightBlock)});
  call.run(QuantizeWeightProblem{call.rows(weight), weight.dtype, leading.product(), n, k,
                                 encoding_of(call, {.pow2 = pow2}),
                                 call.output<uint8_t>(codes, "codes", DType::Float8E4M3, weight.shape),
                                 call.output<float>(scales, "scales", DType::Float32, blocks)});
}

void swiglu_quantize(const Context& context, const View& x, const SwigluOptions& activation,
                     const QuantizeOptions& options, const Output& q, const Output& scales) {
  Call call(context, "swiglu_quantize");
  const SwigluProblem input = swiglu_problem(call, x, activation, options.counts);
  run_quantize(call, {input.x, x.dtype, true, input.activation, input.live, input.width}, x, options, q,
               scales);
}

void swiglu(const Context& context, const View& x, const SwigluOptions& activation,
            const std::optional<View>& counts, const Output& y) {
  Call call(context, "swiglu");
  SwigluProblem problem = swiglu_problem(call, x, activation, counts);
  problem.y = call.output(y, "y", x.dtype, with_width(x, problem.width));
  if (x.shape.product() > 0) call.run(problem);
}

void swiglu_backward(const Context& context, const View& grad_y, const View& x,
                     const SwigluOptions& activation, const std::optional<View>& counts, const Output& grad_x,
                     const Output& grad_weights) {
  Call call(context, "swiglu_backward");
  const SwigluProblem forward = swiglu_problem(call, x, activation, counts);
  call.check(grad_y, "grad_y", x.dtype, with_width(x, forward.width));
  call.run(SwigluBackwardProblem{
      forward, call.rows(grad_y), call.output(grad_x, "grad_x", x.dtype, x.shape),
      call.optional_output<float>(grad_weights, "grad_weights", DType::Float32, x.shape.without_last())});
}

void dequantize(const Context& context, const View& q, const View& scales, int64_t group_size, DType dtype,
                const std::optional<View>& counts, const Output& x) {
  Call call(context, "dequantize");
  call.check_rank(q, "q", Accepts::Anything, 1);
  call.require(q.dtype == DType::Int8 || q.dtype == DType::Float8E4M3,
               "q must be float8_e4m3fn or int8, got ", q.dtype);
  call.require(dtype == DType::Float32 || dtype == DType::Float16 || dtype == DType::BFloat16,
               "dtype must be float32, float16 or bfloat16, got ", dtype);
  const int shift = group_shift(call, group_size, q.shape[-1], "q");
  const bool packed = scales.dtype == DType::Int32;
  const int64_t groups = q.shape[-1] >> shift;
  call.check(scales, "scales", packed ? DType::Int32 : DType::Float32,
             with_width(q, packed ? ceil_div(groups, kExponentsPerWord) : groups));
  const View words = is_addressable(scales, 1) ? scales : call.readable(scales);
  const DequantizeProblem problem{call.rows(q),
                                  q.dtype == DType::Int8,
                                  {rows_of(words), words.strides[-1], packed, groups},
                                  live_rows(call, q, "q", counts),
                                  q.shape[-1],
                                  shift,
                                  dtype,
                                  call.output(x, "x", dtype, q.shape)};
  if (q.shape.product() == 0) return;
  check_packed_groups(call, problem);
  call.run(problem);
}

}  // namespace moesaic

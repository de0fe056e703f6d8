// `linear` and `grouped_linear`. For a quantized weight they call `quantize` on their input first.
#include "layers/scratch.h"
#include "ops/gemm/operands.h"

namespace moesaic {
namespace {

// The names that differ between `linear` and `grouped_linear`.
struct Names {
  const char* x;
  const char* grad_x;
};
constexpr Names kDense{"x", "grad_x"};
constexpr Names kGrouped{"rows", "grad_rows"};
constexpr WeightNames kWeight{"weight", "weight.codes", "weight.scales", "weight.master"};

void check_owned_rows(Call& call, const RowGroups& groups) {
  if (!call.can_read_values() || !call.start()) return;
  for (int64_t expert = 0; expert < groups.count; ++expert) {
    const int64_t first = groups.start(expert);
    const int64_t end = groups.start(expert + 1);
    call.require(first <= end, "offsets must not fall, got ", first, " and then ", end, " for expert ",
                 expert);
    const int64_t count = groups[expert].count;
    call.require(count >= 0 && count <= end - first, "counts must be from 0 to the ", end - first,
                 " rows that expert ", expert, " has room for, got ", count);
  }
}

// `rows` are the inputs of the product or the gradients of its results.
RowGroups row_groups(Call& call, const View& rows, const char* name, const Weight& weight,
                     const ExpertRows& owners) {
  check_weight(call, weight, kWeight, 3, "[E, N, K]");
  call.require(owners.offsets || owners.counts, "offsets or counts must be given, got neither");
  const int64_t experts = weight.values.shape[0];
  RowGroups groups{rows.shape.without_last().product(), experts};
  const auto one_each = [&](const View& view, const char* view_name, int64_t count) {
    call.check(view, view_name, Accepts::Integer);
    call.require(view.shape == Dims{count}, view_name, " must have shape ", Dims{count}, " for the ", experts,
                 " experts of weight, got ", view.shape);
    return call.values(call.indices(view));
  };
  if (owners.counts) groups.counts = one_each(*owners.counts, "counts", experts);
  if (owners.offsets) {
    call.require(rows.shape.rank() == 2, name, " must have two dimensions with offsets, got shape ",
                 rows.shape);
    groups.offsets = one_each(*owners.offsets, "offsets", experts + 1);
    call.check_values(*owners.offsets, "offsets", 0, groups.rows);
  } else {
    call.require(rows.shape.rank() == 3 && rows.shape[0] == experts, name, " must have shape [", experts,
                 ", T, K] with counts alone, got ", rows.shape);
  }
  check_owned_rows(call, groups);
  return groups;
}

RowGroups backward_groups(Call& call, const View& grad_y, const Weight& weight, const ExpertRows& owners) {
  call.require(
      owners.offsets.has_value(),
      "has no gradient with counts alone; to train, flatten rows to [E * T, K] and pass offsets too");
  call.check_rank(grad_y, "grad_y", Accepts::Floating, 2);
  return row_groups(call, grad_y, "grad_y", weight, owners);
}

void check_width(const Call& call, const View& x, const char* name, const Weight& weight) {
  call.require(x.shape[-1] == weight.values.shape[-1], name,
               " and weight must agree in their last size, got shapes ", x.shape, " and ",
               weight.values.shape);
}

void check_quantized_rows(Call& call, const QuantizedRows& rows, const Weight& weight) {
  call.require(weight.scales.has_value(), "weight must be quantized if rows come with scales, got ",
               weight.values.dtype);
  call.require(rows.codes.dtype == DType::Float8E4M3,
               "rows must be float8_e4m3fn if they come with scales, got ", rows.codes.dtype);
  call.check(rows.scales, "scales", DType::Float32,
             with_width(rows.codes, rows.codes.shape[-1] / kWeightBlock));
}

View some_rows(const View& view, RowRange range) {
  return {const_cast<char*>(rows_of(view).at(range.first)),
          view.dtype,
          view.device,
          {range.count, view.shape[-1]},
          {view.strides[-2], view.strides[-1]}};
}

// Rows that no expert owns are not read. Those of neighbouring experts go into one call.
void quantize_owned_rows(const Context& context, const RowGroups& groups, const View& x,
                         const QuantizeOptions& options, const QuantizedRows& to) {
  for (int64_t group = 0; group < groups.count;) {
    RowRange range = groups[group++];
    while (group < groups.count && groups.start(group) == range.first + range.count)
      range.count += groups[group++].count;
    if (range.count > 0)
      quantize(context, some_rows(x, range), options, some_rows(to.codes, range),
               some_rows(to.scales, range));
  }
}

// All of the product but its left operand, which has x's shape.
GemmProblem forward_problem(Call& call, const RowGroups& groups, const View& x, const Weight& weight,
                            const std::optional<View>& bias, DType dtype, const Output& y) {
  const Dims& shape = weight.values.shape;
  Values bias_rows;
  if (bias) {
    call.check(*bias, "bias", Accepts::Floating);
    call.require(bias->shape == shape.without_last(), "bias must have shape ", shape.without_last(),
                 " to go with weight, got ", bias->shape);
    bias_rows = {call.rows(*bias), bias->dtype};
  }
  return {groups,
          {},
          weight_matrix(call, weight),
          Result{call.output(y, "y", dtype, with_width(x, shape[-2])), dtype},
          tile_memory(call, groups.rows, shape[-2], shape[-1], false),
          bias_rows};
}

void run_forward(Call& call, const Names& names, const RowGroups& groups, const View& x, const Weight& weight,
                 const std::optional<View>& bias, DType dtype, const Output& y,
                 const std::optional<View>& counts = {}) {
  check_width(call, x, names.x, weight);
  GemmProblem problem = forward_problem(call, groups, x, weight, bias, dtype, y);
  if (!weight.scales) {
    problem.x = row_matrix(call, x);
    return call.run(problem);
  }
  const View input = call.readable(x);
  const QuantizedRows quantized = quantized_scratch(call, x.shape);
  problem.x = row_matrix(call, quantized);
  call.start();
  QuantizeOptions options = input_options(weight);
  if (groups.offsets && call.can_read_values()) {
    quantize_owned_rows(call.context(), groups, input, options, quantized);
  } else {
    // On CUDA the host does not know the offsets. Rows between the groups get codes, which nothing reads.
    if (!groups.offsets) options.counts = counts;
    quantize(call.context(), input, options, quantized.codes, quantized.scales);
  }
  call.run(problem);
}

// All of the sums over rows but x.
WgradProblem wgrad_problem(Call& call, const RowGroups& groups, const View& grad_y, const Weight& weight,
                           const Output& grad_weight, const Output& grad_bias) {
  const Dims& shape = weight.values.shape;
  call.check(grad_y, "grad_y", Accepts::Floating, with_width(grad_y, shape[-2]));
  return {groups,
          row_matrix(call, grad_y),
          {},
          weight_gradient(call, grad_weight, "grad_weight", weight),
          tile_memory(call, groups.rows, shape[-2], shape[-1], true),
          call.optional_output<float>(grad_bias, "grad_bias", DType::Float32, shape.without_last())};
}

void run_backward(Call& call, const Names& names, const RowGroups& groups, const View& grad_y,
                  const std::optional<View>& x, const Weight& weight, const Output& grad_x,
                  const Output& grad_weight, const Output& grad_bias) {
  const Dims x_shape = with_width(grad_y, weight.values.shape[-1]);
  call.require(x || !grad_weight, "grad_weight needs ", names.x, ", got none");
  if (x) call.check(*x, names.x, Accepts::Floating, x_shape);
  const DType dtype = x ? x->dtype : grad_y.dtype;
  WgradProblem wgrad = wgrad_problem(call, groups, grad_y, weight, grad_weight, grad_bias);
  if (grad_weight) wgrad.x = row_matrix(call, *x);
  GemmProblem dgrad{groups, wgrad.grad_y, grad_x ? weight_matrix(call, weight).transposed() : WeightMatrix{},
                    Result{call.optional_output(grad_x, names.grad_x, dtype, x_shape), dtype}, wgrad.memory};
  if (grad_x) reserve_widened_weight(call, dgrad);
  call.run(dgrad);
  call.run(wgrad);
}

}  // namespace

void linear(const Context& context, const View& x, const Weight& weight, const std::optional<View>& bias,
            std::optional<DType> out_dtype, const Output& y) {
  Call call(context, "linear");
  call.check_rank(x, "x", Accepts::Floating, 1);
  check_weight(call, weight, kWeight, 2, "[N, K]");
  const DType own = product_dtype(x.dtype, weight);
  const DType dtype = out_dtype.value_or(own);
  call.require(dtype == own || dtype == DType::Float32, "out_dtype must be float32 or that of the product, ",
               own, ", got ", dtype);
  run_forward(call, kDense, {x.shape.without_last().product()}, x, weight, bias, dtype, y);
}

void linear_backward(const Context& context, const View& grad_y, const std::optional<View>& x,
                     const Weight& weight, const Output& grad_x, const Output& grad_weight,
                     const Output& grad_bias) {
  Call call(context, "linear_backward");
  call.check_rank(grad_y, "grad_y", Accepts::Floating, 1);
  check_weight(call, weight, kWeight, 2, "[N, K]");
  run_backward(call, kDense, {grad_y.shape.without_last().product()}, grad_y, x, weight, grad_x, grad_weight,
               grad_bias);
}

void grouped_linear(const Context& context, const View& rows, const Weight& weight, const ExpertRows& owners,
                    const std::optional<View>& bias, const Output& y) {
  Call call(context, "grouped_linear");
  call.require(rows.dtype != DType::Float8E4M3, "rows must come with scales, got float8_e4m3fn codes alone");
  call.check_rank(rows, "rows", Accepts::Floating, 2);
  run_forward(call, kGrouped, row_groups(call, rows, "rows", weight, owners), rows, weight, bias,
              product_dtype(rows.dtype, weight), y, owners.counts);
}

void grouped_linear_backward(const Context& context, const View& grad_y, const std::optional<View>& rows,
                             const Weight& weight, const ExpertRows& owners, const Output& grad_rows,
                             const Output& grad_weight, const Output& grad_bias) {
  Call call(context, "grouped_linear");
  run_backward(call, kGrouped, backward_groups(call, grad_y, weight, owners), grad_y, rows, weight, grad_rows,
               grad_weight, grad_bias);
}

void grouped_linear(const Context& context, const QuantizedRows& rows, const Weight& weight,
                    const ExpertRows& owners, const std::optional<View>& bias, const Output& y) {
  Call call(context, "grouped_linear");
  call.check_rank(rows.codes, "rows", Accepts::Anything, 2);
  const RowGroups groups = row_groups(call, rows.codes, "rows", weight, owners);
  check_width(call, rows.codes, "rows", weight);
  check_quantized_rows(call, rows, weight);
  GemmProblem problem = forward_problem(call, groups, rows.codes, weight, bias, DType::BFloat16, y);
  problem.x = row_matrix(call, rows);
  call.run(problem);
}

void grouped_linear_backward(const Context& context, const View& grad_y, const QuantizedRows& rows,
                             const Weight& weight, const ExpertRows& owners, const Output& grad_weight,
                             const Output& grad_bias) {
  Call call(context, "grouped_linear");
  const RowGroups groups = backward_groups(call, grad_y, weight, owners);
  call.check(rows.codes, "rows", Accepts::Anything, with_width(grad_y, weight.values.shape[-1]));
  check_quantized_rows(call, rows, weight);
  WgradProblem wgrad = wgrad_problem(call, groups, grad_y, weight, grad_weight, grad_bias);
  wgrad.x = row_matrix(call, rows);
  call.run(wgrad);
}

}  // namespace moesaic

#include "moesaic/gemm.h"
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

void check_dense_weight(Call& call, const View& weight) {
  call.check(weight, "weight", Accepts::Floating);
  call.require(weight.shape.rank() == 2, "weight must have shape [N, K], got ", weight.shape);
}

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
RowGroups row_groups(Call& call, const View& rows, const char* name, const View& weight,
                     const ExpertRows& owners) {
  check_expert_weight(call, weight, "weight", "[E, N, K]");
  call.require(owners.offsets || owners.counts, "offsets or counts must be given, got neither");
  const int64_t experts = weight.shape[0];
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

void run_forward(Call& call, const Names& names, const RowGroups& groups, const View& x, const View& weight,
                 const std::optional<View>& bias, DType dtype, const Output& y) {
  const int64_t n = weight.shape[-2];
  const int64_t k = weight.shape[-1];
  call.require(x.shape[-1] == k, names.x, " and weight must agree in their last size, got shapes ", x.shape,
               " and ", weight.shape);
  Values bias_rows;
  if (bias) {
    call.check(*bias, "bias", Accepts::Floating);
    call.require(bias->shape == weight.shape.without_last(), "bias must have shape ",
                 weight.shape.without_last(), " to go with weight, got ", bias->shape);
    bias_rows = {call.rows(*bias), bias->dtype};
  }
  call.run_on_cpu(GemmProblem{groups, row_matrix(call, x), weight_of(call, weight),
                              Result{call.output(y, "y", dtype, with_width(x, n)), dtype},
                              tile_memory(call, groups.rows, n, k, false), bias_rows});
}

void run_backward(Call& call, const Names& names, const RowGroups& groups, const View& grad_y,
                  const std::optional<View>& x, const View& weight, const Output& grad_x,
                  const Output& grad_weight, const Output& grad_bias) {
  const int64_t n = weight.shape[-2];
  const int64_t k = weight.shape[-1];
  call.check(grad_y, "grad_y", Accepts::Floating, with_width(grad_y, n));
  call.require(x || !grad_weight, "grad_weight needs ", names.x, ", got none");
  if (x) call.check(*x, names.x, Accepts::Floating, with_width(grad_y, k));
  const DType dtype = x ? x->dtype : grad_y.dtype;
  const RowMatrix grad = row_matrix(call, grad_y);
  const TileMemory memory = tile_memory(call, groups.rows, n, k, true);
  const GemmProblem dgrad{
      groups, grad, grad_x ? weight_of(call, weight).transposed() : Weight{},
      Result{call.optional_output(grad_x, names.grad_x, dtype, with_width(grad_y, k)), dtype}, memory};
  const WgradProblem wgrad{
      groups,
      grad,
      grad_weight ? row_matrix(call, *x) : RowMatrix{},
      Result{call.optional_output(grad_weight, "grad_weight", weight.dtype, weight.shape), weight.dtype},
      memory,
      call.optional_output<float>(grad_bias, "grad_bias", DType::Float32, weight.shape.without_last())};
  call.run_on_cpu(dgrad);
  call.run_on_cpu(wgrad);
}

}  // namespace

void linear(const Context& context, const View& x, const View& weight, const std::optional<View>& bias,
            std::optional<DType> out_dtype, const Output& y) {
  Call call(context, "linear");
  call.require_cpu();
  call.check_rank(x, "x", Accepts::Floating, 1);
  check_dense_weight(call, weight);
  const DType own = promoted(x.dtype, weight.dtype);
  const DType dtype = out_dtype.value_or(own);
  call.require(dtype == own || dtype == DType::Float32, "out_dtype must be float32 or that of the product, ",
               own, ", got ", dtype);
  run_forward(call, kDense, {x.shape.without_last().product()}, x, weight, bias, dtype, y);
}

void linear_backward(const Context& context, const View& grad_y, const std::optional<View>& x,
                     const View& weight, const Output& grad_x, const Output& grad_weight,
                     const Output& grad_bias) {
  Call call(context, "linear_backward");
  call.require_cpu();
  call.check_rank(grad_y, "grad_y", Accepts::Floating, 1);
  check_dense_weight(call, weight);
  run_backward(call, kDense, {grad_y.shape.without_last().product()}, grad_y, x, weight, grad_x, grad_weight,
               grad_bias);
}

void grouped_linear(const Context& context, const View& rows, const View& weight, const ExpertRows& owners,
                    const std::optional<View>& bias, const Output& y) {
  Call call(context, "grouped_linear");
  call.require_cpu();
  call.check_rank(rows, "rows", Accepts::Floating, 2);
  run_forward(call, kGrouped, row_groups(call, rows, "rows", weight, owners), rows, weight, bias,
              promoted(rows.dtype, weight.dtype), y);
}

void grouped_linear_backward(const Context& context, const View& grad_y, const std::optional<View>& rows,
                             const View& weight, const ExpertRows& owners, const Output& grad_rows,
                             const Output& grad_weight, const Output& grad_bias) {
  Call call(context, "grouped_linear");
  call.require_cpu();
  call.require(
      owners.offsets.has_value(),
      "has no gradient with counts alone; to train, flatten rows to [E * T, K] and pass offsets too");
  call.check_rank(grad_y, "grad_y", Accepts::Floating, 2);
  run_backward(call, kGrouped, row_groups(call, grad_y, "grad_y", weight, owners), grad_y, rows, weight,
               grad_rows, grad_weight, grad_bias);
}

}  // namespace moesaic

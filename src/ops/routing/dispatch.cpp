#include "core/call.h"
#include "moesaic/routing.h"
#include "ops/routing/dispatch_problem.h"

namespace moesaic {
namespace {

void check_links(Call& call, const Placement& placement) {
  if (!call.can_read_values() || !call.start()) return;
  for (int64_t pick = 0; pick < placement.pick_count(); ++pick) {
    call.require(placement.row_of(pick) != kBadIndex,
                 "plan.slots must hold -1 or a row that plan.picks maps back, got ", placement.slots[pick],
                 " for pick ", pick);
  }
  for (int64_t row = 0; row < placement.rows; ++row) {
    call.require(placement.pick_of(row) != kBadIndex,
                 "plan.picks must hold -1 or a pick that plan.slots maps back, got ", placement.picks[row],
                 " for row ", row);
  }
}

Placement placement_of(Call& call, const View& slots, const View& picks) {
  call.check_rank(slots, "plan.slots", Accepts::Integer, 1);
  call.check(slots, "plan.slots", DType::Int32, slots.shape);
  call.check(picks, "plan.picks", DType::Int32, {picks.shape.product()});
  call.require(slots.shape[-1] <= kMaxTopK, "plan.slots must have at most ", kMaxTopK,
               " picks a token, got shape ", slots.shape);
  const Placement placement{
      static_cast<const int32_t*>(call.dense(slots)), static_cast<const int32_t*>(call.dense(picks)),
      slots.shape.without_last().product(), static_cast<int>(slots.shape[-1]), picks.shape[0]};
  check_links(call, placement);
  return placement;
}

// All but the rows and the result. `like` has their dtype and width.
CombineProblem combine_problem(Call& call, const View& like, const std::optional<View>& weights,
                               const View& slots, const View& picks) {
  CombineProblem problem{placement_of(call, slots, picks), {}, like.dtype, like.shape[-1]};
  if (weights) {
    call.check(*weights, "weights", Accepts::Floating, slots.shape);
    problem.weights = {call.rows(*weights), weights->dtype};
  }
  return problem;
}

void run_combine(Call& call, const View& rows, const std::optional<View>& weights, const View& slots,
                 const View& picks, const Output& y) {
  call.check_rank(rows, "rows", Accepts::Floating, 2);
  CombineProblem problem = combine_problem(call, rows, weights, slots, picks);
  call.check(rows, "rows", Accepts::Floating, {problem.placement.rows, problem.width});
  problem.rows = call.rows(rows);
  problem.y = call.output(y, "y", rows.dtype, with_width(slots, problem.width));
  if (problem.width > 0) call.run(problem);
}

}  // namespace

int64_t dispatch_rows(int64_t picks, int64_t num_experts, int64_t align) {
  const Checks call("plan_dispatch");
  call.check_range(num_experts, "num_experts", 1, kMaxExperts);
  call.check_range(align, "align", 1, INT32_MAX);
  call.require(picks >= 0 && picks <= INT32_MAX, "ids must hold under 2^31 picks, got ", picks);
  const int64_t rows = round_up(picks + num_experts * (align - 1), align);
  call.require(rows <= INT32_MAX, "ids and align must give under 2^31 rows, got ", rows);
  return rows;
}

void plan_dispatch(const Context& context, const View& ids, int64_t num_experts, int64_t align,
                   const DispatchPlan& plan) {
  Call call(context, "plan_dispatch");
  call.check_rank(ids, "ids", Accepts::Integer, 1);
  call.require(ids.shape[-1] <= kMaxTopK, "ids must have at most ", kMaxTopK, " picks a token, got shape ",
               ids.shape);
  const int64_t picks = ids.shape.product();
  const int64_t rows = dispatch_rows(picks, num_experts, align);
  call.check_values(ids, "ids", -1, num_experts - 1);
  const SortPlan split =
      call.on_cuda() ? plan_sort(picks, num_experts, gpu::device_info(call.context())) : SortPlan{};
  const DType dtype = ids.dtype == DType::Int32 ? DType::Int32 : DType::Int64;
  call.run(SortProblem{call.dense(ids, dtype), dtype, picks, static_cast<int>(num_experts), align, rows,
                       split, call.scratch<int32_t>(split.counters(num_experts)),
                       call.output<int32_t>(plan.counts, "plan.counts", DType::Int32, {num_experts}),
                       call.output<int32_t>(plan.offsets, "plan.offsets", DType::Int32, {num_experts + 1}),
                       call.output<int32_t>(plan.slots, "plan.slots", DType::Int32, ids.shape),
                       call.output<int32_t>(plan.picks, "plan.picks", DType::Int32, {rows})});
}

void dispatch(const Context& context, const View& x, const View& slots, const View& picks,
              const Output& rows) {
  Call call(context, "dispatch");
  call.check_rank(x, "x", Accepts::Anything, 1);
  const Placement placement = placement_of(call, slots, picks);
  const int64_t width = x.shape[-1];
  call.check(x, "x", Accepts::Anything, with_width(slots, width));
  const DispatchProblem problem{placement, call.rows(x), width * size_of(x.dtype),
                                call.output<char>(rows, "rows", x.dtype, {placement.rows, width})};
  if (width > 0) call.run(problem);
}

void dispatch_backward(const Context& context, const View& grad_rows, const View& slots, const View& picks,
                       const Output& grad_x) {
  Call call(context, "dispatch");
  call.require(grad_rows.dtype <= DType::BFloat16,
               "only an x of float32, float16 or bfloat16 has a gradient, got ", grad_rows.dtype,
               "; detach it");
  run_combine(call, grad_rows, std::nullopt, slots, picks, grad_x);
}

void dispatch_weights(const Context& context, const View& weights, const View& slots, const View& picks,
                      const Output& row_weights) {
  Call call(context, "dispatch_weights");
  const Placement placement = placement_of(call, slots, picks);
  call.check(weights, "weights", Accepts::Floating, slots.shape);
  call.run(DispatchWeightsProblem{placement, true, weights.dtype, call.dense(weights),
                                  call.output(row_weights, "row_weights", weights.dtype, picks.shape)});
}

void dispatch_weights_backward(const Context& context, const View& grad_row_weights, const View& slots,
                               const View& picks, const Output& grad_weights) {
  Call call(context, "dispatch_weights_backward");
  const Placement placement = placement_of(call, slots, picks);
  const DType dtype = grad_row_weights.dtype;
  call.check(grad_row_weights, "grad_row_weights", Accepts::Floating, picks.shape);
  call.run(DispatchWeightsProblem{placement, false, dtype, call.dense(grad_row_weights),
                                  call.output(grad_weights, "grad_weights", dtype, slots.shape)});
}

void combine(const Context& context, const View& rows, const std::optional<View>& weights, const View& slots,
             const View& picks, const Output& y) {
  Call call(context, "combine");
  run_combine(call, rows, weights, slots, picks, y);
}

void combine_backward(const Context& context, const View& grad_y, const std::optional<View>& rows,
                      const std::optional<View>& weights, const View& slots, const View& picks,
                      const Output& grad_rows, const Output& grad_weights) {
  Call call(context, "combine_backward");
  call.check_rank(grad_y, "grad_y", Accepts::Floating, 1);
  CombineProblem forward = combine_problem(call, grad_y, weights, slots, picks);
  const Dims rows_shape{forward.placement.rows, forward.width};
  call.check(grad_y, "grad_y", Accepts::Floating, with_width(slots, forward.width));
  call.require(rows || !grad_weights, "grad_weights needs rows, got none");
  if (rows) call.check(*rows, "rows", grad_y.dtype, rows_shape);
  if (grad_weights) forward.rows = call.rows(*rows);
  call.run(CombineBackwardProblem{
      forward, call.rows(grad_y), call.output(grad_rows, "grad_rows", grad_y.dtype, rows_shape),
      call.optional_output<float>(grad_weights, "grad_weights", DType::Float32, slots.shape)});
}

}  // namespace moesaic

#include "core/call.h"
#include "moesaic/routing.h"
#include "routing/dispatch_tasks.h"

namespace moesaic {
namespace {

// Shorter chunks count faster side by side; fewer keep the scan over them short.
constexpr int64_t kShortestChunk = 512;
constexpr int64_t kMostChunks = 128;

Placement placement_of(Call& call, const View& slots, const View& picks) {
  call.check_rank(slots, "plan.slots", Accepts::Index, 1);
  call.check(slots, "plan.slots", DType::Int32, slots.shape);
  call.check(picks, "plan.picks", DType::Int32, {picks.shape.product()});
  call.require(slots.shape[-1] <= kMaxTopK, "plan.slots must have at most ", kMaxTopK,
               " picks a token, got shape ", slots.shape);
  call.check_values(slots, "plan.slots", -1, picks.shape[0] - 1);
  return {static_cast<const int32_t*>(call.dense(slots)), static_cast<const int32_t*>(call.dense(picks)),
          slots.shape.without_last().product(), static_cast<int>(slots.shape[-1]), picks.shape[0]};
}

Dims token_shape(const View& slots, int64_t width) { return slots.shape.without_last().followed_by({width}); }

CombineTask combine_task(Call& call, const View& rows, const std::optional<View>& weights, const View& slots,
                         const View& picks) {
  call.check_rank(rows, "rows", Accepts::Floating, 2);
  const Placement placement = placement_of(call, slots, picks);
  call.check(rows, "rows", Accepts::Floating, {placement.rows, rows.shape[-1]});
  CombineTask task{placement, call.rows(rows), rows.dtype, rows.shape[-1]};
  if (weights) {
    call.check(*weights, "weights", Accepts::Floating, slots.shape);
    task.weights = {call.rows(*weights), weights->dtype};
  }
  return task;
}

}  // namespace

int64_t dispatch_rows(int64_t picks, int64_t num_experts, int64_t align) {
  const Context context;
  const Call call(context, "plan_dispatch");
  call.check_range(num_experts, "num_experts", 1, kMaxExperts);
  call.check_range(align, "align", 1, INT32_MAX);
  const int64_t rows = round_up(picks + num_experts * (align - 1), align);
  call.require(rows <= INT32_MAX, "ids and align must give under 2^31 rows, got ", rows);
  return rows;
}

void plan_dispatch(const Context& context, const View& ids, int64_t num_experts, int64_t align,
                   const DispatchPlan& plan) {
  Call call(context, "plan_dispatch");
  call.check_rank(ids, "ids", Accepts::Index, 1);
  call.require(ids.shape[-1] <= kMaxTopK, "ids must have at most ", kMaxTopK, " picks a token, got shape ",
               ids.shape);
  const int64_t picks = ids.shape.product();
  const int64_t rows = dispatch_rows(picks, num_experts, align);
  call.check_values(ids, "ids", -1, num_experts - 1);
  const int64_t chunks =
      call.on_cuda() ? clamped<int64_t>(ceil_div(picks, kShortestChunk), 1, kMostChunks) : 1;
  call.run(PlanTask{call.dense(ids), ids.dtype, picks, static_cast<int>(num_experts), align, rows, chunks,
                    ceil_div(picks, chunks), call.scratch<int32_t>(chunks * num_experts),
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
  call.check(x, "x", Accepts::Anything, token_shape(slots, width));
  const DispatchTask task{placement, call.rows(x), width * size_of(x.dtype),
                          call.output<char>(rows, "rows", x.dtype, {placement.rows, width})};
  if (width > 0) call.run(task);
}

void combine(const Context& context, const View& rows, const std::optional<View>& weights, const View& slots,
             const View& picks, const Output& y) {
  Call call(context, "combine");
  CombineTask task = combine_task(call, rows, weights, slots, picks);
  task.y = call.output(y, "y", rows.dtype, token_shape(slots, task.width));
  if (task.width > 0) call.run(task);
}

void combine_backward(const Context& context, const View& grad_y, const View& rows,
                      const std::optional<View>& weights, const View& slots, const View& picks,
                      const Output& grad_rows, const Output& grad_weights) {
  Call call(context, "combine_backward");
  const CombineTask forward = combine_task(call, rows, weights, slots, picks);
  call.check(grad_y, "grad_y", rows.dtype, token_shape(slots, forward.width));
  call.run(CombineBackwardTask{
      forward, call.rows(grad_y), call.output(grad_rows, "grad_rows", rows.dtype, rows.shape),
      call.optional_output<float>(grad_weights, "grad_weights", DType::Float32, slots.shape)});
}

}  // namespace moesaic

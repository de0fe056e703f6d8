#include "core/call.h"
#include "core/column_sum.h"
#include "moesaic/norm.h"
#include "ops/norm/plan.h"
#include "ops/norm/problem.h"

namespace moesaic {
namespace {

NormProblem norm_problem(Call& call, const View& x, const View& weight, const NormOptions& options) {
  call.check_rank(x, "x", Accepts::Floating, 1);
  call.check(weight, "weight", Accepts::Floating);
  call.require(weight.shape == Dims{x.shape[-1]}, "weight must have shape ", Dims{x.shape[-1]},
               " to go with x, got ", weight.shape);
  call.check_choice(options.rounding, "rounding", NormRounding::AfterWeight);
  call.require(options.eps >= 0, "eps must be 0 or more, got ", options.eps);
  const bool rounds_first = options.rounding == NormRounding::BeforeWeight;
  return {.x = call.rows(x),
          .dtype = x.dtype,
          .tokens = x.shape.without_last().product(),
          .width = x.shape[-1],
          .weight = call.dense(weight),
          .weight_dtype = weight.dtype,
          .eps = call.finite_float(options.eps, "eps"),
          .weight_offset = call.finite_float(options.weight_offset, "weight_offset"),
          .rounds_first = rounds_first,
          .y_dtype = rounds_first ? promoted(x.dtype, weight.dtype) : x.dtype};
}

}  // namespace

void rms_norm(const Context& context, const View& x, const View& weight, const NormOptions& options,
              const Output& y) {
  Call call(context, "rms_norm");
  NormProblem problem = norm_problem(call, x, weight, options);
  problem.y = call.output(y, "y", problem.y_dtype, x.shape);
  if (problem.width > 0) call.run(problem);
}

void rms_norm_backward(const Context& context, const View& grad_y, const View& x, const View& weight,
                       const NormOptions& options, const Output& grad_x, const Output& grad_weight) {
  Call call(context, "rms_norm_backward");
  const NormProblem forward = norm_problem(call, x, weight, options);
  call.check(grad_y, "grad_y", forward.y_dtype, x.shape);
  const int64_t width = forward.width;
  const int64_t chunks = plan_norm_chunks(context, forward.tokens, width);
  const NormBackwardProblem problem{forward, call.rows(grad_y),
                                    call.optional_output(grad_x, "grad_x", x.dtype, x.shape), chunks,
                                    call.scratch<float>(grad_weight ? chunks * width : 0)};
  void* sums = call.optional_output(grad_weight, "grad_weight", DType::Float32, {width});
  if (width == 0) return;
  call.run(problem);
  if (grad_weight)
    call.run(ColumnSumProblem{problem.chunk_sums, 1, chunks, width, width, sums, DType::Float32});
}

}  // namespace moesaic

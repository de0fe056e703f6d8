#include "core/call.h"
#include "ops/attention/attention.h"
#include "ops/attention/rope_problem.h"

namespace moesaic {
namespace {

void rotate(Call& call, const View& q, const View& k, const View& cos, const View& sin, bool is_backward,
            const Output& rotated_q, const Output& rotated_k) {
  call.require(q.shape.rank() == 4 && k.shape.rank() == 4, "q and k must have 4 dimensions, got ", q.shape,
               " and ", k.shape);
  const int64_t width = q.shape[3];
  call.require(width % 2 == 0, "the heads must have an even width, got ", width);
  call.check(q, "q", Accepts::Floating);
  call.check(k, "k", q.dtype, {q.shape[0], q.shape[1], k.shape[2], width});
  const DType table_dtype = cos.dtype == DType::Float32 ? DType::Float32 : q.dtype;
  call.check(cos, "cos", table_dtype, {q.shape[0], q.shape[1], width});
  call.check(sin, "sin", table_dtype, cos.shape);

  const RopeProblem problem{.q = {call.rows(q), call.output(rotated_q, "q", q.dtype, q.shape), q.shape[2]},
                            .k = {call.rows(k), call.output(rotated_k, "k", q.dtype, k.shape), k.shape[2]},
                            .cos = call.rows(cos),
                            .sin = call.rows(sin),
                            .dtype = q.dtype,
                            .table_dtype = table_dtype,
                            .tokens = q.shape[0] * q.shape[1],
                            .half = width / 2,
                            .is_backward = is_backward};
  if (width > 0 && problem.q.count + problem.k.count > 0) call.run(problem);
}

}  // namespace

void rope(const Context& context, const View& q, const View& k, const View& cos, const View& sin,
          const Output& rotated_q, const Output& rotated_k) {
  Call call(context, "rope");
  rotate(call, q, k, cos, sin, false, rotated_q, rotated_k);
}

void rope_backward(const Context& context, const View& grad_rotated_q, const View& grad_rotated_k,
                   const View& cos, const View& sin, const Output& grad_q, const Output& grad_k) {
  Call call(context, "rope_backward");
  rotate(call, grad_rotated_q, grad_rotated_k, cos, sin, true, grad_q, grad_k);
}

}  // namespace moesaic

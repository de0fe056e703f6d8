#include "ops/attention/attention.h"

#include "core/call.h"
#include "ops/attention/problem.h"

namespace moesaic {

void attention(const Context& context, const View& q, const View& k, const View& v, const View& spans,
               double scale, const Output& y, const Output& log_sums) {
  Call call(context, "attention");
  call.require_cpu();
  call.require(q.shape.rank() == 4 && v.shape.rank() == 4, "q and v must have 4 dimensions, got ", q.shape,
               " and ", v.shape);
  const int64_t batch = q.shape[0];
  const int64_t heads = q.shape[1];
  const int64_t queries = q.shape[2];
  const int64_t key_heads = v.shape[1];
  const int64_t keys = v.shape[2];
  call.check(q, "q", Accepts::Floating);
  call.check(k, "k", q.dtype, {batch, key_heads, keys, q.shape[3]});
  call.check(v, "v", q.dtype, {batch, key_heads, keys, v.shape[3]});
  call.require(key_heads > 0 && heads % key_heads == 0, "the ", heads,
               " heads of q must be a multiple of the ", key_heads, " of k");
  call.check(spans, "spans", DType::Int64, {batch, queries, 2});
  call.check_values(spans, "spans", 0, keys);

  AttentionProblem problem{
      .q = call.rows(q),
      .k = call.rows(k),
      .v = call.rows(v),
      .dtype = q.dtype,
      .batch = batch,
      .heads = heads,
      .key_heads = key_heads,
      .queries = queries,
      .keys = keys,
      .width = q.shape[3],
      .value_width = v.shape[3],
      .spans = static_cast<const int64_t*>(call.dense(spans)),
      .scale = call.finite_float(scale, "scale"),
      .y = call.output(y, "y", q.dtype, {batch, queries, heads, v.shape[3]}),
      .log_sums = call.optional_output<float>(log_sums, "log_sums", DType::Float32, {batch, queries, heads})};
  problem.scratch = call.scratch<float>(context.threads * problem.scratch_per_thread());
  call.run_on_cpu(problem);
}

}  // namespace moesaic

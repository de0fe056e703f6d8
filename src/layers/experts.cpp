// The expert layer, from the operations of three families. The products gather their tokens through the plan,
// so no dispatched copy of x or of y's gradient is made.
//
// The backward pass needs no result of the second product (SonicMoE, arXiv 2512.14080). It takes the gradient
// of the activation before the routing weight is applied. Its dot product with the activation is the routing
// weight's gradient, which `swiglu_backward` finds as it applies the weight.
//
// A call takes all its memory before anything runs, and hands the nested calls views that they read in place.
// So none of them can fail once an output has been written.
#include "moesaic/experts.h"

#include "moesaic/quantize.h"
#include "moesaic/routing.h"
#include "ops/gemm/operands.h"

namespace moesaic {
namespace {

// `tokens` is x or the gradient of y.
void check_layer(Call& call, const View& tokens, const char* name, const View& ids, const View& weights,
                 const ExpertParameters& parameters) {
  const auto& [gate_up, down, limit] = parameters;
  call.require_cpu();
  call.check_rank(tokens, name, Accepts::Floating, 1);
  check_expert_weight(call, gate_up, "gate_up", "[E, 2 I, H]");
  call.require(gate_up.shape[1] % 2 == 0 && gate_up.shape[2] == tokens.shape[-1],
               "gate_up must have shape [E, 2 I, ", tokens.shape[-1], "] to go with ", name, ", got ",
               gate_up.shape);
  call.check(down, "down", Accepts::Floating);
  const Dims down_shape{gate_up.shape[0], gate_up.shape[2], gate_up.shape[1] / 2};
  call.require(down.shape == down_shape && down.dtype == gate_up.dtype, "down must be ", gate_up.dtype,
               " of shape ", down_shape, " to go with gate_up, got ", down.dtype, " of shape ", down.shape);
  call.require(!limit || *limit > 0, "limit must be positive, got ", limit.value_or(0));
  call.check_rank(ids, "ids", Accepts::Integer, 1);
  call.require(ids.shape.without_last() == tokens.shape.without_last() && ids.shape[-1] <= kMaxTopK,
               "ids must have a row of at most ", kMaxTopK, " picks for each token of ", name, " ",
               tokens.shape, ", got shape ", ids.shape);
  call.require(ids.shape.product() <= INT32_MAX, "ids must hold under 2^31 picks, got shape ", ids.shape);
  call.check(weights, "weights", Accepts::Floating, ids.shape);
  call.check_values(ids, "ids", -1, gate_up.shape[0] - 1);
}

View dense_view(const Call& call, const void* data, DType dtype, const Dims& shape) {
  return View::dense(data, dtype, shape, call.context().device);
}

View scratch_view(Call& call, DType dtype, const Dims& shape, bool needed = true) {
  return dense_view(call, call.scratch<char>(needed ? shape.product() * size_of(dtype) : 0), dtype, shape);
}

// Its data is null if the output was declined.
View output_view(Call& call, const Output& output, const char* name, DType dtype, const Dims& shape) {
  return dense_view(call, call.optional_output(output, name, dtype, shape), dtype, shape);
}

Result result_of(const View& view) { return {view.data, view.dtype}; }

// The picks, sorted by expert. The backward pass sorts them again, which costs less than keeping the plan.
struct Routing {
  int64_t experts;
  int64_t rows;
  View ids;
  View weights;
  View counts;
  View offsets;
  View slots;
  View picks;

  Routing(Call& call, const View& given_ids, const View& given_weights, int64_t expert_count)
      : experts(expert_count),
        rows(given_ids.shape.product()),
        ids(dense_copy(call, given_ids, given_ids.dtype == DType::Int32 ? DType::Int32 : DType::Int64)),
        weights(dense_copy(call, given_weights, given_weights.dtype)),
        counts(scratch_view(call, DType::Int32, {experts})),
        offsets(scratch_view(call, DType::Int32, {experts + 1})),
        slots(scratch_view(call, DType::Int32, ids.shape)),
        picks(scratch_view(call, DType::Int32, {rows})) {}

  void sort(const Context& context) const {
    plan_dispatch(context, ids, experts, 1, {counts, offsets, slots, picks});
  }
  RowGroups groups() const { return {rows, experts, {rows_of(offsets, 0), DType::Int32}}; }
  RowMatrix gathered(RowMatrix tokens) const {
    tokens.picks = static_cast<const int32_t*>(picks.data);
    tokens.top_k = static_cast<int>(ids.shape[-1]);
    return tokens;
  }

 private:
  static View dense_copy(Call& call, const View& view, DType dtype) {
    return dense_view(call, call.dense(view, dtype), dtype, view.shape);
  }
};

TileMemory layer_memory(Call& call, int64_t rows, const View& gate_up, bool backward) {
  const int64_t widest = larger(gate_up.shape[1], gate_up.shape[2]);
  return tile_memory(call, rows, widest, widest, backward);
}

}  // namespace

void experts(const Context& context, const View& x, const View& ids, const View& weights,
             const ExpertParameters& parameters, const Output& y, const Output& saved) {
  Call call(context, "experts");
  check_layer(call, x, "x", ids, weights, parameters);
  const auto& [gate_up, down, limit] = parameters;
  const DType dtype = promoted(x.dtype, gate_up.dtype);
  const Routing routing(call, ids, weights, gate_up.shape[0]);
  const Dims hidden_shape{routing.rows, gate_up.shape[1]};
  const View result = dense_view(call, call.output(y, "y", dtype, x.shape), dtype, x.shape);
  const View hidden = saved ? output_view(call, saved, "saved", dtype, hidden_shape)
                            : scratch_view(call, dtype, hidden_shape);
  const View activation = scratch_view(call, dtype, {routing.rows, down.shape[2]});
  const View rows = scratch_view(call, dtype, {routing.rows, down.shape[1]});
  const TileMemory memory = layer_memory(call, routing.rows, gate_up, false);
  const GemmProblem first{routing.groups(), routing.gathered(row_matrix(call, x)), weight_of(call, gate_up),
                          result_of(hidden), memory};
  const GemmProblem second{routing.groups(), row_matrix(call, activation), weight_of(call, down),
                           result_of(rows), memory};

  call.start();
  routing.sort(context);
  call.run_on_cpu(first);
  swiglu(context, hidden, {limit}, {}, activation);
  call.run_on_cpu(second);
  combine(context, rows, routing.weights, routing.slots, routing.picks, result);
}

void experts_backward(const Context& context, const View& grad_y, const std::optional<View>& x,
                      const View& ids, const View& weights, const ExpertParameters& parameters,
                      const View& saved, const ExpertGradients& gradients) {
  Call call(context, "experts_backward");
  check_layer(call, grad_y, "grad_y", ids, weights, parameters);
  const auto& [gate_up, down, limit] = parameters;
  const DType dtype = grad_y.dtype;
  call.check(saved, "saved", dtype, {ids.shape.product(), gate_up.shape[1]});
  call.require(x || !gradients.gate_up, "the gradient of gate_up needs x, got none");
  if (x) call.check(*x, "x", Accepts::Floating, grad_y.shape);

  const Routing routing(call, ids, weights, gate_up.shape[0]);
  const View grad_x = output_view(call, gradients.x, "grad_x", dtype, grad_y.shape);
  const View grad_weights = output_view(call, gradients.weights, "grad_weights", DType::Float32, ids.shape);
  const View grad_gate_up = output_view(call, gradients.gate_up, "grad_gate_up", down.dtype, gate_up.shape);
  const View grad_down = output_view(call, gradients.down, "grad_down", down.dtype, down.shape);
  const bool needs_hidden = gradients.x || gradients.weights || gradients.gate_up;
  const View hidden = call.readable(saved);
  const View row_weights = scratch_view(call, weights.dtype, {routing.rows});
  const View grad_row_weights = scratch_view(call, DType::Float32, {routing.rows});
  // First the weighted activation, and then its gradient.
  const View activation = scratch_view(call, dtype, {routing.rows, down.shape[2]});
  const View grad_hidden = scratch_view(call, dtype, saved.shape, needs_hidden);
  const View grad_rows = scratch_view(call, dtype, {routing.rows, down.shape[1]}, bool{gradients.x});

  const TileMemory memory = layer_memory(call, routing.rows, gate_up, true);
  const RowGroups groups = routing.groups();
  const RowMatrix upstream = routing.gathered(row_matrix(call, grad_y));
  const WgradProblem down_wgrad{groups, upstream, row_matrix(call, activation), result_of(grad_down), memory};
  const GemmProblem down_dgrad{groups, upstream, weight_of(call, down).transposed(), result_of(activation),
                               memory};
  const WgradProblem gate_up_wgrad{groups, row_matrix(call, grad_hidden),
                                   x ? routing.gathered(row_matrix(call, *x)) : RowMatrix{},
                                   result_of(grad_gate_up), memory};
  const GemmProblem gate_up_dgrad{groups, row_matrix(call, grad_hidden),
                                  weight_of(call, gate_up).transposed(), result_of(grad_rows), memory};

  call.start();
  routing.sort(context);
  dispatch_weights(context, routing.weights, routing.slots, routing.picks, row_weights);
  if (gradients.down) {
    swiglu(context, hidden, {limit, row_weights}, {}, activation);
    call.run_on_cpu(down_wgrad);
  }
  if (!needs_hidden) return;
  call.run_on_cpu(down_dgrad);
  swiglu_backward(context, activation, hidden, {limit, row_weights}, {}, grad_hidden, grad_row_weights);
  if (gradients.weights)
    dispatch_weights_backward(context, grad_row_weights, routing.slots, routing.picks, grad_weights);
  call.run_on_cpu(gate_up_wgrad);
  call.run_on_cpu(gate_up_dgrad);
  if (gradients.x) dispatch_backward(context, grad_rows, routing.slots, routing.picks, grad_x);
}

}  // namespace moesaic

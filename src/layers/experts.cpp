// The expert layer, from the operations of three families. The products gather their tokens through the plan,
// so no dispatched copy of x or of y's gradient is made.
//
// The backward pass needs no result of the second product (SonicMoE, arXiv 2512.14080). It takes the gradient
// of the activation before the routing weight is applied. Its dot product with the activation is the routing
// weight's gradient, which `swiglu_backward` finds as it applies the weight. With quantized weights, that
// activation is the one before its rounding to e4m3, as are the inputs in the weights' gradients.
//
// A call takes all its memory before anything runs, and hands the nested calls views that they read in place.
// So none of them can fail once an output has been written.
#include "moesaic/experts.h"

#include "layers/scratch.h"
#include "moesaic/routing.h"
#include "ops/gemm/operands.h"

namespace moesaic {
namespace {

constexpr WeightNames kGateUp{"gate_up", "gate_up.codes", "gate_up.scales", "gate_up.master"};
constexpr WeightNames kDown{"down", "down.codes", "down.scales", "down.master"};

void check_projections(Call& call, const View& tokens, const char* name, const Weight& gate_up,
                       const Weight& down) {
  check_weight(call, gate_up, kGateUp, 3, "[E, 2 I, H]");
  const Dims& shape = gate_up.values.shape;
  call.require(shape[1] % 2 == 0 && shape[2] == tokens.shape[-1], "gate_up must have shape [E, 2 I, ",
               tokens.shape[-1], "] to go with ", name, ", got ", shape);
  check_weight(call, down, kDown, 3, "[E, H, I]");
  const Dims down_shape{shape[0], shape[2], shape[1] / 2};
  call.require(down.values.shape == down_shape, "down must have shape ", down_shape,
               " to go with gate_up, got ", down.values.shape);
  const DType dtype = gate_up.scales ? tokens.dtype : gate_up.values.dtype;
  call.require(down.scales || down.values.dtype == dtype, "down must be quantized, or ", dtype, " like ",
               gate_up.scales ? name : "gate_up", ", got ", down.values.dtype);
}

// `tokens` is x or the gradient of y.
void check_layer(Call& call, const View& tokens, const char* name, const View& ids, const View& weights,
                 const ExpertParameters& parameters) {
  const auto& [gate_up, down, limit] = parameters;
  call.require_cpu();
  call.check_rank(tokens, name, Accepts::Floating, 1);
  check_projections(call, tokens, name, gate_up, down);
  call.require(!limit || *limit > 0, "limit must be positive, got ", limit.value_or(0));
  call.check_rank(ids, "ids", Accepts::Integer, 1);
  call.require(ids.shape.without_last() == tokens.shape.without_last() && ids.shape[-1] <= kMaxTopK,
               "ids must have a row of at most ", kMaxTopK, " picks for each token of ", name, " ",
               tokens.shape, ", got shape ", ids.shape);
  call.require(ids.shape.product() <= INT32_MAX, "ids must hold under 2^31 picks, got shape ", ids.shape);
  call.check(weights, "weights", Accepts::Floating, ids.shape);
  call.check_values(ids, "ids", -1, gate_up.values.shape[0] - 1);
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

// The left operand of a product: the values themselves, or their codes if the weight is quantized.
class Factor {
 public:
  // The tokens, from which the first product gathers.
  Factor(Call& call, const View& x, const Weight& weight) : weight_(weight), values_(call.readable(x)) {
    if (weight.scales) quantized_ = quantized_scratch(call, x.shape);
  }
  // The activation, which is not kept unquantized if only its codes are read.
  Factor(Call& call, DType dtype, const Dims& shape, const Weight& weight)
      : Factor(call, scratch_view(call, dtype, shape, !weight.scales), weight) {}

  RowMatrix matrix(Call& call) const {
    return quantized_ ? row_matrix(call, *quantized_) : row_matrix(call, values_);
  }

  void prepare(const Context& context) const {
    if (quantized_) quantize(context, values_, input_options(weight_), quantized_->codes, quantized_->scales);
  }
  void activate(const Context& context, const View& hidden, const SwigluOptions& options) const {
    if (!quantized_) return swiglu(context, hidden, options, {}, values_);
    swiglu_quantize(context, hidden, options, input_options(weight_), quantized_->codes, quantized_->scales);
  }

 private:
  const Weight& weight_;
  View values_;
  std::optional<QuantizedRows> quantized_;
};

struct Sizes {
  int64_t experts;
  int64_t hidden;
  int64_t intermediate;

  explicit Sizes(const Weight& down)
      : experts(down.values.shape[0]), hidden(down.values.shape[1]), intermediate(down.values.shape[2]) {}
};

TileMemory layer_memory(Call& call, int64_t rows, const Sizes& sizes, bool backward) {
  const int64_t widest = larger(2 * sizes.intermediate, sizes.hidden);
  return tile_memory(call, rows, widest, widest, backward);
}

}  // namespace

void experts(const Context& context, const View& x, const View& ids, const View& weights,
             const ExpertParameters& parameters, const Output& y, const Output& saved) {
  Call call(context, "experts");
  check_layer(call, x, "x", ids, weights, parameters);
  const auto& [gate_up, down, limit] = parameters;
  const DType dtype = product_dtype(x.dtype, gate_up);
  const Sizes sizes(down);
  const Routing routing(call, ids, weights, sizes.experts);
  const Dims hidden_shape{routing.rows, 2 * sizes.intermediate};
  const View result = dense_view(call, call.output(y, "y", dtype, x.shape), dtype, x.shape);
  const View hidden = saved ? output_view(call, saved, "saved", dtype, hidden_shape)
                            : scratch_view(call, dtype, hidden_shape);
  const Factor tokens(call, x, gate_up);
  const Factor activation(call, dtype, {routing.rows, sizes.intermediate}, down);
  const View rows = scratch_view(call, dtype, {routing.rows, sizes.hidden});
  const TileMemory memory = layer_memory(call, routing.rows, sizes, false);
  const GemmProblem first{routing.groups(), routing.gathered(tokens.matrix(call)),
                          weight_matrix(call, gate_up), result_of(hidden), memory};
  const GemmProblem second{routing.groups(), activation.matrix(call), weight_matrix(call, down),
                           result_of(rows), memory};

  call.start();
  routing.sort(context);
  tokens.prepare(context);
  call.run_on_cpu(first);
  activation.activate(context, hidden, {limit});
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
  const Sizes sizes(down);
  call.check(saved, "saved", dtype, {ids.shape.product(), 2 * sizes.intermediate});
  call.require(x || !gradients.gate_up, "the gradient of gate_up needs x, got none");
  if (x) call.check(*x, "x", Accepts::Floating, grad_y.shape);

  const Routing routing(call, ids, weights, sizes.experts);
  const View grad_x = output_view(call, gradients.x, "grad_x", dtype, grad_y.shape);
  const View grad_weights = output_view(call, gradients.weights, "grad_weights", DType::Float32, ids.shape);
  const Result grad_gate_up = weight_gradient(call, gradients.gate_up, "grad_gate_up", gate_up);
  const Result grad_down = weight_gradient(call, gradients.down, "grad_down", down);
  const bool needs_hidden = gradients.x || gradients.weights || gradients.gate_up;
  const View hidden = call.readable(saved);
  const View row_weights = scratch_view(call, weights.dtype, {routing.rows});
  const View grad_row_weights = scratch_view(call, DType::Float32, {routing.rows});
  // First the weighted activation, and then its gradient.
  const View activation = scratch_view(call, dtype, {routing.rows, sizes.intermediate});
  const View grad_hidden = scratch_view(call, dtype, saved.shape, needs_hidden);
  const View grad_rows = scratch_view(call, dtype, {routing.rows, sizes.hidden}, bool{gradients.x});

  const TileMemory memory = layer_memory(call, routing.rows, sizes, true);
  const RowGroups groups = routing.groups();
  const RowMatrix upstream = routing.gathered(row_matrix(call, grad_y));
  const WgradProblem down_wgrad{groups, upstream, row_matrix(call, activation), grad_down, memory};
  const GemmProblem down_dgrad{groups, upstream, weight_matrix(call, down).transposed(),
                               result_of(activation), memory};
  const WgradProblem gate_up_wgrad{groups, row_matrix(call, grad_hidden),
                                   x ? routing.gathered(row_matrix(call, *x)) : RowMatrix{}, grad_gate_up,
                                   memory};
  const GemmProblem gate_up_dgrad{groups, row_matrix(call, grad_hidden),
                                  weight_matrix(call, gate_up).transposed(), result_of(grad_rows), memory};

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

// The expert layer, from the operations of three families. The products gather their tokens through the plan,
// so no dispatched copy of x or of y's gradient is made.
//
// The backward pass needs no result of the second product (SonicMoE, arXiv 2512.14080). It takes the gradient
// of the activation before the routing weight is applied. Its dot product with the activation is the routing
// weight's gradient, which `swiglu_backward` finds as it applies the weight. With quantized weights, that
// activation is the one before its rounding to e4m3, as are the inputs in the weights' gradients.
//
// A call takes all its memory before it writes an output, and hands the nested calls views that they read in
// place. So none of them can fail once an output has been written.
#include "moesaic/experts.h"

#include "core/column_sum.h"
#include "cuda/runtime/device.h"
#include "layers/scratch.h"
#include "moesaic/routing.h"
#include "ops/gemm/operands.h"
#include "shared/swiglu.h"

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

// The picks, sorted by expert. The backward pass sorts them again, which costs less than keeping the plan.
struct Routing {
  int64_t experts;
  int64_t rows;
  View ids;
  View counts;
  View offsets;
  View slots;
  View picks;

  Routing(Call& call, const View& given_ids, int64_t expert_count)
      : experts(expert_count),
        rows(given_ids.shape.product()),
        ids(dense_copy(call, given_ids, given_ids.dtype == DType::Int32 ? DType::Int32 : DType::Int64)),
        counts(scratch_view(call, DType::Int32, {experts})),
        offsets(scratch_view(call, DType::Int32, {experts + 1})),
        slots(scratch_view(call, DType::Int32, ids.shape)),
        picks(scratch_view(call, DType::Int32, {rows})) {}

  void sort(const Context& context) const {
    plan_dispatch(context, ids, experts, 1, {counts, offsets, slots, picks});
  }
  RowGroups groups() const {
    return {
        .rows = rows, .count = experts, .offsets = {rows_of(offsets, 0), DType::Int32}, .from_plan = true};
  }
  // Dropped picks leave rows unused at the end. Products do not write them, and to the element-wise
  // operations all rows are those of one expert with this count.
  View used_rows() const {
    return View::dense(static_cast<const int32_t*>(offsets.data) + (offsets.data != nullptr ? experts : 0),
                       DType::Int32, {1}, offsets.device);
  }
  Dims shape(int64_t width) const { return {1, rows, width}; }
  GemmProblem product(const RowMatrix& x, const WeightMatrix& weight, const View& y,
                      const TileMemory& memory) const {
    return {.groups = groups(),
            .x = x,
            .weight = weight,
            .y = {y.data, y.dtype},
            .memory = memory,
            .fills_unowned = false};
  }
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

// x as the left operand of a product: its values, or their codes if the weight is quantized.
class Tokens {
 public:
  Tokens(Call& call, const View& x, const Weight& weight)
      : x_(call.readable(x)), options_(input_options(weight)) {
    if (weight.scales) quantized_ = quantized_scratch(call, x.shape);
  }

  RowMatrix matrix(Call& call) const {
    return quantized_ ? row_matrix(call, *quantized_) : row_matrix(call, x_);
  }

  void prepare(const Context& context) const {
    if (quantized_) quantize(context, x_, options_, quantized_->codes, quantized_->scales);
  }

 private:
  View x_;
  QuantizeOptions options_;
  std::optional<QuantizedRows> quantized_;
};

// The first product, SwiGLU and, if `down` is quantized, the activation's codes. The product's kernel does as
// much of that as it can, and what it passes on to no other kernel needs no memory.
class GateUpForward {
 public:
  GateUpForward(Call& call, const Routing& routing, const GemmProblem& product,
                const ExpertParameters& parameters, bool has_result)
      : product_(product), limit_(parameters.limit), options_(input_options(parameters.down)) {
    const int64_t width = product.weight.n / 2;
    const DType dtype = product.y.dtype;
    options_.counts = routing.used_rows();
    if (parameters.down.scales) quantized_ = quantized_scratch(call, routing.shape(width));
    activates_ = product.can_fuse_swiglu(call.context(), width) && is_aligned(product.y.data);
    quantizes_ = activates_ && quantized_ && product.can_fuse_quantization();
    if (!activates_ && !has_result)
      product_.y.data = scratch_view(call, dtype, routing.shape(2 * width)).data;
    hidden_ = dense_view(call, product_.y.data, dtype, routing.shape(2 * width));
    activated_ = scratch_view(call, dtype, routing.shape(width), !quantized_ || (activates_ && !quantizes_));
    if (activates_)
      product_.swiglu = {FusedSwiglu::Mode::Forward, rounded_limit(limit_, dtype), activated_.data};
    if (quantized_ && quantizes_) fuse_quantization(*quantized_);
  }

  RowMatrix activation(Call& call) const {
    return quantized_ ? row_matrix(call, *quantized_) : row_matrix(call, activated_);
  }

  void run(Call& call) const {
    const Context& context = call.context();
    call.run(product_);
    if (!activates_ && !quantized_) swiglu(context, hidden_, {limit_}, options_.counts, activated_);
    if (!quantized_ || quantizes_) return;
    if (activates_) return quantize(context, activated_, options_, quantized_->codes, quantized_->scales);
    swiglu_quantize(context, hidden_, {limit_}, options_, quantized_->codes, quantized_->scales);
  }

 private:
  void fuse_quantization(const QuantizedRows& to) {
    product_.swiglu.codes = static_cast<uint8_t*>(to.codes.data);
    product_.swiglu.scales = static_cast<float*>(to.scales.data);
    product_.swiglu.pow2 = options_.pow2;
    product_.swiglu.eps = static_cast<float>(options_.eps);
  }

  GemmProblem product_;
  std::optional<double> limit_;
  QuantizeOptions options_;
  std::optional<QuantizedRows> quantized_;
  bool activates_;
  bool quantizes_;
  View hidden_;
  View activated_;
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

// From the gradient of y back through `down` and SwiGLU. It gives the gradients of the first product and of
// each row's routing weight, and the weighted activation, which the gradient of `down` needs.
class DownBackward {
 public:
  DownBackward(Call& call, const Routing& routing, const View& given_weights, const RowMatrix& upstream,
               const ExpertParameters& parameters, const View& saved, const ExpertGradients& wanted,
               const TileMemory& memory)
      : routing_(routing),
        limit_(parameters.limit),
        differentiates_(wanted.x || wanted.weights || wanted.gate_up),
        activates_(wanted.down) {
    const int64_t width = saved.shape[1] / 2;
    weights_ = dense_view(call, call.dense_floats(given_weights), DType::Float32, given_weights.shape);
    hidden_ = dense_view(call, call.dense(saved), saved.dtype, routing.shape(2 * width));
    row_weights_ = scratch_view(call, DType::Float32, {routing.rows});
    grad_row_weights_ = scratch_view(call, DType::Float32, {routing.rows});
    grad_hidden_ = scratch_view(call, saved.dtype, hidden_.shape, differentiates_);
    activated_ = scratch_view(call, saved.dtype, routing.shape(width));
    dgrad_ = routing.product(upstream, weight_matrix(call, parameters.down).transposed(), activated_, memory);
    if (differentiates_) reserve_widened_weight(call, dgrad_);
    if (!differentiates_ || !call.on_cuda() || saved.dtype == DType::Float32 || width % 8 != 0 || width == 0)
      return;
    dot_terms_ = wanted.weights ? ceil_div(width, FusedSwiglu::kDotColumns) : 0;
    dgrad_.swiglu = {.mode = FusedSwiglu::Mode::Backward,
                     .limit = rounded_limit(limit_, saved.dtype),
                     .activated = activates_ ? activated_.data : nullptr,
                     .hidden = hidden_.data,
                     .weights = static_cast<const float*>(row_weights_.data),
                     .grad_hidden = grad_hidden_.data,
                     .dots = call.scratch<float>(dot_terms_ * routing.rows)};
  }

  const View& activated() const { return activated_; }
  const View& grad_hidden() const { return grad_hidden_; }
  const View& grad_row_weights() const { return grad_row_weights_; }

  void run(Call& call) const {
    dispatch_weights(call.context(), weights_, routing_.slots, routing_.picks, row_weights_);
    dgrad_.swiglu.mode == FusedSwiglu::Mode::None ? run_in_steps(call) : run_fused(call);
  }

 private:
  // The activation takes the place of its own gradient.
  void run_in_steps(Call& call) const {
    const auto as_one_expert = [&](const View& view) {
      return dense_view(call, view.data, view.dtype, {1, routing_.rows});
    };
    const SwigluOptions options{limit_, as_one_expert(row_weights_)};
    if (differentiates_) {
      call.run(dgrad_);
      swiglu_backward(call.context(), activated_, hidden_, options, routing_.used_rows(), grad_hidden_,
                      as_one_expert(grad_row_weights_));
    }
    if (activates_) swiglu(call.context(), hidden_, options, routing_.used_rows(), activated_);
  }

  void run_fused(Call& call) const {
    const int64_t rows = routing_.rows;
    float* dots = dgrad_.swiglu.dots;
#ifdef MOESAIC_WITH_CUDA
    // The product leaves the terms of unused rows unwritten.
    if (dots != nullptr) gpu::fill_bytes(call.context(), dots, dot_terms_ * rows * sizeof(float), 0);
#endif
    call.run(dgrad_);
    if (dots != nullptr)
      call.run(ColumnSumProblem{dots, 1, dot_terms_, rows, rows, grad_row_weights_.data, DType::Float32});
  }

  const Routing& routing_;
  std::optional<double> limit_;
  bool differentiates_;
  bool activates_;
  int64_t dot_terms_ = 0;
  View weights_;
  View hidden_;
  View row_weights_;
  View activated_;
  View grad_hidden_;
  View grad_row_weights_;
  GemmProblem dgrad_;
};

}  // namespace

void experts(const Context& context, const View& x, const View& ids, const View& weights,
             const ExpertParameters& parameters, const Output& y, const Output& saved) {
  Call call(context, "experts");
  check_layer(call, x, "x", ids, weights, parameters);
  const auto& [gate_up, down, limit] = parameters;
  const DType dtype = product_dtype(x.dtype, gate_up);
  const Sizes sizes(down);
  const Routing routing(call, ids, sizes.experts);
  const View result = dense_view(call, call.output(y, "y", dtype, x.shape), dtype, x.shape);
  const View pick_weights = call.readable(weights);
  const Tokens tokens(call, x, gate_up);
  const TileMemory memory = layer_memory(call, routing.rows, sizes, false);
  const View hidden = output_view(call, saved, "saved", dtype, {routing.rows, 2 * sizes.intermediate});
  GemmProblem product =
      routing.product(routing.gathered(tokens.matrix(call)), weight_matrix(call, gate_up), hidden, memory);
  product.fills_unowned = bool{saved};
  const GateUpForward first(call, routing, product, parameters, bool{saved});
  const View rows = scratch_view(call, dtype, {routing.rows, sizes.hidden});
  GemmProblem second = routing.product(first.activation(call), weight_matrix(call, down), rows, memory);
  second.groups.settled = true;

  call.start();
  tokens.prepare(context);
  routing.sort(context);
  first.run(call);
  call.run(second);
  combine(context, rows, pick_weights, routing.slots, routing.picks, result);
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

  const Routing routing(call, ids, sizes.experts);
  const View grad_x = output_view(call, gradients.x, "grad_x", dtype, grad_y.shape);
  const View grad_weights = output_view(call, gradients.weights, "grad_weights", DType::Float32, ids.shape);
  const Result grad_gate_up = weight_gradient(call, gradients.gate_up, "grad_gate_up", gate_up);
  const Result grad_down = weight_gradient(call, gradients.down, "grad_down", down);
  const TileMemory memory = layer_memory(call, routing.rows, sizes, true);
  const RowMatrix upstream = routing.gathered(row_matrix(call, grad_y));
  const DownBackward through_down(call, routing, weights, upstream, parameters, saved, gradients, memory);
  const View grad_rows = scratch_view(call, dtype, {routing.rows, sizes.hidden}, bool{gradients.x});
  const RowMatrix grad_hidden = row_matrix(call, through_down.grad_hidden());
  const WgradProblem down_wgrad{routing.groups(), upstream, row_matrix(call, through_down.activated()),
                                grad_down, memory};
  const WgradProblem gate_up_wgrad{routing.groups(), grad_hidden,
                                   x ? routing.gathered(row_matrix(call, *x)) : RowMatrix{}, grad_gate_up,
                                   memory};
  GemmProblem gate_up_dgrad =
      routing.product(grad_hidden, weight_matrix(call, gate_up).transposed(), grad_rows, memory);
  if (gradients.x) reserve_widened_weight(call, gate_up_dgrad);

  call.start();
  routing.sort(context);
  through_down.run(call);
  if (gradients.weights)
    dispatch_weights_backward(context, through_down.grad_row_weights(), routing.slots, routing.picks,
                              grad_weights);
  call.run(down_wgrad);
  call.run(gate_up_wgrad);
  call.run(gate_up_dgrad);
  if (gradients.x) dispatch_backward(context, grad_rows, routing.slots, routing.picks, grad_x);
}

}  // namespace moesaic

#include "moesaic/losses.h"

#include "core/call.h"
#include "ops/losses/problem.h"

namespace moesaic {
namespace {

// The checked layers of one call.
class Layers {
 public:
  Layers(Call& call, std::span<const View> logits, const BalanceOptions& options, bool z, int64_t top_k = 1)
      : call_(call), logits_(logits) {
    call.require(!logits.empty(), "logits must hold at least one layer, got none");
    call.check_choice(options.score, "score", Score::SqrtSoftplus);
    call.check_choice(options.scope, "scope", LossScope::Sequence);
    inputs_ = {.dtype = logits[0].dtype,
               .experts = call.experts_of(logits[0]),
               .score = options.score,
               .z = z,
               .pooled = options.scope == LossScope::Pooled,
               .sequences = 1};
    call.check_range(top_k, "top_k", 1, smaller(inputs_.experts, kMaxTopK));
    inputs_.top_k = static_cast<int>(top_k);
    layers_.reserve(logits.size());
    for (const View& layer : logits) add(layer);
    if (options.mask) set_mask(*options.mask);
    if (options.scope == LossScope::Sequence) split_into_sequences(options.mask);
    cut_into_chunks();
  }

  Dims statistics_shape() const { return {segments(), inputs_.sums_width()}; }

  void set_ids(std::span<const View> ids) {
    if (ids.empty()) return;
    call_.require(ids.size() == layers_.size(), "ids must hold a tensor for each of the ", count(),
                  " layers, got ", ids.size());
    ids_dtype_ = ids[0].dtype == DType::Int32 ? DType::Int32 : DType::Int64;
    for (int i = 0; i < count(); ++i) {
      call_.check_rank(ids[i], "ids", Accepts::Integer, 1);
      const Dims tokens = logits_[i].shape.without_last();
      call_.require(ids[i].dtype == ids[0].dtype, "ids must all be ", ids[0].dtype, ", got ", ids[i].dtype);
      call_.require(ids[i].shape[-1] == inputs_.top_k && same_tokens(ids[i].shape.without_last(), tokens),
                    "ids must have shape ", tokens.followed_by({inputs_.top_k}), ", got ", ids[i].shape);
      call_.check_values(ids[i], "ids", -1, inputs_.experts - 1);
      layers_[i].ids = call_.dense(ids[i], *ids_dtype_);
    }
  }

  void sum_into(double* statistics) {
    const int width = inputs_.sums_width();
    const bool direct = call_.on_cuda() && chunks_ == segments();
    LossPartialsProblem problem{
        .inputs = inputs_,
        .partials = call_.scratch<float>(direct ? 0 : chunks_ * width),
        .segment_chunks = call_.scratch<RowRange>(inputs_.ragged && !inputs_.pooled ? segments() : 0),
        .statistics = direct ? statistics : nullptr,
        .has_ids = ids_dtype_.has_value(),
        .ids_dtype = ids_dtype_.value_or(DType::Int32)};
    for_each_launch(problem.inputs, [&](std::span<const Layer> layers) {
      for (size_t i = 0; i < layers.size(); ++i) problem.ids[i] = layers[i].ids;
      call_.run(problem);
      problem.first_chunk += problem.inputs.chunks();
    });
    if (direct) return;
    call_.run(ColumnSumProblem{problem.partials, segments(), inputs_.pooled ? chunks_ : most_chunks_, width,
                               width, statistics, DType::Float64, problem.segment_chunks});
  }

  void backward(const View& grad_loss, const View& coefficients, const Output& grad_logits) {
    call_.check(grad_loss, "grad_loss", Accepts::Floating, {});
    call_.check(coefficients, "coefficients", DType::Float32, {segments(), inputs_.sums_width() / 2});
    LossBackwardProblem problem{
        inputs_, call_.dense_floats(coefficients), call_.dense_floats(grad_loss),
        call_.output(grad_logits, "grad_logits", inputs_.dtype, {rows_, inputs_.experts})};
    for_each_launch(problem.inputs, [&](std::span<const Layer> layers) {
      for (size_t i = 0; i < layers.size(); ++i) problem.first_rows[i] = layers[i].first_row;
      call_.run(problem);
    });
  }

 private:
  struct Layer {
    LossLayer rows;
    int64_t first_row;  // among the rows of all layers
    int64_t chunks;
    const void* ids;
  };

  int count() const { return static_cast<int>(layers_.size()); }
  int64_t segments() const { return inputs_.pooled ? 1 : count() * inputs_.sequences; }

  void add(const View& layer) {
    call_.require(call_.experts_of(layer) == inputs_.experts && layer.dtype == inputs_.dtype,
                  "logits must all have ", inputs_.experts, " experts and be ", inputs_.dtype, ", got shape ",
                  layer.shape, " and ", layer.dtype);
    const int64_t tokens = layer.shape.product() / inputs_.experts;
    layers_.push_back({{call_.rows(layer), tokens}, rows_});
    rows_ += tokens;
  }

  void set_mask(const View& mask) {
    call_.check_mask(mask);
    for (const View& layer : logits_) {
      const Dims tokens = layer.shape.without_last();
      call_.require(same_tokens(mask.shape, tokens),
                    "mask must have one entry for each token of logits, so shape ", tokens,
                    " unless one of them is flat, got ", mask.shape);
    }
    inputs_.mask = call_.values(mask);
  }

  void split_into_sequences(const std::optional<View>& mask) {
    const Dims& first = logits_[0].shape;
    if (mask && mask->shape.rank() >= 1 && (mask->shape.rank() >= 2 || first.rank() < 3)) {
      inputs_.sequences = mask->shape.without_last().product();
      return;
    }
    for (const View& layer : logits_) {
      call_.require(
          layer.shape.rank() >= 3 && layer.shape.without_last(2) == first.without_last(2),
          "scope sequence needs a mask [batch, length] or logits [batch, length, experts] of one batch "
          "size, got logits of shape ",
          layer.shape);
    }
    inputs_.sequences = first.without_last(2).product();
  }

  void cut_into_chunks() {
    const auto length = [&](const Layer& layer) {
      return layer.rows.tokens / larger<int64_t>(inputs_.sequences, 1);
    };
    int64_t longest = 0;
    for (const Layer& layer : layers_) longest = larger(longest, length(layer));
    inputs_.plan = plan_loss(rows_, longest, inputs_.experts, inputs_.sums_width());
    for (Layer& layer : layers_) {
      const int64_t per_sequence = inputs_.plan.chunks_in(length(layer));
      layer.chunks = inputs_.sequences * per_sequence;
      inputs_.ragged = inputs_.ragged || layer.chunks != layers_[0].chunks;
      most_chunks_ = larger(most_chunks_, per_sequence);
      chunks_ += layer.chunks;
    }
    call_.require(chunks_ <= INT32_MAX, "logits must hold under 2^31 sequences, got ", segments());
  }

  // Fills `inputs` with the layers of each launch in turn, and calls `body` with them.
  template <class Body>
  void for_each_launch(LossInputs& inputs, const Body& body) const {
    for (inputs.first_layer = 0; inputs.first_layer < count(); inputs.first_layer += kLayersPerLaunch) {
      inputs.layer_count = smaller(kLayersPerLaunch, count() - inputs.first_layer);
      const auto layers = std::span(layers_).subspan(inputs.first_layer, inputs.layer_count);
      for (int i = 0; i < inputs.layer_count; ++i) {
        inputs.layers[i] = layers[i].rows;
        inputs.first_chunks[i + 1] = inputs.first_chunks[i] + static_cast<int32_t>(layers[i].chunks);
      }
      body(layers);
    }
  }

  Call& call_;
  std::span<const View> logits_;
  LossInputs inputs_{};
  std::vector<Layer> layers_;
  std::optional<DType> ids_dtype_;
  int64_t rows_ = 0;
  int64_t chunks_ = 0;
  int64_t most_chunks_ = 0;  // of one sequence
};

LossFinishProblem finish_problem(Call& call, const double* total, const double* own, const Dims& shape,
                                 const Output& loss, const Output& coefficients) {
  const FinishPlan plan = call.on_cuda() ? plan_finish(shape[0], shape[1] / 2) : FinishPlan{};
  return {total,
          own,
          shape[0],
          static_cast<int>(shape[1]),
          call.output<float>(loss, "loss", DType::Float32, {}),
          call.optional_output<float>(coefficients, "coefficients", DType::Float32, {shape[0], shape[1] / 2}),
          plan,
          call.scratch<double>(plan.scratch_words())};
}

void whole_loss(Call& call, Layers& layers, const Output& loss, const Output& coefficients) {
  auto* statistics = call.scratch<double>(layers.statistics_shape().product());
  const LossFinishProblem finish =
      finish_problem(call, statistics, statistics, layers.statistics_shape(), loss, coefficients);
  layers.sum_into(statistics);
  call.run(finish);
}

}  // namespace

void balance_loss(const Context& context, std::span<const View> logits, int64_t top_k,
                  const BalanceOptions& options, const Output& loss, const Output& coefficients) {
  Call call(context, "balance_loss");
  Layers layers(call, logits, options, false, top_k);
  layers.set_ids(options.ids);
  whole_loss(call, layers, loss, coefficients);
}

void z_loss(const Context& context, std::span<const View> logits, const std::optional<View>& mask,
            const Output& loss, const Output& coefficients) {
  Call call(context, "z_loss");
  Layers layers(call, logits, {mask}, true);
  whole_loss(call, layers, loss, coefficients);
}

void balance_loss_statistics(const Context& context, std::span<const View> logits, int64_t top_k,
                             const BalanceOptions& options, const Output& statistics) {
  Call call(context, "balance_loss");
  Layers layers(call, logits, options, false, top_k);
  layers.set_ids(options.ids);
  layers.sum_into(call.output<double>(statistics, "statistics", DType::Float64, layers.statistics_shape()));
}

void z_loss_statistics(const Context& context, std::span<const View> logits, const std::optional<View>& mask,
                       const Output& statistics) {
  Call call(context, "z_loss");
  Layers layers(call, logits, {mask}, true);
  layers.sum_into(call.output<double>(statistics, "statistics", DType::Float64, layers.statistics_shape()));
}

void finish_loss(const Context& context, const View& total, const std::optional<View>& own,
                 const Output& loss, const Output& coefficients) {
  Call call(context, "finish_loss");
  call.check(total, "total", DType::Float64, total.shape);
  const int64_t width = total.shape.rank() == 2 ? total.shape[1] : 0;
  call.require(width == 2 || (width > 2 && width % 2 == 1 && width / 2 <= kMaxExperts),
               "total must have shape [segments, 2 * experts + 1] or [1, 2], got ", total.shape);
  if (own) call.check(*own, "own", DType::Float64, total.shape);
  const auto* sums = static_cast<const double*>(call.dense(total));
  call.run(finish_problem(call, sums, own ? static_cast<const double*>(call.dense(*own)) : sums, total.shape,
                          loss, coefficients));
}

void balance_loss_backward(const Context& context, const View& grad_loss, std::span<const View> logits,
                           const BalanceOptions& options, const View& coefficients,
                           const Output& grad_logits) {
  Call call(context, "balance_loss_backward");
  Layers(call, logits, options, false).backward(grad_loss, coefficients, grad_logits);
}

void z_loss_backward(const Context& context, const View& grad_loss, std::span<const View> logits,
                     const std::optional<View>& mask, const View& coefficients, const Output& grad_logits) {
  Call call(context, "z_loss_backward");
  Layers(call, logits, {mask}, true).backward(grad_loss, coefficients, grad_logits);
}

}  // namespace moesaic

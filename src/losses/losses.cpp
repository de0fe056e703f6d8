#include "moesaic/losses.h"

#include "core/call.h"
#include "core/column_sum.h"
#include "losses/tasks.h"

namespace moesaic {
namespace {

// More chunks fill a GPU more evenly; fewer make less to store and add up.
constexpr int64_t kMostChunks = 4096;
constexpr int64_t kMostPartialSums = 3 << 19;
constexpr int64_t kChunkStep = 32;

// The checked layers of one call.
class Layers {
 public:
  Layers(Call& call, std::span<const View> logits, const BalanceOptions& options, bool z, int64_t top_k = 1)
      : call_(call) {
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
    if (options.scope == LossScope::Sequence) split_into_sequences(logits, options.mask);
    const int64_t most_chunks = smaller(kMostChunks, kMostPartialSums / inputs_.sums_width());
    inputs_.chunk_rows = round_up(larger<int64_t>(ceil_div(rows_, most_chunks), 1), kChunkStep);
    inputs_.chunks_per_sequence =
        ceil_div(longest_ / larger<int64_t>(inputs_.sequences, 1), inputs_.chunk_rows);
  }

  Dims statistics_shape() const { return {segments(), inputs_.sums_width()}; }

  void sum_into(double* statistics) {
    const int width = inputs_.sums_width();
    const int64_t chunks_per_layer = inputs_.sequences * inputs_.chunks_per_sequence;
    auto* partials = call_.scratch<float>(count() * chunks_per_layer * width);
    if (!call_.start()) return;
    for_each_batch([&] {
      call_.run(LossPartialsTask{inputs_, partials + inputs_.first_layer * chunks_per_layer * width});
    });
    call_.run(ColumnSumTask{partials, segments(),
                            inputs_.pooled ? count() * chunks_per_layer : inputs_.chunks_per_sequence, width,
                            width, statistics, DType::Float64});
  }

  void backward(const View& grad_loss, const View& coefficients, const Output& grad_logits) {
    call_.check(grad_loss, "grad_loss", Accepts::Floating, {});
    call_.check(coefficients, "coefficients", DType::Float32, {segments(), inputs_.sums_width() / 2});
    const float* slopes = call_.dense_floats(coefficients);
    const float* grad = call_.dense_floats(grad_loss);
    void* output = call_.output(grad_logits, "grad_logits", inputs_.dtype, {rows_, inputs_.experts});
    for_each_batch([&] { call_.run(LossBackwardTask{inputs_, slopes, grad, output}); });
  }

 private:
  int count() const { return static_cast<int>(layers_.size()); }
  int64_t segments() const { return inputs_.pooled ? 1 : count() * inputs_.sequences; }

  void add(const View& layer) {
    call_.require(call_.experts_of(layer) == inputs_.experts && layer.dtype == inputs_.dtype,
                  "logits must all have ", inputs_.experts, " experts and be ", inputs_.dtype, ", got shape ",
                  layer.shape, " and ", layer.dtype);
    const int64_t tokens = layer.shape.product() / inputs_.experts;
    layers_.push_back({call_.rows(layer), tokens, rows_});
    rows_ += tokens;
    longest_ = larger(longest_, tokens);
  }

  void set_mask(const View& mask) {
    call_.check(mask, "mask", Accepts::Real);
    for (const LossLayer& layer : layers_) {
      call_.require(layer.tokens == mask.shape.product(), "mask must have one entry for each of the ",
                    layer.tokens, " tokens, got shape ", mask.shape);
    }
    inputs_.mask = call_.values(mask);
  }

  void split_into_sequences(std::span<const View> logits, const std::optional<View>& mask) {
    if (mask && mask->shape.rank() >= 1 && (mask->shape.rank() >= 2 || logits[0].shape.rank() < 3)) {
      inputs_.sequences = mask->shape.without_last().product();
      return;
    }
    for (const View& layer : logits) {
      call_.require(
          layer.shape.rank() >= 3 && layer.shape.without_last(2) == logits[0].shape.without_last(2),
          "scope sequence needs a mask [batch, length] or logits [batch, length, experts] of one batch "
          "size, got logits of shape ",
          layer.shape);
    }
    inputs_.sequences = logits[0].shape.without_last(2).product();
  }

  template <class Body>
  void for_each_batch(const Body& body) {
    for (inputs_.first_layer = 0; inputs_.first_layer < count(); inputs_.first_layer += kLayersPerTask) {
      inputs_.layer_count = smaller(kLayersPerTask, count() - inputs_.first_layer);
      for (int i = 0; i < inputs_.layer_count; ++i) inputs_.layers[i] = layers_[inputs_.first_layer + i];
      body();
    }
  }

  Call& call_;
  LossInputs inputs_{};
  std::vector<LossLayer> layers_;
  int64_t rows_ = 0;
  int64_t longest_ = 0;
};

LossFinishTask finish_task(Call& call, const double* total, const double* own, const Dims& shape,
                           const Output& loss, const Output& coefficients) {
  return {
      total,
      own,
      shape[0],
      static_cast<int>(shape[1]),
      call.output<float>(loss, "loss", DType::Float32, {}),
      call.optional_output<float>(coefficients, "coefficients", DType::Float32, {shape[0], shape[1] / 2})};
}

void whole_loss(Call& call, Layers& layers, const Output& loss, const Output& coefficients) {
  auto* statistics = call.scratch<double>(layers.statistics_shape().product());
  const LossFinishTask finish =
      finish_task(call, statistics, statistics, layers.statistics_shape(), loss, coefficients);
  layers.sum_into(statistics);
  call.run(finish);
}

}  // namespace

void balance_loss(const Context& context, std::span<const View> logits, int64_t top_k,
                  const BalanceOptions& options, const Output& loss, const Output& coefficients) {
  Call call(context, "balance_loss");
  Layers layers(call, logits, options, false, top_k);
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
  call.run(finish_task(call, sums, own ? static_cast<const double*>(call.dense(*own)) : sums, total.shape,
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

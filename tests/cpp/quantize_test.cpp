#include "moesaic/quantize.h"

#include "support.h"

namespace moesaic::testing {
namespace {

TEST(Quantize, RoundTripsLiveRowsInEveryLayout) {
  const Tensor counts = Tensor::indices({3}, {50, 0, 17});
  for (const DType dtype : kFloatTypes) {
    const Tensor x = Tensor::normal(dtype, {3, 50, 1664});
    for (const ScaleLayout layout :
         {ScaleLayout::Row, ScaleLayout::Column, ScaleLayout::Tma, ScaleLayout::Packed}) {
      const bool int8 = layout == ScaleLayout::Column;
      const QuantizeOptions options{
          .dtype = int8 ? DType::Int8 : DType::Float8E4M3, .scale_layout = layout, .counts = counts.view};
      Tensor q, scales, back;
      run([&](const Context& c) { quantize(c, x.view, options, q.out(), scales.out()); });
      run([&](const Context& c) {
        dequantize(c, q.view, scales.view, 128, DType::Float32, counts.view, back.out());
      });
      for (int64_t i = 0; i < x.size(); i += 7) {
        const int64_t row = i / 1664;
        const double live = row % 50 < counts.data<int32_t>()[row / 50] ? x[i] : 0;
        ASSERT_NEAR(back[i], live, int8 ? 0.025 : std::abs(live) / 16 + 1e-4);
      }
    }
  }
}

TEST(Swiglu, MatchesFloat64AndFusesExactly) {
  for (const DType dtype : kFloatTypes) {
    const Tensor x = Tensor::normal(dtype, {9, 96}, 2);
    const Tensor weights = Tensor::normal(DType::Float32, {9});
    const SwigluOptions activation{2.0, weights.view};
    Tensor y, q, scales, fused_q, fused_scales;
    run([&](const Context& c) { swiglu(c, x.view, activation, {}, y.out()); });
    for (int64_t i = 0; i < y.size(); ++i) {
      const double gate = std::min(x[i / 48 * 96 + i % 48], 2.0);
      const double expected = gate / (1 + std::exp(-gate)) *
                              std::clamp(x[i / 48 * 96 + 48 + i % 48], -2.0, 2.0) * weights[i / 48];
      ASSERT_NEAR(y[i], expected, 2 * step_of(dtype) * std::abs(expected) + 1e-6);
    }
    run([&](const Context& c) { quantize(c, y.view, {.group_size = 16}, q.out(), scales.out()); });
    run([&](const Context& c) {
      swiglu_quantize(c, x.view, activation, {.group_size = 16}, fused_q.out(), fused_scales.out());
    });
    EXPECT_TRUE(q == fused_q && scales == fused_scales);
  }
}

TEST(Swiglu, GradientsMatchDifferences) {
  const Tensor x = Tensor::normal(DType::Float32, {3, 38});
  const Tensor weights = Tensor::normal(DType::Float32, {3});
  const Tensor grad = Tensor::normal(DType::Float32, {3, 19});
  Tensor y, grad_x, grad_weights;
  run([&](const Context& c) {
    swiglu_backward(c, grad.view, x.view, {.weights = weights.view}, {}, grad_x.out(), grad_weights.out());
  });
  const auto loss = [&] {
    run([&](const Context& c) { swiglu(c, x.view, {.weights = weights.view}, {}, y.out()); });
    return dot(y, grad);
  };
  expect_gradient(x, grad_x, loss);
  expect_gradient(weights, grad_weights, loss);
}

TEST(Quantize, NamesTheWrongArgument) {
  const Tensor x = Tensor::normal(DType::Float32, {1, 2, 128});
  const Tensor too_many = Tensor::indices({1}, {3});
  Tensor q, scales;
  const auto refused = [&](const char* name, const SwigluOptions& activation,
                           const QuantizeOptions& options) {
    expect_refused(name, [&](const Context& c) {
      swiglu_quantize(c, x.view, activation, options, q.out(), scales.out());
    });
  };
  refused("group_size", {}, {.group_size = 48});
  refused("dtype", {}, {.group_size = 64, .dtype = DType::Int32});
  refused("counts", {}, {.group_size = 64, .counts = too_many.view});
  refused("eps", {}, {.group_size = 64, .eps = 0});
  refused("rounding", {}, {.group_size = 64, .rounding = Rounding::TowardZero});
  refused("limit", {.limit = -1.0}, {.group_size = 64});
  refused("weights", {.weights = x.view}, {.group_size = 64});
}

}  // namespace
}  // namespace moesaic::testing

#include "moesaic/experts.h"
#include "moesaic/quantize.h"
#include "moesaic/routing.h"
#include "support.h"

namespace moesaic::testing {
namespace {

// Random values in which every block has another size.
Tensor uneven(const Dims& shape) {
  Tensor tensor = Tensor::normal(DType::Float32, shape, 0.1F);
  for (int64_t i = 0; i < tensor.size(); ++i)
    tensor.data<float>()[i] *= static_cast<float>(1 + (i / shape[-1] / 128 * 3 + i % shape[-1] / 128) % 7);
  return tensor;
}

// Codes, with one scale for each 128 columns of `block_rows` rows.
struct Quantized {
  Tensor codes, scales;
  int64_t block_rows;

  static Quantized weight(const Tensor& values) {
    Quantized result{.block_rows = kWeightBlock};
    run([&](const Context& c) {
      quantize_weight(c, values.view, false, result.codes.out(), result.scales.out());
    });
    return result;
  }
  static Quantized input(const Tensor& values, ScaleLayout layout = ScaleLayout::Row) {
    Quantized result{.block_rows = 1};
    run([&](const Context& c) {
      quantize(c, values.view, {.scale_layout = layout}, result.codes.out(), result.scales.out());
    });
    return result;
  }

  double scale(int64_t row, int64_t column) const {
    return scales[row / block_rows * scales.view.strides[-2] + column / 128 * scales.view.strides[-1]];
  }
  double at(int64_t row, int64_t column) const {
    return decode_e4m3<float>(codes.data<uint8_t>()[row * codes.view.shape[-1] + column]) *
           scale(row, column);
  }
  Weight as_weight() const { return {codes.view, scales.view}; }
};

// That every fifth element (i, j) of `y` is the sum of term(i, j, k) over the depth.
void expect_sums(const Tensor& y, int64_t depth,
                 const std::function<double(int64_t, int64_t, int64_t)>& term) {
  const int64_t width = y.view.shape[-1];
  for (int64_t i = 0; i < y.size(); i += 5) {
    double sum = 0;
    for (int64_t k = 0; k < depth; ++k) sum += term(i / width, i % width, k);
    ASSERT_NEAR(y[i], sum, step_of(y.view.dtype) * std::abs(sum) + 1e-4) << "element " << i;
  }
}

TEST(QuantizeWeight, RaggedBlocksAreWithinHalfAStep) {
  const Tensor values = uneven({131, 261});
  const Quantized weight = Quantized::weight(values);
  ASSERT_EQ(weight.scales.view.shape, (Dims{2, 3}));
  for (int64_t i = 0; i < values.size(); ++i) {
    const double half_step = std::max(std::abs(values[i]) / 16, weight.scale(i / 261, i % 261) / 1024);
    ASSERT_NEAR(weight.at(i / 261, i % 261), values[i], half_step) << i;
  }
}

TEST(QuantizedLinear, TheWorkspaceHasRoomToWidenNarrowCounts) {
  const Quantized weight = Quantized::weight(uneven({2, 8, 128}));
  const Tensor rows = uneven({2, 3, 128});
  const int16_t full[] = {3, 3};
  const Tensor wide = Tensor::indices({2}, {3, 3});
  Tensor y, expected;
  run([&](const Context& c) {
    grouped_linear(c, rows.view, weight.as_weight(), {.counts = View::dense(full, DType::Int16, {2})}, {},
                   y.out());
    grouped_linear(c, rows.view, weight.as_weight(), {.counts = wide.view}, {}, expected.out());
  });
  EXPECT_TRUE(y == expected);
}

TEST(QuantizedLinear, AllThreeProductsMatchFloat64AtEveryEdge) {
  for (const Dims& size : {Dims{1, 1, 128}, Dims{3, 530, 256}, Dims{197, 131, 384}, Dims{2, 5, 4224}}) {
    const int64_t n = size[1], k = size[2];
    const Tensor x = uneven({size[0], k}), master = uneven({n, k});
    const Tensor grad = Tensor::normal(DType::Float32, {size[0], n});
    const Quantized rounded = Quantized::input(x), codes = Quantized::weight(master);
    const Weight weight(codes.codes.view, codes.scales.view, false, master.view);
    Tensor y, grad_x, grad_weight;
    run([&](const Context& c) { linear(c, x.view, weight, {}, {}, y.out()); });
    run([&](const Context& c) {
      linear_backward(c, grad.view, x.view, weight, grad_x.out(), grad_weight.out());
    });
    expect_sums(y, k, [&](auto i, auto j, auto at) { return rounded.at(i, at) * codes.at(j, at); });
    expect_sums(grad_x, n, [&](auto i, auto j, auto at) { return grad[i * n + at] * codes.at(at, j); });
    expect_sums(grad_weight, size[0],
                [&](auto i, auto j, auto at) { return grad[at * n + i] * x[at * k + j]; });
  }
}

TEST(QuantizedLinear, TheWeightsGradientNeedsAMaster) {
  const Tensor x = uneven({2, 128}), grad = Tensor::normal(DType::Float32, {2, 3});
  const Quantized weight = Quantized::weight(uneven({3, 128}));
  Tensor grad_weight;
  expect_refused("master", [&](const Context& c) {
    linear_backward(c, grad.view, x.view, weight.as_weight(), {}, grad_weight.out());
  });
}

TEST(QuantizedGroupedLinear, RowsMayArriveQuantized) {
  const Tensor master = uneven({1, 131, 256}), offsets = Tensor::indices({2}, {0, 7});
  const Tensor grad = Tensor::normal(DType::BFloat16, {7, 131});
  const Quantized x = Quantized::input(uneven({7, 256}), ScaleLayout::Tma), codes = Quantized::weight(master);
  const QuantizedRows rows{x.codes.view, x.scales.view};
  const Weight weight(codes.codes.view, codes.scales.view, false, master.view);
  Tensor y, grad_weight;
  run([&](const Context& c) { grouped_linear(c, rows, weight, {offsets.view}, {}, y.out()); });
  run([&](const Context& c) {
    grouped_linear_backward(c, grad.view, rows, weight, {offsets.view}, grad_weight.out());
  });
  ASSERT_EQ(y.view.dtype, DType::BFloat16);
  expect_sums(y, 256, [&](auto i, auto j, auto at) { return x.at(i, at) * codes.at(j, at); });
  expect_sums(grad_weight, 7, [&](auto i, auto j, auto at) { return grad[at * 131 + i] * x.at(at, j); });
}

TEST(QuantizedExperts, FusedEqualsComposed) {
  const Tensor x = uneven({4, 256}), weights = Tensor::normal(DType::Float32, {4, 2});
  const Tensor ids = Tensor::indices({4, 2}, {0, 2, 2, -1, -1, -1, 1, 0});
  const Quantized gate_up = Quantized::weight(uneven({3, 256, 256})),
                  down = Quantized::weight(uneven({3, 256, 128}));
  Tensor fused, counts, offsets, slots, picks, rows, hidden, activation, results, composed;
  run([&](const Context& c) {
    experts(c, x.view, ids.view, weights.view, {gate_up.as_weight(), down.as_weight()}, fused.out());
  });
  run([&](const Context& c) {
    plan_dispatch(c, ids.view, 3, 1, {counts.out(), offsets.out(), slots.out(), picks.out()});
  });
  run([&](const Context& c) { dispatch(c, x.view, slots.view, picks.view, rows.out()); });
  run([&](const Context& c) {
    grouped_linear(c, rows.view, gate_up.as_weight(), {offsets.view}, {}, hidden.out());
  });
  run([&](const Context& c) { swiglu(c, hidden.view, {}, {}, activation.out()); });
  run([&](const Context& c) {
    grouped_linear(c, activation.view, down.as_weight(), {offsets.view}, {}, results.out());
  });
  run([&](const Context& c) {
    combine(c, results.view, weights.view, slots.view, picks.view, composed.out());
  });
  EXPECT_TRUE(fused == composed);
  EXPECT_GT(dot(fused, fused), 0);
}

}  // namespace
}  // namespace moesaic::testing

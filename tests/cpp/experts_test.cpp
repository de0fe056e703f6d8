#include "moesaic/experts.h"

#include "moesaic/gemm.h"
#include "moesaic/norm.h"
#include "support.h"

namespace moesaic::testing {
namespace {

// The same numbers, seen as the transpose of the last two dimensions.
View transposed(View view) {
  std::swap(view.shape[-1], view.shape[-2]);
  std::swap(view.strides[-1], view.strides[-2]);
  return view;
}

double element(const View& matrix, int64_t row, int64_t column) {
  return load_float(matrix.data, matrix.dtype, row * matrix.strides[0] + column * matrix.strides[1]);
}

// That `y` is a b^T, checked at every fifth element.
void expect_product(const Tensor& y, const View& a, const View& b) {
  ASSERT_EQ(y.view.shape, (Dims{a.shape[0], b.shape[0]}));
  for (int64_t i = 0; i < y.size(); i += 5) {
    double sum = 0;
    for (int64_t k = 0; k < a.shape[1]; ++k)
      sum += element(a, i / b.shape[0], k) * element(b, i % b.shape[0], k);
    ASSERT_NEAR(y[i], sum, step_of(y.view.dtype) * std::abs(sum) + 1e-4) << "element " << i;
  }
}

TEST(Linear, AllThreeProductsMatchFloat64AtEveryEdge) {
  const Dims sizes[] = {{1, 1, 1}, {7, 65, 33}, {197, 19, 70}, {3, 530, 131}, {2, 5, 4133}, {4133, 3, 5}};
  for (const DType dtype : kFloatTypes) {
    for (const Dims& size : sizes) {
      const Tensor x = Tensor::normal(dtype, {size[0], size[2]});
      const Tensor grad = Tensor::normal(dtype, {size[0], size[1]});
      const Tensor k_major = Tensor::normal(dtype, {size[1], size[2]});
      const Tensor n_major = Tensor::normal(dtype, {size[2], size[1]});
      for (const View& weight : {k_major.view, transposed(n_major.view)}) {
        Tensor y, grad_x, grad_weight, grad_bias;
        run([&](const Context& c) { linear(c, x.view, weight, {}, {}, y.out()); });
        run([&](const Context& c) {
          linear_backward(c, grad.view, x.view, weight, grad_x.out(), grad_weight.out(), grad_bias.out());
        });
        expect_product(y, x.view, weight);
        expect_product(grad_x, grad.view, transposed(weight));
        expect_product(grad_weight, transposed(grad.view), transposed(x.view));
      }
    }
  }
}

TEST(GroupedLinear, CountsAloneLeaveDeadRowsAsTheyWere) {
  const Tensor rows = Tensor::normal(DType::Float32, {2, 3, 5});
  const Tensor weight = Tensor::normal(DType::Float32, {2, 4, 5});
  const Tensor counts = Tensor::indices({2}, {1, 2});
  Tensor y;
  run([&](const Context& c) {
    grouped_linear(c, rows.view, weight.view, {.counts = counts.view}, {}, y.out());
  });
  for (int64_t i = 0; i < y.size(); ++i)
    EXPECT_EQ(y.data<int32_t>()[i] != -1, i / 4 % 3 < counts[i / 12]) << i;
}

struct SmallLayer {
  Tensor x = Tensor::normal(DType::Float32, {4, 19});
  Tensor ids = Tensor::indices({4, 2}, {0, 2, 2, -1, -1, -1, 3, 0});
  Tensor weights = Tensor::normal(DType::Float32, {4, 2});
  Tensor gate_up = Tensor::normal(DType::Float32, {4, 14, 19}, 0.3F);
  Tensor down = Tensor::normal(DType::Float32, {4, 19, 7}, 0.3F);
  Tensor grad = Tensor::normal(DType::Float32, {4, 19});
  Tensor y, saved;

  void forward(const Context& c) {
    experts(c, x.view, ids.view, weights.view, {gate_up.view, down.view}, y.out(), saved.out());
  }
  void backward(const Context& c, const ExpertGradients& gradients) const {
    experts_backward(c, grad.view, x.view, ids.view, weights.view, {gate_up.view, down.view}, saved.view,
                     gradients);
  }
};

TEST(Experts, GradientsMatchDifferences) {
  SmallLayer layer;
  const auto loss = [&] {
    run([&](const Context& c) { layer.forward(c); });
    return dot(layer.y, layer.grad);
  };
  loss();
  Tensor x, weights, gate_up, down;
  run([&](const Context& c) { layer.backward(c, {x.out(), weights.out(), gate_up.out(), down.out()}); });
  expect_gradient(layer.x, x, loss);
  expect_gradient(layer.weights, weights, loss);
  expect_gradient(layer.gate_up, gate_up, loss);
  expect_gradient(layer.down, down, loss);
}

TEST(Experts, ARefusalWritesNothing) {
  SmallLayer layer;
  run([&](const Context& c) { layer.forward(c); });
  const Tensor down(DType::Float32, layer.down.view.shape), untouched(DType::Float32, layer.down.view.shape);
  expect_refused("grad_x",
                 [&](const Context& c) { layer.backward(c, {.x = layer.grad.view, .down = down.view}); });
  Tensor x;
  const auto call = [&](const Context& c) { layer.backward(c, {.x = x.out(), .down = down.view}); };
  Context context = Context::cpu(3);
  std::vector<char> workspace(workspace_bytes(context, call) - 1);
  context.workspace = {workspace.data(), workspace.size()};
  EXPECT_THROW(call(context), std::invalid_argument);
  EXPECT_TRUE(down == untouched);
}

TEST(RmsNorm, GradientsMatchDifferences) {
  const Tensor x = Tensor::normal(DType::Float32, {70, 83});
  const Tensor weight = Tensor::normal(DType::Float32, {83});
  const Tensor grad = Tensor::normal(DType::Float32, {70, 83});
  const NormOptions options{.eps = 0.1, .weight_offset = 1};
  Tensor y, grad_x, grad_weight;
  run([&](const Context& c) {
    rms_norm_backward(c, grad.view, x.view, weight.view, options, grad_x.out(), grad_weight.out());
  });
  const auto loss = [&] {
    run([&](const Context& c) { rms_norm(c, x.view, weight.view, options, y.out()); });
    return dot(y, grad);
  };
  expect_gradient(x, grad_x, loss);
  expect_gradient(weight, grad_weight, loss);
}

}  // namespace
}  // namespace moesaic::testing

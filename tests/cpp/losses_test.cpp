#include "moesaic/losses.h"

#include "support.h"

namespace moesaic::testing {
namespace {

constexpr int64_t kExperts = 37;

double expected_balance(const Tensor& logits, int top_k) {
  const int64_t rows = logits.size() / kExperts;
  std::vector<double> mass(kExperts), picks(kExperts);
  for (int64_t t = 0; t < rows; ++t) {
    const auto p = softmax(logits, t * kExperts, kExperts);
    const auto order = order_of(p);
    for (int e = 0; e < kExperts; ++e) mass[e] += p[e];
    for (int j = 0; j < top_k; ++j) ++picks[order[j]];
  }
  double loss = 0;
  for (int e = 0; e < kExperts; ++e) loss += kExperts * mass[e] * picks[e] / static_cast<double>(rows * rows);
  return loss;
}

// More layers than one kernel's parameters hold.
TEST(BalanceLoss, PoolsManyLayers) {
  for (const DType dtype : kFloatTypes) {
    const Tensor logits = Tensor::normal(dtype, {70, 45, kExperts});
    std::vector<View> layers(70);
    for (int64_t l = 0; l < 70; ++l)
      layers[l] =
          View::dense(logits.data<char>() + l * 45 * kExperts * size_of(dtype), dtype, {45, kExperts});
    Tensor loss;
    run([&](const Context& c) { balance_loss(c, layers, 4, {}, loss.out()); });
    EXPECT_NEAR(loss[0], expected_balance(logits, 4), 1e-5);
  }
}

TEST(BalanceLoss, SharesOfTwoRanksAddUp) {
  const Tensor logits = Tensor::normal(DType::Float32, {50, kExperts});
  const View parts[] = {View::dense(logits.view.data, DType::Float32, {20, kExperts}),
                        View::dense(logits.data<float>() + 20 * kExperts, DType::Float32, {30, kExperts})};
  Tensor own[2], shares[2];
  for (int r = 0; r < 2; ++r)
    run([&](const Context& c) { balance_loss_statistics(c, {&parts[r], 1}, 3, {}, own[r].out()); });
  Tensor total(DType::Float64, own[0].view.shape);
  for (int i = 0; i < total.size(); ++i)
    total.data<double>()[i] = own[0].data<double>()[i] + own[1].data<double>()[i];
  for (int r = 0; r < 2; ++r)
    run([&](const Context& c) { finish_loss(c, total.view, own[r].view, shares[r].out()); });
  EXPECT_NEAR(shares[0][0] + shares[1][0], expected_balance(logits, 3), 1e-5);
}

TEST(RouterLosses, GradientsMatchDifferences) {
  const Tensor logits = Tensor::normal(DType::Float32, {2, 2, 5}, 2);
  const Tensor mask = Tensor::indices({2, 2}, {1, 0, 2, 1});
  const float one = 1;
  const View grad = View::dense(&one, DType::Float32, {});
  const BalanceOptions options{mask.view, Score::Sigmoid, LossScope::Sequence};
  Tensor loss, coefficients, grad_logits;
  const auto balance = [&] {
    run([&](const Context& c) {
      balance_loss(c, {&logits.view, 1}, 2, options, loss.out(), coefficients.out());
    });
    return loss[0];
  };
  balance();
  run([&](const Context& c) {
    balance_loss_backward(c, grad, {&logits.view, 1}, options, coefficients.view, grad_logits.out());
  });
  expect_gradient(logits, grad_logits, balance);
  const auto z = [&] {
    run([&](const Context& c) { z_loss(c, {&logits.view, 1}, mask.view, loss.out(), coefficients.out()); });
    return loss[0];
  };
  z();
  run([&](const Context& c) {
    z_loss_backward(c, grad, {&logits.view, 1}, mask.view, coefficients.view, grad_logits.out());
  });
  expect_gradient(logits, grad_logits, z);
}

TEST(RouterLosses, NameTheWrongArgument) {
  const Tensor logits = Tensor::normal(DType::Float32, {3, 4});
  Tensor loss;
  expect_refused("logits", [&](const Context& c) { z_loss(c, {}, {}, loss.out()); });
  expect_refused("mask", [&](const Context& c) { z_loss(c, {&logits.view, 1}, logits.view, loss.out()); });
  expect_refused("top_k", [&](const Context& c) { balance_loss(c, {&logits.view, 1}, 5, {}, loss.out()); });
  expect_refused("scope", [&](const Context& c) {
    balance_loss(c, {&logits.view, 1}, 1, {.scope = LossScope::Sequence}, loss.out());
  });
  expect_refused("total", [&](const Context& c) { finish_loss(c, logits.view, {}, loss.out()); });
}

}  // namespace
}  // namespace moesaic::testing

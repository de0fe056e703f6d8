#include "moesaic/routing.h"

#include "support.h"

namespace moesaic::testing {
namespace {

TEST(Route, PicksTheBestAndRenormalizes) {
  for (const DType dtype : kFloatTypes) {
    for (const int64_t experts : {1, 7, 60, 257, 4096}) {
      const int64_t k = std::min<int64_t>(experts, experts > 100 ? 40 : 6);
      const Tensor logits = Tensor::normal(dtype, {200, experts});
      Tensor weights, ids;
      run([&](const Context& c) { route(c, logits.view, k, {}, weights.out(), ids.out()); });
      for (int64_t t = 0; t < 200; t += 13) {
        const auto p = softmax(logits, t * experts, experts);
        const auto order = order_of(p);
        double sum = 0;
        for (int j = 0; j < k; ++j) sum += p[order[j]];
        for (int j = 0; j < k; ++j) {
          ASSERT_EQ(ids[t * k + j], order[j]);
          ASSERT_NEAR(weights[t * k + j], p[order[j]] / sum, 1e-6);
        }
      }
    }
  }
}

TEST(Route, DroppedGroupsCannotWinOverNegativeScores) {
  const float logits[4] = {};
  const float bias[] = {-1, -1.1F, -2, -2.1F};
  const RouteOptions options{.score = Score::Sigmoid,
                             .bias = View::dense(bias, DType::Float32, {4}),
                             .num_groups = 2,
                             .top_groups = 1};
  Tensor weights, ids;
  run([&](const Context& c) {
    route(c, View::dense(logits, DType::Float32, {4}), 2, options, weights.out(), ids.out());
  });
  EXPECT_TRUE(ids == Tensor::indices({2}, {0, 1}));
  EXPECT_EQ(weights[0], 0.5);
}

TEST(Route, GradientMatchesDifferences) {
  const Tensor logits = Tensor::normal(DType::Float32, {3, 19});
  const Tensor given = Tensor::indices({3, 3}, {4, 18, 0, 2, 2, -1, 7, 1, 9});
  const Tensor grad = Tensor::normal(DType::Float32, {3, 3});
  for (const Score score : {Score::Softmax, Score::Sigmoid, Score::SqrtSoftplus}) {
    for (const bool renormalize : {false, true}) {
      const RouteOptions options{.score = score, .renormalize = renormalize, .scale = 2.5, .ids = given.view};
      Tensor weights, ids, grad_logits;
      run([&](const Context& c) {
        route_backward(c, grad.view, logits.view, given.view, options, grad_logits.out());
      });
      expect_gradient(logits, grad_logits, [&] {
        run([&](const Context& c) { route(c, logits.view, 3, options, weights.out(), ids.out()); });
        return dot(weights, grad);
      });
    }
  }
}

TEST(Dispatch, SortsStablyAndCombinesBack) {
  const Tensor ids = Tensor::indices({3, 2}, {2, 0, -1, 2, 0, 2});
  const Tensor x = Tensor::normal(DType::Float32, {3, 21});
  const Tensor weights = Tensor::normal(DType::Float32, {3, 2});
  Tensor counts, offsets, slots, picks, rows, y, grad_rows, grad_weights;
  run([&](const Context& c) {
    plan_dispatch(c, ids.view, 3, 2, {counts.out(), offsets.out(), slots.out(), picks.out()});
  });
  EXPECT_TRUE(offsets == Tensor::indices({4}, {0, 2, 2, 6}));
  EXPECT_TRUE(picks == Tensor::indices({10}, {1, 4, 0, 3, 5, -1, -1, -1, -1, -1}));
  run([&](const Context& c) { dispatch(c, x.view, slots.view, picks.view, rows.out()); });
  EXPECT_EQ(rows[rows.size() - 1], 0);
  const auto loss = [&] {
    run([&](const Context& c) { combine(c, rows.view, weights.view, slots.view, picks.view, y.out()); });
    return dot(y, x);
  };
  loss();
  for (int i = 21; i < 42; ++i) EXPECT_NEAR(y[i], weights[3] * x[i], 1e-6);
  run([&](const Context& c) {
    combine_backward(c, x.view, rows.view, weights.view, slots.view, picks.view, grad_rows.out(),
                     grad_weights.out());
  });
  expect_gradient(rows, grad_rows, loss);
  expect_gradient(weights, grad_weights, loss);
}

TEST(UpdateBias, MovesTowardsTheMeanLoad) {
  float bias[3] = {};
  const Tensor counts = Tensor::indices({3}, {1, 2, 3});
  run([&](const Context& c) { update_bias(c, View::dense(bias, DType::Float32, {3}), counts.view, 0.5); });
  EXPECT_EQ(std::vector<float>(bias, bias + 3), (std::vector<float>{0.5, 0, -0.5}));
}

TEST(Route, NamesTheWrongArgument) {
  const Tensor logits = Tensor::normal(DType::Float32, {2, 8});
  const Tensor far = Tensor::indices({2, 1}, {0, 8});
  Tensor a, b;
  const auto refused = [&](const char* name, int64_t k, const RouteOptions& options) {
    expect_refused(name, [&](const Context& c) { route(c, logits.view, k, options, a.out(), b.out()); });
  };
  refused("top_k", 9, {});
  refused("score", 1, {.score = static_cast<Score>(7)});
  refused("bias", 1, {.bias = logits.view});
  refused("scale", 1, {.scale = kNaN});
  refused("num_groups", 1, {.num_groups = 3, .top_groups = 1});
  refused("top_groups", 1, {.num_groups = 2});
  refused("ids", 1, {.ids = far.view});
  refused("mask", 1, {.mask = logits.view});
  expect_refused("num_experts", [&](const Context& c) { plan_dispatch(c, far.view, 4097, 1, {}); });
  expect_refused("align", [&](const Context& c) { plan_dispatch(c, far.view, 9, 0, {}); });
  expect_refused("counts", [&](const Context& c) {
    update_bias(c, View::dense(logits.view.data, DType::Float32, {8}), far.view, 1);
  });
}

}  // namespace
}  // namespace moesaic::testing

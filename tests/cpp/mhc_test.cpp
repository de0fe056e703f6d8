#include "moesaic/mhc.h"

#include "support.h"

namespace moesaic::testing {
namespace {

struct Layer {
  int64_t n, hidden;
  Tensor residual, x, post, comb, fn, scale, base, norm;

  Layer(DType dtype, int64_t tokens, int64_t streams, int64_t size)
      : n(streams),
        hidden(size),
        residual(Tensor::normal(dtype, {tokens, n, hidden})),
        x(Tensor::normal(dtype, {tokens, hidden})),
        post(Tensor::normal(DType::Float32, {tokens, n, 1})),
        comb(Tensor::normal(DType::Float32, {tokens, n, n})),
        fn(Tensor::normal(DType::Float32, {n * (n + 2), n * hidden}, 0.05F)),
        scale(Tensor::normal(DType::Float32, {3})),
        base(Tensor::normal(DType::Float32, {n * (n + 2)})),
        norm(Tensor::normal(DType::Float32, {hidden})) {}

  MhcUpdate update() const { return {x.view, post.view, comb.view}; }
  MhcWeights weights() const { return {fn.view, scale.view, base.view}; }

  double gate(const Tensor& streams, int64_t token, int64_t row) const {
    double projection = 0;
    double squares = 0;
    for (int64_t i = 0; i < n * hidden; ++i) {
      projection += fn[row * n * hidden + i] * streams[token * n * hidden + i];
      squares += std::pow(streams[token * n * hidden + i], 2);
    }
    const double logit =
        projection / std::sqrt(squares / static_cast<double>(n * hidden) + 1e-6) * scale[row / n] + base[row];
    return 1 / (1 + std::exp(-logit));
  }
};

struct Results {
  Tensor layer_input, post, comb, saved;

  MhcPreOutputs out() { return {layer_input.out(), post.out(), comb.out(), {}, saved.out()}; }
  bool operator==(const Results&) const = default;
};

void expect_last_token(const Layer& layer, const Tensor& mixed, const Results& results, int64_t t) {
  const int64_t n = layer.n;
  const int64_t h = layer.hidden - 1;
  double collapsed = 0;
  for (int64_t j = 0; j < n; ++j) {
    double stream = layer.post[t * n + j] * layer.x[t * layer.hidden + h];
    double column = 0;
    for (int64_t i = 0; i < n; ++i) {
      stream += layer.comb[(t * n + i) * n + j] * layer.residual[(t * n + i) * layer.hidden + h];
      column += results.comb[(t * n + i) * n + j];
    }
    const double actual = mixed[(t * n + j) * layer.hidden + h];
    EXPECT_NEAR(actual, stream, step_of(mixed.view.dtype) * (std::abs(stream) + 1));
    EXPECT_NEAR(column, 1, 1e-4);
    EXPECT_NEAR(results.post[t * n + j], 2 * layer.gate(mixed, t, n + j), 1e-5);
    collapsed += (layer.gate(mixed, t, j) + 1e-6) * actual;
  }
  EXPECT_NEAR(results.layer_input[t * layer.hidden + h], collapsed,
              step_of(mixed.view.dtype) * (std::abs(collapsed) + 1));
}

TEST(Mhc, MatchesFloat64AndFusesExactly) {
  for (const DType dtype : kFloatTypes) {
    for (const int64_t n : {1, 4, 8}) {
      const Layer layer(dtype, 29, n, 531);
      Tensor mixed, fused_mixed;
      Results results, fused;
      run([&](const Context& c) { mhc_post(c, layer.update(), layer.residual.view, mixed.out()); });
      run([&](const Context& c) { mhc_pre(c, mixed.view, layer.weights(), {}, results.out()); });
      run([&](const Context& c) {
        mhc_post_pre(c, layer.update(), layer.residual.view, layer.weights(), {}, fused_mixed.out(),
                     fused.out());
      });
      EXPECT_TRUE(mixed == fused_mixed && results == fused);
      expect_last_token(layer, mixed, results, 28);
    }
  }
}

TEST(Mhc, GradientsMatchDifferences) {
  for (const int64_t n : {3, 4}) {
    const Layer layer(DType::Float32, 5, n, 137);
    const Layer grads(DType::Float32, 5, n, 137);
    MhcWeights weights = layer.weights();
    weights.norm_weight = layer.norm.view;
    const MhcOptions options{.sinkhorn_iters = 25};
    Tensor mixed;
    Results results;
    const auto loss = [&] {
      run([&](const Context& c) {
        mhc_post_pre(c, layer.update(), layer.residual.view, weights, options, mixed.out(), results.out());
      });
      return dot(mixed, grads.residual) + dot(results.layer_input, grads.x) + dot(results.post, grads.post) +
             dot(results.comb, grads.comb);
    };
    loss();
    Tensor d_mixed, d_fn, d_scale, d_base, d_norm, d_x, d_residual, d_post, d_comb;
    run([&](const Context& c) {
      mhc_pre_backward(c, {grads.x.view, grads.post.view, grads.comb.view, {}, grads.residual.view},
                       mixed.view, weights, options, results.saved.view,
                       {d_mixed.out(), d_fn.out(), d_scale.out(), d_base.out(), d_norm.out()});
    });
    run([&](const Context& c) {
      mhc_post_backward(c, d_mixed.view, layer.update(), layer.residual.view, d_residual.out(),
                        {d_x.out(), d_post.out(), d_comb.out()});
    });
    std::array<Tensor, 8> fused;
    run([&](const Context& c) {
      mhc_post_pre_backward(c, {grads.x.view, grads.post.view, grads.comb.view, {}, grads.residual.view},
                            layer.update(), layer.residual.view, mixed.view, weights, options,
                            results.saved.view,
                            {fused[0].out(), fused[1].out(), fused[2].out(), fused[3].out(), fused[4].out()},
                            {fused[5].out(), fused[6].out(), fused[7].out()});
    });
    EXPECT_TRUE(fused[0] == d_residual && fused[1] == d_fn && fused[2] == d_scale && fused[3] == d_base);
    EXPECT_TRUE(fused[4] == d_norm && fused[5] == d_x && fused[6] == d_post && fused[7] == d_comb);
    expect_gradient(layer.fn, d_fn, loss, 5e-4F);
    expect_gradient(layer.scale, d_scale, loss);
    expect_gradient(layer.base, d_base, loss);
    expect_gradient(layer.norm, d_norm, loss);
    expect_gradient(layer.x, d_x, loss);
    expect_gradient(layer.residual, d_residual, loss);
    expect_gradient(layer.post, d_post, loss);
    expect_gradient(layer.comb, d_comb, loss);
  }
}

TEST(Mhc, TheShiftedFormSplitsExactly) {
  for (const DType dtype : kFloatTypes) {
    const Layer layer(dtype, 11, 4, 531);
    const Tensor pre = Tensor::normal(DType::Float32, {11, 4});
    MhcWeights weights = layer.weights();
    weights.norm_weight = layer.norm.view;
    Tensor mixed, own_pre, whole_mixed, whole_pre;
    Results split, whole;
    run([&](const Context& c) {
      mhc_post_collapse(c, layer.update(), layer.residual.view, {pre.view, layer.norm.view}, mixed.out(),
                        split.layer_input.out());
    });
    run([&](const Context& c) {
      mhc_coefficients(c, mixed.view, layer.weights(), {},
                       {own_pre.out(), split.post.out(), split.comb.out(), split.saved.out()});
    });
    run([&](const Context& c) {
      MhcPreOutputs outputs = whole.out();
      outputs.pre = whole_pre.out();
      mhc_post_pre(c, layer.update(), layer.residual.view, weights, {.pre = pre.view}, whole_mixed.out(),
                   outputs);
    });
    EXPECT_TRUE(mixed == whole_mixed && own_pre == whole_pre && split == whole);
  }
}

TEST(Mhc, PostCollapseGradientsMatchDifferences) {
  const Layer layer(DType::Float32, 11, 3, 137);
  const Layer grads(DType::Float32, 11, 3, 137);
  const Tensor pre = Tensor::normal(DType::Float32, {11, 3});
  const MhcCollapse collapse{pre.view, layer.norm.view};
  Tensor mixed, layer_input;
  const auto loss = [&] {
    run([&](const Context& c) {
      mhc_post_collapse(c, layer.update(), layer.residual.view, collapse, mixed.out(), layer_input.out());
    });
    return dot(mixed, grads.residual) + dot(layer_input, grads.x);
  };
  loss();
  Tensor d_residual, d_x, d_post, d_comb, d_pre, d_norm;
  run([&](const Context& c) {
    mhc_post_collapse_backward(c, grads.residual.view, grads.x.view, layer.update(), layer.residual.view,
                               mixed.view, collapse, d_residual.out(),
                               {d_x.out(), d_post.out(), d_comb.out()}, {d_pre.out(), d_norm.out()});
  });
  expect_gradient(layer.residual, d_residual, loss);
  expect_gradient(layer.x, d_x, loss);
  expect_gradient(layer.post, d_post, loss);
  expect_gradient(layer.comb, d_comb, loss);
  expect_gradient(pre, d_pre, loss);
  expect_gradient(layer.norm, d_norm, loss);
}

TEST(Mhc, NamesTheWrongArgument) {
  const Layer layer(DType::Float32, 2, 4, 8);
  const View wrong = layer.x.view;
  Results results;
  const auto refused = [&](const char* name, const MhcWeights& weights, const MhcOptions& options) {
    expect_refused(
        name, [&](const Context& c) { mhc_pre(c, layer.residual.view, weights, options, results.out()); });
  };
  refused("fn", {wrong, layer.scale.view, layer.base.view}, {});
  refused("scale", {layer.fn.view, wrong, layer.base.view}, {});
  refused("base", {layer.fn.view, layer.scale.view, wrong}, {});
  refused("norm_weight", {layer.fn.view, layer.scale.view, layer.base.view, wrong}, {});
  refused("rms_eps", layer.weights(), {.rms_eps = -1});
  refused("sinkhorn_iters", layer.weights(), {.sinkhorn_iters = 0});
  refused("pre", layer.weights(), {.pre = wrong});
  expect_refused("norm_weight", [&](const Context& c) {
    mhc_coefficients(c, layer.residual.view,
                     {layer.fn.view, layer.scale.view, layer.base.view, layer.norm.view}, {}, {});
  });
  expect_refused("comb", [&](const Context& c) {
    mhc_post(c, {wrong, layer.post.view, wrong}, layer.residual.view, results.post.out());
  });
}

}  // namespace
}  // namespace moesaic::testing

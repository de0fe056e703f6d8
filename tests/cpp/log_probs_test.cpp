#include "moesaic/log_probs.h"

#include "moesaic/sample.h"
#include "support.h"

namespace moesaic::testing {
namespace {

constexpr int64_t kTokens = 6;

std::vector<LogProbsOptions> filters() {
  return {{.ties = FilterTies::Lowest},
          {.top_k = 5, .ties = FilterTies::Lowest},
          {.top_p = 0.6, .ties = FilterTies::Lowest},
          {.top_k = 200, .top_p = 0.8, .ties = FilterTies::Lowest}};
}

// The kept ids of a row, best first, by sorting.
std::vector<int> kept_set(const std::vector<double>& p, const LogProbsOptions& options) {
  std::vector<int> order = order_of(p);
  if (options.top_k.scalar > 0)
    order.resize(std::min(order.size(), static_cast<size_t>(options.top_k.scalar)));
  double total = 0;
  for (const int id : order) total += p[id];
  size_t count = 0;
  for (double above = 0;
       count < order.size() && (options.top_p.scalar >= 1 || above < options.top_p.scalar * total);)
    above += p[order[count++]];
  order.resize(count);
  return order;
}

// All ranks in turn, with the collectives done by hand. Returns the last rank's result.
Tensor sharded(const Tensor& logits, const Tensor& targets, LogProbsOptions options,
               const std::vector<int64_t>& bounds) {
  const int ranks = static_cast<int>(bounds.size()) - 1;
  options.vocab_size = bounds.back();
  std::vector<Tensor> states(ranks);
  for (Tensor& state : states) state = Tensor(DType::Int64, {kTokens, kLogProbsStateWords});
  Tensor result;
  std::vector<int64_t> received;
  for (int index = 0;; ++index) {
    Collective next = Collective::None;
    std::vector<int64_t> combined;
    for (int r = 0; r < ranks; ++r) {
      View shard = logits.view;
      shard.data = logits.data<char>() + bounds[r] * size_of(shard.dtype);
      shard.shape[1] = bounds[r + 1] - bounds[r];
      const LogProbsStage stage{
          index, 0, states[r].view,
          View::dense(received.data(), DType::Int64, {static_cast<int64_t>(received.size())})};
      Tensor message(DType::Int64, {0});
      run([&](const Context& c) {
        next = log_probs_stage(c, shard, targets.view, options, {r, ranks, bounds[r]}, stage, message.out(),
                               {result.out()});
      });
      for (int64_t i = 0; i < message.size(); ++i) {
        const int64_t word = message.data<int64_t>()[i];
        if (r == 0 || next == Collective::Gather) {
          combined.push_back(word);
        } else {
          combined[i] = next == Collective::Max ? std::max(combined[i], word) : combined[i] + word;
        }
      }
    }
    if (next == Collective::None) return result;
    received = combined;
  }
}

void expect_matches_sort(DType dtype, int64_t size, const LogProbsOptions& options) {
  const Tensor logits = Tensor::normal(dtype, {kTokens, size}, 3);
  std::vector<int32_t> ids(kTokens);
  std::vector<double> expected(kTokens);
  for (int64_t t = 0; t < kTokens; ++t) {
    const auto p = softmax(logits, t * size, size);
    const auto kept = kept_set(p, options);
    double mass = 0;
    for (const int id : kept) mass += p[id];
    // The last one kept, or the first one dropped.
    const bool inside = t % 2 == 0 || kept.size() == p.size();
    ids[t] = inside ? kept.back() : order_of(p)[kept.size()];
    expected[t] = inside ? p[ids[t]] / mass : 0;
  }
  const Tensor targets = Tensor::indices({kTokens}, ids);
  Tensor result;
  run([&](const Context& c) { log_probs(c, logits.view, targets.view, options, {result.out()}); });
  for (int64_t t = 0; t < kTokens; ++t) EXPECT_NEAR(std::exp(result[t]), expected[t], 1e-5 * expected[t]);
  EXPECT_TRUE(sharded(logits, targets, options, {0, 3, 3, size / 2, size}) == result);
}

TEST(LogProbs, MatchASortAtTheEdgeOnAnySharding) {
  for (const DType dtype : kFloatTypes) {
    for (const int64_t size : {37, 20011}) {
      for (const LogProbsOptions& options : filters()) expect_matches_sort(dtype, size, options);
    }
  }
}

TEST(LogProbs, GradientMatchesDifferences) {
  const Tensor logits = Tensor::normal(DType::Float32, {2, 21}, 2);
  const Tensor targets = Tensor::indices({2}, {20, 3});
  const Tensor kept = Tensor::indices({2, 3}, {1, 20, -1, 7, 8, 9});
  const Tensor grad = Tensor::normal(DType::Float32, {2});
  for (const LogProbsOptions& options :
       {LogProbsOptions{.temperature = 0.7},
        LogProbsOptions{.kept = kept.view, .keep_target = true, .entropy = Entropy::Full}}) {
    Tensor result, entropy, saved, grad_logits;
    const auto loss = [&] {
      run([&](const Context& c) {
        log_probs(c, logits.view, targets.view, options, {result.out(), entropy.out(), saved.out()});
      });
      return dot(result, grad) + dot(entropy, grad);
    };
    loss();
    run([&](const Context& c) {
      log_probs_backward(c, grad.view, grad.view, logits.view, targets.view, options, {}, saved.view,
                         grad_logits.out());
    });
    expect_gradient(logits, grad_logits, loss);
  }
}

TEST(LogProbs, NameTheWrongArgument) {
  const Tensor logits = Tensor::normal(DType::Float32, {1, 4});
  const Tensor targets = Tensor::indices({1}, {3});
  Tensor result;
  const auto refused = [&](const char* name, const LogProbsOptions& options) {
    expect_refused(
        name, [&](const Context& c) { log_probs(c, logits.view, targets.view, options, {result.out()}); });
  };
  refused("top_k", {.top_k = logits.view});
  refused("top_p", {.top_p = -1});
  refused("min_p", {.min_p = kNaN});
  refused("temperature", {.temperature = -1});
  refused("kept", {.kept = logits.view});
  refused("vocab_size", {.vocab_size = 5});
  refused("targets", {.vocab_size = 3});
}

TEST(Sample, ItsTokensAndSetsScoreToItsBits) {
  constexpr int64_t kRows = 6;
  for (const DType dtype : kFloatTypes) {
    for (const int64_t vocabulary : {3, 1025, 9001}) {
      // So narrow that 16-bit logits have many ties.
      const Tensor logits = Tensor::normal(dtype, {kRows, vocabulary}, 0.01F);
      const Tensor uniform(DType::Float32, {kRows});
      for (int row = 0; row < kRows; ++row)
        uniform.data<float>()[row] = static_cast<float>(row) / (kRows - 1);
      for (const FilterTies ties : {FilterTies::Highest, FilterTies::Lowest}) {
        Tensor sampled, tokens, kept, scored;
        run([&](const Context& c) {
          sample(c, logits.view, uniform.view, {.top_p = 0.3, .ties = ties, .max_kept = 500},
                 {sampled.out(), tokens.out(), kept.out()});
        });
        run([&](const Context& c) {
          log_probs(c, logits.view, tokens.view, {.kept = kept.view}, {scored.out()});
        });
        EXPECT_TRUE(sampled == scored);
        for (int row = 0; row < kRows; ++row) EXPECT_TRUE(std::isfinite(sampled[row]));
      }
    }
  }
}

}  // namespace
}  // namespace moesaic::testing

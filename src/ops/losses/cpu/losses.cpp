#include <algorithm>

#include "cpu/parallel.h"
#include "ops/losses/problem.h"
#include "shared/cpu/expert_row.h"
#include "shared/cpu/top_k.h"

namespace moesaic {
namespace {

using namespace cpu;

struct Row {
  float logits[kMaxExperts];
  float scores[kMaxExperts];
  float top;
  float sum;

  Row(const LossInputs& inputs, const LossLayer& layer, int64_t token)
      : top(load_logits(layer.logits.at(token), inputs.dtype, inputs.experts, logits)),
        sum(score_logits(inputs.score, logits, inputs.experts, top, scores)) {}

  float logsumexp() const { return top + std::log(sum); }
};

// `sums` is padded to whole vectors.
void add_probabilities(const LossInputs& inputs, const Row& row, float weight, float* sums) {
  const Floats share = splat(weight * inverse_score_sum(inputs.score, row.sum));
  for (int e = 0; e < inputs.experts; e += kLanes)
    store(sums + e, fma(load(row.scores + e), share, load(sums + e)));
}

void add_top_k(const LossInputs& inputs, const Row& row, float weight, float* picks) {
  uint32_t keys[kMaxExperts];
  int32_t ids[kMaxTopK];
  rank_values(row.logits, inputs.experts, keys);
  select_top_k(keys, inputs.experts, inputs.top_k, false, ids);
  for (int j = 0; j < inputs.top_k; ++j) picks[ids[j]] += weight;
}

void add_token(const LossPartialsProblem& problem, int layer, int64_t token, float* sums,
               float* probabilities) {
  const LossInputs& inputs = problem.inputs;
  const float weight = inputs.weight(token);
  if (weight == 0) return;
  sums[inputs.sums_width() - 1] += weight;
  const Row row(inputs, inputs.layers[layer], token);
  if (inputs.z) {
    sums[0] += weight * row.logsumexp() * row.logsumexp();
    return;
  }
  add_probabilities(inputs, row, weight, probabilities);
  float* picks = sums + inputs.experts;
  if (!problem.has_ids) return add_top_k(inputs, row, weight, picks);
  for (int j = 0; j < inputs.top_k; ++j) {
    const int64_t id = problem.id(layer, token, j);
    if (id >= 0) picks[id] += weight;
  }
}

void sum_chunk(const LossPartialsProblem& problem, const LossChunk& chunk, float* sums) {
  const LossInputs& inputs = problem.inputs;
  const int columns = inputs.z ? 0 : inputs.experts;
  float probabilities[kMaxExperts];
  std::fill_n(probabilities, round_up(columns, kLanes), 0.F);
  std::fill_n(sums, inputs.sums_width(), 0.F);
  for (int64_t token = chunk.begin; token < chunk.end; ++token)
    add_token(problem, chunk.layer, token, sums, probabilities);
  std::copy_n(probabilities, columns, sums);
}

// Overwrites the row's scores with its gradient.
void differentiate(const LossInputs& inputs, Row& row, const float* coefficients, float weight) {
  const float inverse = inverse_score_sum(inputs.score, row.sum);
  const auto slopes = [&](int64_t e, int count) {
    return inputs.z ? splat(2 * row.logsumexp() * coefficients[0]) : load_from_row(coefficients, e, count);
  };
  Floats dot{};
  if (!inputs.z)
    for_each_vector(inputs.experts,
                    [&](int64_t e, int count) { dot = fma(slopes(e, count), load(row.scores + e), dot); });
  const float mean = sum_lanes(dot) * inverse;
  for_each_vector(inputs.experts, [&](int64_t e, int count) {
    const Floats slope = raw_score_slope(inputs.score, load(row.logits + e), load(row.scores + e));
    store(row.scores + e, slope * inverse * (slopes(e, count) - mean) * weight);
  });
}

}  // namespace

template <>
void LossPartialsProblem::run<kBackend>(const Context& context) const {
  parallel_for(context, inputs.chunks(), inputs.plan.chunk_rows * inputs.experts,
               [&](int index, int /*worker*/) {
                 const LossChunk chunk = inputs.chunk(index);
                 note_segment(index, chunk);
                 sum_chunk(*this, chunk, sums(index));
               });
}

template <>
void LossFinishProblem::run<kBackend>(const Context& /*context*/) const {
  int64_t live = 0;
  for (int64_t segment = 0; segment < segments; ++segment) live += weight(segment) != 0 ? 1 : 0;
  double sum = 0;
  for (int64_t segment = 0; segment < segments; ++segment) {
    for (int column = 0; column < columns(); ++column) sum += term(segment, column, live);
  }
  *loss = static_cast<float>(sum);
}

template <>
void LossBackwardProblem::run<kBackend>(const Context& context) const {
  const int64_t row_bytes = int64_t{inputs.experts} * size_of(inputs.dtype);
  parallel_for(
      context, inputs.chunks(), inputs.plan.chunk_rows * inputs.experts, [&](int index, int /*worker*/) {
        const LossChunk chunk = inputs.chunk(index);
        for (int64_t token = chunk.begin; token < chunk.end; ++token) {
          char* grad_row = static_cast<char*>(grad_logits) + (first_rows[chunk.layer] + token) * row_bytes;
          const float weight = inputs.weight(token);
          if (weight == 0) {
            std::memset(grad_row, 0, row_bytes);
            continue;
          }
          Row row(inputs, inputs.layers[chunk.layer], token);
          differentiate(inputs, row, coefficients + chunk.segment * (inputs.sums_width() / 2),
                        weight * *grad_loss);
          store_floats(row.scores, inputs.experts, grad_row, inputs.dtype, 0);
        }
      });
}

}  // namespace moesaic

// The loss kernels' arguments. Rows are cut into chunks by shape alone; each chunk gives one row of partial
// sums, and those are added in a fixed order.
//
// A row of sums is [probabilities E | picks E | weight] for the balance loss, [logsumexp^2 | weight] for z.
#pragma once

#include "core/backend.h"
#include "core/rows.h"

namespace moesaic {

// As many layers as fit in a kernel's parameters.
inline constexpr int kLayersPerTask = 64;

struct LossLayer {
  Rows logits;
  int64_t tokens;
  int64_t first_row;  // among the rows of all layers
};

struct LossChunk {
  const LossLayer& layer;
  int64_t segment;  // whose coefficients apply
  int64_t begin;
  int64_t end;
};

struct LossInputs {
  DType dtype;
  int experts;
  int top_k;
  Score score;
  bool z;
  bool pooled;
  Values mask;
  int64_t sequences;  // per layer; 1 unless the scope is the sequence
  int64_t chunks_per_sequence;
  int64_t chunk_rows;
  int first_layer;
  int layer_count;
  LossLayer layers[kLayersPerTask];

  MOESAIC_SHARED int sums_width() const { return z ? 2 : 2 * experts + 1; }
  MOESAIC_SHARED int64_t chunks() const { return layer_count * sequences * chunks_per_sequence; }
  MOESAIC_SHARED LossChunk chunk(int64_t index) const {
    const int64_t sequence = index / chunks_per_sequence;
    const LossLayer& layer = layers[sequence / sequences];
    const int64_t length = layer.tokens / sequences;
    const int64_t start = sequence % sequences * length;
    const int64_t begin = start + index % chunks_per_sequence * chunk_rows;
    return {layer, pooled ? 0 : first_layer * sequences + sequence, begin,
            smaller(begin + chunk_rows, start + length)};
  }
};

MOESAIC_SHARED float inverse_score_sum(Score score, float sum) {
  return Math<float>::reciprocal(score == Score::Softmax ? sum : sum + kScoreSumFloor);
}

struct LossPartialsTask {
  LossInputs inputs;
  float* partials;  // [chunks, sums_width]

  template <Backend>
  void run(const Context& context) const;
};

// The loss is linear in the first `columns` sums of each segment; the coefficients are its slopes.
struct LossFinishTask {
  const double* total;
  const double* own;
  int64_t segments;
  int width;
  float* loss;
  float* coefficients;

  MOESAIC_SHARED int columns() const { return width / 2; }
  MOESAIC_SHARED double weight(int64_t segment) const { return total[segment * width + width - 1]; }
  // Stores one coefficient and returns its term of the loss.
  MOESAIC_SHARED double term(int64_t segment, int column, int64_t live_segments) const {
    const double rows = weight(segment);
    const double load = width == 2 ? rows : columns() * total[segment * width + columns() + column];
    const double slope = rows == 0 ? 0 : load / (rows * rows * static_cast<double>(live_segments));
    if (coefficients != nullptr) coefficients[segment * columns() + column] = static_cast<float>(slope);
    return slope * own[segment * width + column];
  }

  template <Backend>
  void run(const Context& context) const;
};

struct LossBackwardTask {
  LossInputs inputs;
  const float* coefficients;
  const float* grad_loss;
  void* grad_logits;

  template <Backend>
  void run(const Context& context) const;
};

}  // namespace moesaic

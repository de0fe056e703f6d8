// The loss kernels' arguments.
//
// A row of sums is [probabilities E | picks E | weight] for the balance loss, [logsumexp^2 | weight] for z.
#pragma once

#include "core/backend.h"
#include "core/column_sum.h"
#include "core/rows.h"
#include "ops/losses/plan.h"
#include "shared/router_scores.h"

namespace moesaic {

// As many layers as fit in a kernel's parameters.
inline constexpr int kLayersPerLaunch = 64;

struct LossLayer {
  Rows logits;
  int64_t tokens;
};

struct LossChunk {
  int layer;        // among those of the launch
  int64_t segment;  // whose sums it adds to, and whose coefficients apply
  int64_t begin;    // its tokens, within the layer
  int64_t end;
  RowRange siblings;  // the chunks of its sequence, among those of the launch
};

// The layers of one launch.
struct LossInputs {
  DType dtype;
  int experts;
  int top_k;
  Score score;
  bool z;
  bool pooled;
  bool ragged;  // whether the layers of the call differ in their number of chunks
  Values mask;
  int64_t sequences;  // per layer; 1 unless the scope is the sequence
  LossPlan plan;
  int first_layer;
  int layer_count;
  LossLayer layers[kLayersPerLaunch];
  int32_t first_chunks[kLayersPerLaunch + 1];

  MOESAIC_HOST_DEVICE int sums_width() const { return z ? 2 : 2 * experts + 1; }
  MOESAIC_HOST_DEVICE int chunks() const { return first_chunks[layer_count]; }
  MOESAIC_HOST_DEVICE int layer_of(int chunk) const {
    if (!ragged) return chunk / first_chunks[1];
    int layer = 0;
    for (int step = kLayersPerLaunch / 2; step > 0; step /= 2)
      layer += layer + step < layer_count && first_chunks[layer + step] <= chunk ? step : 0;
    return layer;
  }
  MOESAIC_HOST_DEVICE LossChunk chunk(int index) const {
    const int layer = layer_of(index);
    const int per_sequence = (first_chunks[layer + 1] - first_chunks[layer]) / static_cast<int>(sequences);
    const int sequence = (index - first_chunks[layer]) / per_sequence;
    const int first_sibling = first_chunks[layer] + sequence * per_sequence;
    const int64_t length = layers[layer].tokens / sequences;
    const int64_t begin = sequence * length + (index - first_sibling) * plan.chunk_rows;
    return {layer,
            pooled ? 0 : (first_layer + layer) * sequences + sequence,
            begin,
            smaller(begin + plan.chunk_rows, (sequence + 1) * length),
            {first_sibling, per_sequence}};
  }
  // A bad weight, which only CUDA lets through, spoils the loss.
  MOESAIC_HOST_DEVICE float weight(int64_t token) const {
    const float given = mask.number_or(token, 1.F);
    return is_mask_weight(given) ? given : kNaN;
  }
};

MOESAIC_HOST_DEVICE float inverse_score_sum(Score score, float sum) {
  return Math<float>::reciprocal(score == Score::Softmax ? sum : sum + kScoreSumFloor);
}

struct LossPartialsProblem {
  LossInputs inputs;
  int64_t first_chunk;       // of this launch, among those of the call
  float* partials;           // [chunks of the call, sums_width]
  RowRange* segment_chunks;  // for the sum that follows, if segments differ in their number of chunks
  // If each segment is one chunk, there is nothing to add up, and a GPU writes here in place of `partials`.
  double* statistics;
  bool has_ids;
  DType ids_dtype;
  const void* ids[kLayersPerLaunch];  // dense [tokens, top_k]

  MOESAIC_HOST_DEVICE float* sums(int chunk) const {
    return partials + (first_chunk + chunk) * inputs.sums_width();
  }
  MOESAIC_HOST_DEVICE void store_sum(int chunk, int column, float sum) const {
    const int64_t index = (first_chunk + chunk) * inputs.sums_width() + column;
    if (statistics != nullptr) {
      statistics[index] = sum;
    } else {
      partials[index] = sum;
    }
  }
  MOESAIC_HOST_DEVICE void note_segment(int index, const LossChunk& chunk) const {
    if (segment_chunks != nullptr && index == chunk.siblings.first)
      segment_chunks[chunk.segment] = {first_chunk + index, chunk.siblings.count};
  }
  MOESAIC_HOST_DEVICE int64_t id(int layer, int64_t token, int pick) const {
    return load_index(ids[layer], ids_dtype, token * inputs.top_k + pick);
  }

  template <Backend>
  void run(const Context& context) const;
};

// The loss is linear in the first `columns` sums of each segment; the coefficients are its slopes.
struct LossFinishProblem {
  const double* total;
  const double* own;
  int64_t segments;
  int width;
  float* loss;
  float* coefficients;
  FinishPlan plan;  // CUDA only, like the next
  double* scratch;

  MOESAIC_HOST_DEVICE int columns() const { return width / 2; }
  MOESAIC_HOST_DEVICE double weight(int64_t segment) const { return total[segment * width + width - 1]; }
  // Stores one coefficient and returns its term of the loss.
  MOESAIC_HOST_DEVICE double term(int64_t segment, int column, int64_t live_segments) const {
    const double rows = weight(segment);
    const double load = width == 2 ? rows : columns() * total[segment * width + columns() + column];
    const double slope = rows == 0 ? 0 : load / (rows * rows * static_cast<double>(live_segments));
    if (coefficients != nullptr) coefficients[segment * columns() + column] = static_cast<float>(slope);
    return slope * own[segment * width + column];
  }

  template <Backend>
  void run(const Context& context) const;
};

struct LossBackwardProblem {
  LossInputs inputs;
  const float* coefficients;
  const float* grad_loss;
  void* grad_logits;
  int64_t first_rows[kLayersPerLaunch];  // of each layer, in `grad_logits`

  template <Backend>
  void run(const Context& context) const;
};

}  // namespace moesaic

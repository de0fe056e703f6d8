// Attention with an online softmax, over tiles of keys that are counted from the first key of a query's span.
//
// A row is one head of one query. Rows that have the same keys from the same start share the widening of each
// tile, and nothing else: every sum has a lane to itself and ends at its own row's last key. So a row has the
// same bits whether it is decoded or prefilled, and wherever its span lies in the cache.
#include "cpu/parallel.h"
#include "cpu/transpose.h"
#include "ops/attention/problem.h"
#include "shared/cpu/microkernel.h"

namespace moesaic {
namespace {

using namespace cpu;

struct Row {
  int64_t input;   // among the rows of q
  int64_t output;  // among those of y
  int64_t begin;
  int64_t end;
  float max = -kInfinity;  // of the scores so far, in units of log 2
  float sum = 0;
};

// A matrix as the microkernel reads it: strips of kGemmTile columns, one after another.
template <int kHeight>
struct Packed {
  float* data;
  int64_t width;

  float* at(int64_t row, int64_t column) const {
    return data + (column / kGemmTile * kHeight + row) * kGemmTile + column % kGemmTile;
  }
  float* end() const { return data + ceil_div(width, kGemmTile) * kGemmTile * kHeight; }
  int strip_width(int64_t column) const {
    return static_cast<int>(smaller<int64_t>(kGemmTile, width - column));
  }
  template <class T>
  void widen(int row, const T* from) const {
    for_each_vector(width, [&](int64_t i, int count) { store(at(row, i), load(from + i, count)); });
  }
};

template <class T>
class Block {
 public:
  // `first_key` is the row of k and v at which this head of this sequence starts.
  Block(const AttentionProblem& problem, int worker, int64_t first_key)
      : problem_(problem),
        first_key_(first_key),
        queries_{problem.scratch + worker * problem.scratch_per_thread(), problem.width},
        sums_{queries_.end(), problem.value_width},
        values_{sums_.end(), problem.value_width},
        keys_(values_.end()) {}

  // All of these rows have the same `begin`.
  void attend(Row* rows, int count) const {
    int64_t end = 0;
    for (int i = 0; i < count; ++i) {
      queries_.widen(i, problem_.q.at<T>(rows[i].input));
      for_each_vector(sums_.width, [&](int64_t j, int /*count*/) { store(sums_.at(i, j), Floats{}); });
      end = larger(end, rows[i].end);
    }
    for (int64_t tile = rows[0].begin; tile < end; tile += kGemmTile) {
      pack_tile(first_key_ + tile, static_cast<int>(smaller<int64_t>(kGemmTile, end - tile)));
      const auto visible = [&](int i) { return clamped<int64_t>(rows[i].end - tile, 0, kGemmTile); };
      for (int first = 0, last = 0; first < count; first = last) {
        while (last < smaller(count, first + kMicroRows) && visible(last) == visible(first)) ++last;
        if (visible(first) > 0) add_tile(rows, first, last - first, static_cast<int>(visible(first)));
      }
    }
    for (int i = 0; i < count; ++i) finish(rows[i], i);
  }

 private:
  // Keys are transposed, to [width, kGemmTile].
  void pack_tile(int64_t first, int count) const {
    const char* keys[kGemmTile];
    for (int j = 0; j < count; ++j) {
      keys[j] = problem_.k.at(first + j);
      values_.widen(j, problem_.v.at<T>(first + j));
    }
    for (int j = 0; j < count; j += kLanes) {
      for_each_vector<kSquareWidth<T>>(problem_.width, [&](int64_t i, int width) {
        float* to = keys_ + i * kGemmTile + j;
        for_each_column<T>(keys + j, i, smaller(kLanes, count - j), width,
                           [=](int column, Floats values) { store(to + column * kGemmTile, values); });
      });
    }
  }

  void add_tile(Row* rows, int first, int count, int visible) const {
    alignas(kLineBytes) float scores[kMicroRows * kGemmTile] = {};
    for (int64_t i = 0; i < queries_.width; i += kGemmTile)
      multiply_rows(queries_.at(first, i), keys_ + i * kGemmTile, count, visible, queries_.strip_width(i),
                    scores);
    for (int i = 0; i < count; ++i) {
      const float decay = to_weights(scores + i * kGemmTile, visible, rows[first + i]);
      if (decay == 1) continue;
      for_each_vector(sums_.width, [&](int64_t j, int /*count*/) {
        store(sums_.at(first + i, j), load(sums_.at(first + i, j)) * decay);
      });
    }
    for (int64_t j = 0; j < sums_.width; j += kGemmTile)
      multiply_rows(scores, values_.at(0, j), count, sums_.strip_width(j), visible, sums_.at(first, j));
  }

  // Replaces scores by their exponentials under the row's new maximum, and returns the earlier sums' factor.
  float to_weights(float* scores, int visible, Row& row) const {
    const float scale = problem_.scale * kLog2E;
    const auto scaled = [=](int j) {
      return lane_indices() < visible - j ? load(scores + j) * scale : splat(-kInfinity);
    };
    Floats maxima = splat(row.max);
    for (int j = 0; j < visible; j += kLanes) maxima = larger(maxima, scaled(j));
    const float max = max_lane(maxima);
    Floats sums{};
    for (int j = 0; j < visible; j += kLanes) {
      const Floats weights = Math<Floats>::exp2(scaled(j) - max);
      store(scores + j, weights);
      sums += weights;
    }
    const float decay = max == row.max ? 1 : Math<Floats>::exp2(splat(row.max - max))[0];
    row.max = max;
    row.sum = row.sum * decay + sum_lanes(sums);
    return decay;
  }

  void finish(const Row& row, int index) const {
    const bool is_empty = row.end <= row.begin;
    const float factor = is_empty ? 0 : 1 / row.sum;
    T* y = static_cast<T*>(problem_.y) + row.output * sums_.width;
    for_each_vector(sums_.width,
                    [&](int64_t j, int count) { store(y + j, load(sums_.at(index, j)) * factor, count); });
    if (problem_.log_sums != nullptr)
      problem_.log_sums[row.output] = is_empty ? 0 : row.max * kLn2 + std::log(row.sum);
  }

  const AttentionProblem& problem_;
  int64_t first_key_;
  Packed<kAttentionRows> queries_;
  Packed<kAttentionRows> sums_;
  Packed<kGemmTile> values_;
  float* keys_;
};

// `head` counts the key heads of all sequences. Its rows are in the order of their queries.
Row row_of(const AttentionProblem& problem, int64_t head, int64_t index) {
  const int64_t group = problem.heads / problem.key_heads;
  const int64_t token = head / problem.key_heads * problem.queries + index / group;
  const int64_t query_head = head * group + index % group;
  return {.input = query_head * problem.queries + index / group,
          .output = token * problem.heads + query_head % problem.heads,
          .begin = problem.spans[2 * token],
          .end = problem.spans[2 * token + 1]};
}

template <class T>
void attend(const AttentionProblem& problem, int worker, int64_t head, RowRange range) {
  const auto count = static_cast<int>(range.count);
  Row rows[kAttentionRows];
  for (int i = 0; i < count; ++i) rows[i] = row_of(problem, head, range.first + i);
  const Block<T> block(problem, worker, head * problem.keys);
  for (int first = 0, last = 0; first < count; first = last) {
    while (last < count && rows[last].begin == rows[first].begin) ++last;
    block.attend(rows + first, last - first);
  }
}

}  // namespace

template <>
void AttentionProblem::run<kBackend>(const Context& context) const {
  const int64_t rows = queries * heads / key_heads;
  const int64_t blocks = ceil_div(rows, kAttentionRows);
  const int64_t cost =
      keys * (width + value_width) * ceil_div(smaller<int64_t>(rows, kAttentionRows), kMicroRows);
  with_float_type(dtype, [&]<class T>(T /*type*/) {
    parallel_for(context, batch * key_heads * blocks, cost, [&](int64_t item, int worker) {
      const int64_t first = item % blocks * kAttentionRows;
      attend<T>(*this, worker, item / blocks, {first, smaller<int64_t>(kAttentionRows, rows - first)});
    });
  });
}

}  // namespace moesaic

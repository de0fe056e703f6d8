// Each block is read twice, the second time from the cache: for its largest magnitude, and for its codes.
#include "cpu/parallel.h"
#include "moesaic/quantize.h"
#include "ops/quantize/weight_problem.h"
#include "shared/cpu/codes.h"

namespace moesaic {
namespace {

using namespace cpu;

// Magnitudes are compared as integers, where NaN ranks above infinity.
template <class T>
float largest_magnitude(const Rows& weight, RowRange rows, RowRange columns) {
  Ints largest{};
  for (int64_t row = rows.first; row < rows.first + rows.count; ++row) {
    const T* values = weight.at<T>(row) + columns.first;
    for_each_vector(columns.count, [&](int64_t i, int count) {
      largest = larger(largest, Ints(magnitude(load(values + i, count))));
    });
  }
  return bit_cast<float>(max_lane(largest));
}

// Returns the block's scale.
template <class T>
float quantize_block(const QuantizeWeightProblem& problem, RowRange rows, RowRange columns) {
  const GroupScale scale = problem.encoding.scale_for(largest_magnitude<T>(problem.weight, rows, columns));
  const Pair<T> multiplier{splat(scale.multiplier), splat(scale.multiplier)};
  for (int64_t row = rows.first; row < rows.first + rows.count; ++row) {
    uint8_t* codes = problem.codes + row * problem.k + columns.first;
    if (scale.is_finite()) {
      encode(problem.encoding, problem.weight.at<T>(row) + columns.first, columns.count, multiplier, codes);
    } else {
      std::memset(codes, 0, columns.count);
    }
  }
  return scale.scale;
}

RowRange block_range(int64_t block, int64_t size) {
  return {block * kWeightBlock, smaller<int64_t>(kWeightBlock, size - block * kWeightBlock)};
}

}  // namespace

template <>
void QuantizeWeightProblem::run<kBackend>(const Context& context) const {
  const int64_t down = ceil_div(n, kWeightBlock);
  const int64_t across = ceil_div(k, kWeightBlock);
  with_float_type(dtype, [&]<class T>(T /*type*/) {
    parallel_for(context, matrices * down * across, kWeightBlock * kWeightBlock,
                 [&](int64_t block, int /*worker*/) {
                   RowRange rows = block_range(block / across % down, n);
                   rows.first += block / across / down * n;
                   scales[block] = quantize_block<T>(*this, rows, block_range(block % across, k));
                 });
  });
}

}  // namespace moesaic

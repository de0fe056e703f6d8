// Turns each group into a product, and shares the work tiles of all of them among the threads.
#include <vector>

#include "cpu/parallel.h"
#include "ops/gemm/cpu/work_tile.h"

namespace moesaic {
namespace {

using namespace cpu;

struct RowTile {
  int64_t group;
  RowRange rows;
};

// All the groups' products have the same number of columns.
template <class ProductOf>
void run_products(const Context& context, int64_t groups, const TileMemory& memory,
                  const ProductOf& product_of) {
  std::vector<RowTile> tiles;
  int64_t elements = 0;  // of the left operands, and of the weights as if they were a few more rows
  for (int64_t group = 0; group < groups; ++group) {
    const Product product = product_of(group);
    const int64_t height = tile_rows(product.rows);
    for (int64_t row = 0; row < product.rows; row += height) {
      tiles.push_back({group, {row, smaller(height, product.rows - row)}});
      elements += (height + 4) * (product.depth + 1);
    }
  }
  const int64_t columns = product_of(0).columns;
  const auto row_tiles = static_cast<int64_t>(tiles.size());
  if (row_tiles == 0 || columns == 0) return;
  const int64_t width = tile_columns(columns, row_tiles, larger(context.threads, 1), groups == 1);
  const int64_t column_tiles = ceil_div(columns, width);
  const int64_t cost = elements / row_tiles * width / kLanes;
  parallel_for(context, row_tiles * column_tiles, cost, [&](int64_t item, int worker) {
    const RowTile& tile = tiles[item / column_tiles];
    const int64_t column = item % column_tiles * width;
    const Product product = product_of(tile.group);
    WorkTile(product, tile.rows, {column, smaller(width, columns - column)}, memory, worker).run();
  });
}

Result from_element(const Result& result, int64_t element) {
  return {static_cast<char*>(result.data) + element * size_of(result.dtype), result.dtype};
}

void zero_unowned_rows(const Context& context, const RowGroups& groups, const Result& y, int64_t width) {
  const int64_t row_bytes = width * size_of(y.dtype);
  for (int64_t group = 0, row = 0; group <= groups.count; ++group) {
    const RowRange next = group < groups.count ? groups[group] : RowRange{groups.rows, 0};
    parallel_for(context, next.first - row, width, [&](int64_t i, int /*worker*/) {
      std::memset(static_cast<char*>(y.data) + (row + i) * row_bytes, 0, row_bytes);
    });
    row = next.first + next.count;
  }
}

}  // namespace

template <>
void GemmProblem::run<kBackend>(const Context& context) const {
  if (y.data == nullptr || weight.n == 0) return;
  if (groups.offsets && fills_unowned) zero_unowned_rows(context, groups, y, weight.n);
  run_products(context, groups.count, memory, [&](int64_t group) {
    const RowRange rows = groups[group];
    return Product{.left = {x, rows.first, true},
                   .right = {weight[group], 0, weight.k_major},
                   .rows = rows.count,
                   .columns = weight.n,
                   .depth = weight.k,
                   .result = from_element(y, rows.first * weight.n),
                   .bias = bias ? bias.rows.at(group) : nullptr,
                   .bias_dtype = bias.dtype};
  });
}

template <>
void WgradProblem::run<kBackend>(const Context& context) const {
  // left^T x right, over each group's rows.
  const auto sum_over_rows = [&](const RowMatrix& left, const RowMatrix& right, const Result& result) {
    if (result.data == nullptr) return;
    run_products(context, groups.count, memory, [&](int64_t group) {
      const RowRange rows = groups[group];
      return Product{.left = {left, rows.first, false},
                     .right = {right, rows.first, false},
                     .rows = left.width,
                     .columns = right.width,
                     .depth = rows.count,
                     .result = from_element(result, group * left.width * right.width)};
    });
  };
  sum_over_rows(grad_y, x, grad_weight);
  constexpr float kOne = 1;
  const RowMatrix ones{{.data = reinterpret_cast<const char*>(&kOne)}, DType::Float32, 1};
  sum_over_rows(ones, grad_y, {grad_bias, DType::Float32});
}

}  // namespace moesaic

// One thread's share of a product, blocked as in Goto's algorithm: the packed rows of the left operand stay
// in L2, while the right operand passes through L1 a tile at a time, in the order in which it lies in memory.
//
// Every result is summed in one order, whatever the tiling, the dtypes and the layouts. Each run of kGemmTile
// products is added up from zero, then the runs of each span, and then the spans. Restarting keeps the error
// of a long sum near that of a short one. A quantized weight's scale multiplies each run as it is added.
#pragma once

#include <algorithm>

#include "ops/gemm/cpu/few_rows.h"
#include "ops/gemm/cpu/packing.h"
#include "shared/cpu/microkernel.h"

namespace moesaic::cpu {
inline namespace MOESAIC_ISA {

// The rows of `matrix` from `first_row` on. Either each of them runs along the depth, or each is one step of
// it.
struct Operand {
  RowMatrix matrix;
  int64_t first_row;
  bool k_major;

  Block block(RowRange across, RowRange depth) const {
    const RowRange rows = k_major ? across : depth;
    return {matrix, {first_row + rows.first, rows.count}, k_major ? depth : across};
  }
};

// [rows, depth] x [depth, columns], plus a row of `bias` if there is one.
struct Product {
  Operand left;
  Operand right;
  int64_t rows;
  int64_t columns;
  int64_t depth;
  Result result;
  const void* bias = nullptr;
  DType bias_dtype = DType::Float32;
};

class WorkTile {
 public:
  WorkTile(const Product& product, RowRange rows, RowRange columns, const TileMemory& memory, int worker)
      : product_(product),
        rows_(rows),
        columns_(columns),
        depth_step_(memory.depth_step(rows.count)),
        left_(memory.data + worker * memory.per_thread()),
        sums_(left_ + memory.left),
        totals_(product.depth > kGemmSpan ? sums_ + memory.sums : sums_) {}

  void run() const {
    sum_span(0, totals_);
    for (int64_t k = kGemmSpan; k < product_.depth; k += kGemmSpan) {
      sum_span(k, sums_);
      for (int64_t i = 0; i < sum_count(); i += kLanes)
        store(totals_ + i, load(totals_ + i) + load(sums_ + i));
    }
    with_float_type(product_.result.dtype, [&]<class T>(T /*type*/) { write<T>(); });
  }

 private:
  // Calls `visit(panel, column in the panel, index across the depth, index along it, prefetcher)` for each
  // tile of a block of an operand. The prefetcher wants `steps` steps from each visit. It is for the next
  // panel, which after the last is the first of `following`.
  template <class Visit>
  static void for_each_tile(const Block& block, bool k_major, const Block& following, int64_t steps,
                            const Visit& visit) {
    for (int64_t i = 0; i < block.rows.count; i += kGemmTile) {
      const Panel panel(block.panel(i));
      Prefetcher ahead(i + kGemmTile < block.rows.count ? block.panel(i + kGemmTile) : following.panel(0),
                       steps * ceil_div(panel.width, kGemmTile));
      for (int64_t j = 0; j < panel.width; j += kGemmTile)
        visit(panel, j, k_major ? i : j, k_major ? j : i, ahead);
    }
  }

  // The right operand's share of the step along the depth that starts at `k`.
  Block right_block(int64_t k) const {
    return product_.right.block(columns_, {k, smaller(depth_step_, product_.depth - k)});
  }
  Block nothing() const { return right_block(product_.depth); }
  bool streams() const { return product_.right.k_major && rows_.count <= kFewRows; }

  // Both the packed rows and the sums are laid out as [tiles, rows, kGemmTile].
  int64_t offset_of(int64_t row, uint64_t column) const {
    return static_cast<int64_t>((column / kGemmTile * rows_.count + row) * kGemmTile + column % kGemmTile);
  }

  int64_t sum_count() const { return rows_.count * round_up(columns_.count, kGemmTile); }

  void sum_span(int64_t first, float* sums) const {
    std::fill_n(sums, sum_count(), 0.F);
    const int64_t end = smaller(first + kGemmSpan, product_.depth);
    for (int64_t k = first; k < end; k += depth_step_) {
      const RowRange depth{k, smaller(depth_step_, end - k)};
      pack_left(depth);
      if (streams()) {
        stream(depth, sums);
      } else {
        multiply(depth, sums);
      }
    }
  }

  void pack_left(RowRange depth) const {
    // Later steps have their first panel prefetched by the step before.
    const Block following = depth.first == 0 && !streams() ? right_block(0) : nothing();
    for_each_tile(product_.left.block(rows_, depth), product_.left.k_major, following, kPackingSteps,
                  [&](const Panel& panel, int64_t at, int64_t row, int64_t k, Prefetcher& ahead) {
                    pack(panel, at, !product_.left.k_major, left_ + offset_of(row, k), ahead);
                  });
  }

  void multiply(RowRange depth, float* sums) const {
    alignas(kLineBytes) float right[kGemmTile * kGemmTile];
    for_each_tile(product_.right.block(columns_, depth), product_.right.k_major,
                  right_block(depth.first + depth.count), kPackingSteps + ceil_div(rows_.count, kMicroRows),
                  [&](const Panel& panel, int64_t at, int64_t column, int64_t k, Prefetcher& ahead) {
                    const float scale = pack(panel, at, product_.right.k_major, right, ahead);
                    for (int64_t row = 0; row < rows_.count; row += kMicroRows) {
                      ahead.step();
                      multiply_rows(left_ + offset_of(row, k), right, remaining(rows_, row, kMicroRows),
                                    remaining(columns_, column), remaining(depth, k),
                                    sums + offset_of(row, column), scale);
                    }
                  });
  }

  // Each lane takes consecutive rows of the weight, so that it reads one long stream, which the hardware
  // prefetches. Lanes past the last row repeat it.
  void stream(RowRange depth, float* sums) const {
    const auto& [matrix, first_row, k_major] = product_.right;
    const auto kernel = few_rows_kernel(matrix.dtype, rows_.count);
    const int64_t per_lane = ceil_div(columns_.count, kLanes);
    for (int64_t step = 0; step < per_lane; ++step) {
      LaneRows lane_rows;
      lane_rows.scale_stride = matrix.scales.stride;
      Floats lanes[kFewRows];
      for (int i = 0; i < kLanes; ++i) {
        const int64_t column = smaller(i * per_lane + step, columns_.count - 1);
        const int64_t own = first_row + columns_.first + column;
        lane_rows.weights[i] = matrix.row(own) + depth.first * size_of(matrix.dtype);
        if (matrix.dtype == DType::Float8E4M3) lane_rows.scales[i] = matrix.scale(own, depth.first);
        for (int64_t row = 0; row < rows_.count; ++row) lanes[row][i] = sums[offset_of(row, column)];
      }
      kernel(left_, lane_rows, depth.count, lanes);
      for (int64_t i = 0, column = step; column < columns_.count; ++i, column += per_lane) {
        for (int64_t row = 0; row < rows_.count; ++row) sums[offset_of(row, column)] = lanes[row][i];
      }
    }
  }

  static int remaining(RowRange range, int64_t done, int most = kGemmTile) {
    return static_cast<int>(smaller<int64_t>(most, range.count - done));
  }

  template <class T>
  void write() const {
    float bias[kMaxTileColumns];
    for (int64_t j = 0; product_.bias != nullptr && j < columns_.count; ++j)
      bias[j] = load_float(product_.bias, product_.bias_dtype, columns_.first + j);
    const bool biased = product_.bias != nullptr;
    for (int64_t row = 0; row < rows_.count; ++row) {
      T* to = static_cast<T*>(product_.result.data) + (rows_.first + row) * product_.columns + columns_.first;
      for_each_vector(columns_.count, [&](int64_t j, int count) {
        const Floats sum = load(totals_ + offset_of(row, j));
        store(to + j, biased ? sum + load(bias + j, count) : sum, count);
      });
    }
  }

  const Product& product_;
  RowRange rows_;
  RowRange columns_;
  int64_t depth_step_;
  float* left_;
  float* sums_;
  float* totals_;
};

}  // namespace MOESAIC_ISA
}  // namespace moesaic::cpu

// A grouped product as the CUDA kernels see it: out[n][m] is the sum over k of a(m, k) b(n, k).
//
// For a GemmProblem, a is the weight and n counts a group's rows. So the ragged size is the one that wgmma
// takes in small steps. For a WgradProblem, a is x, b is grad_y, and k counts a group's rows.
#pragma once

#include "ops/gemm/problem.h"

namespace moesaic::gpu {

// An operand as it lies in memory. Its rows are evenly spaced.
struct Factor {
  RowMatrix matrix;
  bool k_major;  // whether k runs along a row
  bool aligned;  // whether every row starts and ends on a multiple of 16 bytes
  int64_t group_stride = 0;
  int64_t scales_group_stride = 0;

  MOESAIC_HOST_DEVICE bool is_gathered() const { return matrix.picks != nullptr; }
  MOESAIC_HOST_DEVICE bool is_quantized() const { return matrix.dtype == DType::Float8E4M3; }
  MOESAIC_HOST_DEVICE int source(int row) const {
    return is_gathered() ? static_cast<int>(static_cast<uint32_t>(matrix.picks[row]) / matrix.top_k) : row;
  }
  MOESAIC_HOST_DEVICE const char* row(int group, int source) const {
    return matrix.rows.data + group * group_stride + source * matrix.rows.stride;
  }
  MOESAIC_HOST_DEVICE const float* scale(int group, int source, int column) const {
    return matrix.scales.at(source, column) + group * (scales_group_stride / int64_t{sizeof(float)});
  }
};

struct Span {
  int first;
  int count;
};

// RowGroups, whose offsets and counts nobody has checked.
struct UncheckedGroups {
  RowGroups given;
  int64_t share;  // of the rows, without offsets

  MOESAIC_HOST_DEVICE int64_t start(int group) const {
    return given.offsets ? read(given.offsets, group) : group * share;
  }
  // The count is -1 for a group that does not fit.
  MOESAIC_HOST_DEVICE Span operator[](int group) const {
    const int64_t first = start(group);
    const int64_t end = start(group + 1);
    if (first < 0 || first > end || end > given.rows) return {0, -1};
    const int64_t count = given.counts ? read(given.counts, group) : end - first;
    return {static_cast<int>(first), count >= 0 && count <= end - first ? static_cast<int>(count) : -1};
  }

 private:
  static MOESAIC_HOST_DEVICE int64_t read(const Values& values, int index) {
    return load_index(values.rows.data + index * values.rows.stride, values.dtype);
  }
};

struct Product {
  UncheckedGroups groups;
  bool sums_rows;  // whether k counts a group's rows. Otherwise n does
  int m;
  int fixed;  // the one of n and k that does not count rows
  Factor a;
  Factor b;
  Result out;
  uint32_t* next_tile;  // scratch for a counter, or null
  Values bias = {};
  FusedSwiglu swiglu = {};

  bool is_plain() const {
    return a.aligned && b.aligned && !a.is_gathered() && !b.is_gathered() && !a.is_quantized() &&
           !b.is_quantized();
  }
  MOESAIC_HOST_DEVICE int group_count() const { return static_cast<int>(groups.given.count); }
  MOESAIC_HOST_DEVICE int64_t out_row(int group, int n) const {
    return sums_rows ? int64_t{group} * fixed + n : n;
  }
  MOESAIC_HOST_DEVICE float bias_of(int group, int column) const {
    return bias ? load_float(bias.rows.data + group * bias.rows.stride, bias.dtype, column) : 0.F;
  }
};

// A weight's n becomes the product's m.
Product product_of(const GemmProblem& problem);
Product product_of(const WgradProblem& problem);

}  // namespace moesaic::gpu

// The arguments of the matrix products. A dense product is a grouped one with a single group.
#pragma once

#include "core/backend.h"
#include "core/rows.h"
#include "moesaic/quantize.h"
#include "ops/gemm/plan.h"

namespace moesaic {

// Without offsets, the rows are split evenly. Without counts, a group owns all of its share.
struct RowGroups {
  int64_t rows;
  int64_t count = 1;
  Values offsets;
  Values counts;
  // For CUDA: whether `plan_dispatch` made them, so that they need no check.
  bool from_plan = false;
  // Whether they may be read before the PDL wait. They may once an earlier product has used them, because
  // every product's kernel lets the next start only after its own wait.
  bool settled = false;

  MOESAIC_HOST_DEVICE int64_t start(int64_t group) const {
    return offsets ? offsets.index(group) : group * (rows / count);
  }
  MOESAIC_HOST_DEVICE RowRange operator[](int64_t group) const {
    return {start(group), counts ? counts.index(group) : start(group + 1) - start(group)};
  }
};

// The scales of a matrix of e4m3 codes. Each covers kWeightBlock columns: of one row of an input, or of
// kWeightBlock rows of a weight.
struct Scales {
  Rows rows;
  int64_t stride = 0;  // along a row, in floats
  bool per_block = false;

  MOESAIC_HOST_DEVICE const float* at(int64_t row, int64_t column) const {
    return rows.at<float>(per_block ? row / kWeightBlock : row) + column / kWeightBlock * stride;
  }
};

// A matrix whose rows have unit stride. With `picks`, as a dispatch plan has them, row r is the token of pick
// picks[r], so that the tokens need not be dispatched first.
struct RowMatrix {
  Rows rows;
  DType dtype;
  int64_t width;
  Scales scales = {};
  const int32_t* picks = nullptr;
  int top_k = 1;

  MOESAIC_HOST_DEVICE int64_t source(int64_t index) const {
    return picks != nullptr ? picks[index] / top_k : index;
  }
  MOESAIC_HOST_DEVICE const char* row(int64_t index) const { return rows.at(source(index)); }
  MOESAIC_HOST_DEVICE const float* scale(int64_t index, int64_t column) const {
    return scales.at(source(index), column);
  }
};

// A weight [groups, n, k] in which k or n has unit stride. The strides are in bytes. Codes are stored
// K-major, so only `transposed` makes them anything else.
struct WeightMatrix {
  const char* data;
  DType dtype;
  int64_t n;
  int64_t k;
  bool k_major;
  int64_t stride;  // of the other of the two
  int64_t group_stride;
  Scales scales = {};  // of the first group
  int64_t scales_group_stride = 0;

  WeightMatrix transposed() const {
    return {data, dtype, k, n, !k_major, stride, group_stride, scales, scales_group_stride};
  }
  // One group's matrix, as it lies in memory.
  MOESAIC_HOST_DEVICE RowMatrix operator[](int64_t group) const {
    RowMatrix matrix{{.data = data + group * group_stride, .stride = stride}, dtype, k_major ? k : n, scales};
    matrix.scales.rows.data += group * scales_group_stride;
    return matrix;
  }
};

struct Result {
  void* data;  // row-major; null if it is not wanted
  DType dtype;
};

// SwiGLU on the results of a product, before they leave the chip. All matrices are dense and aligned, with
// the dtype of the product and a row for each of its rows.
struct FusedSwiglu {
  // Forward, the product gives the gates and their partners. Backward, it gives the gradient of the
  // activation before its weight, and `y` is only scratch.
  enum class Mode : uint8_t { None, Forward, Backward };
  static constexpr int kDotColumns = 128;

  Mode mode = Mode::None;
  float limit = kInfinity;
  void* activated = nullptr;  // optional; backward, it is weighted
  // Forward and optional: the activation as `quantize` gives it in groups of kWeightBlock, with these
  // options.
  uint8_t* codes = nullptr;
  float* scales = nullptr;
  bool pow2 = false;
  float eps = 0;
  // Backward.
  const void* hidden = nullptr;
  const float* weights = nullptr;
  void* grad_hidden = nullptr;
  float* dots = nullptr;  // optional: the weights' gradients, as a row of terms for every kDotColumns columns
};

// wgmma reads codes only along their rows. So the gradient of many rows is faster if the weight is first
// dequantized into this scratch memory, some groups at a time.
struct WidenedWeight {
  void* data = nullptr;
  int64_t groups = 0;
};

// y = x weight^T + bias, group by group. With offsets, the rows between the groups become zero. The gradient
// of x is the same product with the weight transposed.
struct GemmProblem {
  RowGroups groups;
  RowMatrix x;
  WeightMatrix weight;
  Result y;
  TileMemory memory;
  Values bias = {};           // a row for each group
  bool fills_unowned = true;  // false if nobody reads the rows between the groups
  FusedSwiglu swiglu = {};
  WidenedWeight widened = {};

  // The product of as many groups from `first` on as `widened` has room for.
  GemmProblem part_from(int64_t first) const;
  GemmProblem with_widened_weight() const;
  // Whether its kernel can apply SwiGLU, for an activation of that width. On CUDA, any product of 16 bits
  // with a width that is a multiple of 8 can take the gradient.
  bool can_fuse_swiglu(const Context& context, int64_t width) const;
  // Whether a kernel that can apply SwiGLU can also quantize the activation.
  bool can_fuse_quantization() const;

  template <Backend>
  void run(const Context& context) const;
};

// The sums over each group's rows: grad_y^T x, and grad_y alone for the bias.
struct WgradProblem {
  RowGroups groups;
  RowMatrix grad_y;
  RowMatrix x;
  Result grad_weight;
  TileMemory memory;
  float* grad_bias = nullptr;

  template <Backend>
  void run(const Context& context) const;
};

}  // namespace moesaic

#include "ops/gemm/product.h"

#include "ops/gemm/cuda_plan.h"

namespace moesaic {
namespace gpu {
namespace {

Factor factor_of(const RowMatrix& matrix, bool k_major) {
  return {matrix, k_major, matrix.rows.aligned() && matrix.width * size_of(matrix.dtype) % 16 == 0};
}

Factor factor_of(const WeightMatrix& weight) {
  Factor factor = factor_of(weight[0], weight.k_major);
  factor.aligned &= weight.group_stride % 16 == 0;
  factor.group_stride = weight.group_stride;
  factor.scales_group_stride = weight.scales_group_stride;
  return factor;
}

UncheckedGroups unchecked(const RowGroups& groups) { return {groups, groups.rows / groups.count}; }

}  // namespace

Product product_of(const GemmProblem& problem) {
  return {.groups = unchecked(problem.groups),
          .sums_rows = false,
          .m = static_cast<int>(problem.weight.n),
          .fixed = static_cast<int>(problem.weight.k),
          .a = factor_of(problem.weight),
          .b = factor_of(problem.x, true),
          .out = problem.y,
          .next_tile = problem.memory.next_tile,
          .bias = problem.bias,
          .swiglu = problem.swiglu};
}

Product product_of(const WgradProblem& problem) {
  return {.groups = unchecked(problem.groups),
          .sums_rows = true,
          .m = static_cast<int>(problem.x.width),
          .fixed = static_cast<int>(problem.grad_y.width),
          .a = factor_of(problem.x, false),
          .b = factor_of(problem.grad_y, false),
          .out = problem.grad_weight,
          .next_tile = problem.memory.next_tile};
}

}  // namespace gpu

GemmProblem GemmProblem::part_from(int64_t first) const {
  GemmProblem part = *this;
  part.groups.count = smaller(widened.groups, groups.count - first);
  for (Values* values : {&part.groups.offsets, &part.groups.counts}) {
    if (*values) values->rows.data = values->rows.at(first);
  }
  part.weight.data += first * weight.group_stride;
  part.weight.scales.rows.data += first * weight.scales_group_stride;
  return part;
}

GemmProblem GemmProblem::with_widened_weight() const {
  GemmProblem plain = *this;
  const int64_t stride = weight.n * size_of(x.dtype);
  plain.weight = {
      static_cast<const char*>(widened.data), x.dtype, weight.n, weight.k, false, stride, weight.k * stride};
  plain.widened = {};
  return plain;
}

bool GemmProblem::can_fuse_swiglu(const Context& context, int64_t width) const {
  if (context.device.kind != Device::Kind::Cuda) return false;
  // A slice of codes must lie within one block of scales.
  const int multiple = weight.dtype == DType::Float8E4M3 ? gpu::kSliceRows : 8;
  return width % multiple == 0 && y.dtype != DType::Float32 &&
         gpu::runs_on_wgmma(gpu::product_of(*this), gpu::device_info(context));
}

bool GemmProblem::can_fuse_quantization() const { return gpu::can_quantize_results(gpu::product_of(*this)); }

}  // namespace moesaic

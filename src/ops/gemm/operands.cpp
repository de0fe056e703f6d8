#include "ops/gemm/operands.h"

namespace moesaic {
namespace {

void check_quantized(Call& call, const Weight& weight, const WeightNames& names) {
  const Dims& shape = weight.values.shape;
  call.require(weight.values.dtype == DType::Float8E4M3, names.codes, " must be float8_e4m3fn, got ",
               weight.values.dtype);
  call.require(shape[-1] % kWeightBlock == 0, names.codes, " must have a last size that is a multiple of ",
               kWeightBlock, ", got shape ", shape);
  call.check(
      *weight.scales, names.scales, DType::Float32,
      shape.without_last(2).followed_by({ceil_div(shape[-2], kWeightBlock), shape[-1] / kWeightBlock}));
  if (weight.master) call.check(*weight.master, names.master, Accepts::Floating, shape);
}

int64_t group_stride(const View& view) {
  return view.shape.rank() == 3 ? view.strides[0] * size_of(view.dtype) : 0;
}

}  // namespace

void check_weight(Call& call, const Weight& weight, const WeightNames& names, int rank, const char* shape) {
  const View& values = weight.values;
  call.require(weight.scales || values.dtype != DType::Float8E4M3, names.whole,
               " must come with its scales, as a QuantizedWeight, got float8_e4m3fn codes alone");
  call.check(values, weight.scales ? names.codes : names.whole,
             weight.scales ? Accepts::Anything : Accepts::Floating);
  call.require(values.shape.rank() == rank, names.whole, " must have shape ", shape, ", got ", values.shape);
  call.require(rank == 2 || (values.shape[0] >= 1 && values.shape[0] <= kMaxExperts), names.whole,
               " must have from 1 to ", kMaxExperts, " experts, got shape ", values.shape);
  if (weight.scales) check_quantized(call, weight, names);
}

Result weight_gradient(Call& call, const Output& gradient, const char* name, const Weight& weight) {
  if (!gradient) return {nullptr, DType::Float32};
  call.require(!weight.scales || weight.master, name, " needs the master of a quantized weight, got none");
  const DType dtype = weight.scales ? weight.master->dtype : weight.values.dtype;
  return {call.output(gradient, name, dtype, weight.values.shape), dtype};
}

RowMatrix row_matrix(Call& call, const View& view) { return {call.rows(view), view.dtype, view.shape[-1]}; }

RowMatrix row_matrix(Call& call, const QuantizedRows& rows) {
  const View scales = is_addressable(rows.scales, 1) ? rows.scales : call.readable(rows.scales);
  RowMatrix matrix = row_matrix(call, rows.codes);
  matrix.scales = {rows_of(scales), scales.strides[-1]};
  return matrix;
}

WeightMatrix weight_matrix(Call& call, const Weight& weight) {
  const View& view = weight.values;
  const auto is_contiguous = [&](int axis) { return view.shape[axis] <= 1 || view.strides[axis] == 1; };
  const bool k_major = weight.scales || is_contiguous(-1) || !is_contiguous(-2);
  const View read = k_major ? call.readable(view) : view;
  WeightMatrix matrix{.data = static_cast<const char*>(read.data),
                      .dtype = view.dtype,
                      .n = view.shape[-2],
                      .k = view.shape[-1],
                      .k_major = k_major,
                      .stride = read.strides[k_major ? -2 : -1] * size_of(view.dtype),
                      .group_stride = group_stride(read)};
  if (const auto& scales = weight.scales) {
    const Rows rows{.data = static_cast<const char*>(scales->data),
                    .stride = scales->strides[-2] * size_of(scales->dtype)};
    matrix.scales = {rows, scales->strides[-1], true};
    matrix.scales_group_stride = group_stride(*scales);
  }
  return matrix;
}

TileMemory tile_memory(Call& call, int64_t rows, int64_t n, int64_t k, bool backward) {
  // Among the three products of a backward pass, each size takes each role.
  TileMemory memory = backward ? TileMemory::fitting(larger(rows, n), larger(n, k), larger(rows, n))
                               : TileMemory::fitting(rows, n, k);
  memory.data = call.scratch<float>(memory.per_thread() * larger(call.context().threads, 1));
  return memory;
}

}  // namespace moesaic

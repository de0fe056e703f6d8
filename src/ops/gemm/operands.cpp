#include "ops/gemm/operands.h"

namespace moesaic {
namespace {

constexpr int64_t kMaxRows = INT32_MAX - 4095;
constexpr int64_t kMaxWidth = int64_t{1} << 28;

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
  return view.shape.rank() == 3 && view.shape[0] > 1 ? view.strides[0] * size_of(view.dtype) : 0;
}

// The CUDA kernels count rows, and the bytes of one, in 32 bits.
void check_sizes(const Call& call, int64_t rows, int64_t width) {
  call.require(rows <= kMaxRows && width <= kMaxWidth, "a matrix must have at most ", kMaxRows,
               " rows of at most ", kMaxWidth, " values, got ", rows, " of ", width);
}

// CUDA needs evenly spaced rows. Its fast kernels need them aligned and apart, and a gather reaches 32 GiB.
bool suits_cuda(const View& view) {
  constexpr int64_t kReach = int64_t{16} * INT32_MAX;
  if (!is_readable(view, 1, 1)) return false;
  const Rows rows = rows_of(view);
  const int64_t bytes = view.shape[-1] * size_of(view.dtype);
  const bool is_near =
      rows.stride <= INT32_MAX && view.shape.without_last().product() * rows.stride <= kReach;
  return rows.is_flat() && rows.stride >= bytes && is_near && (rows.aligned() || bytes % 16 != 0);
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

RowMatrix row_matrix(Call& call, const View& view) {
  check_sizes(call, view.shape.without_last().product(), view.shape[-1]);
  if (!call.on_cuda() || suits_cuda(view)) return {call.rows(view), view.dtype, view.shape[-1]};
  const Rows rows{.data = static_cast<const char*>(call.dense(view)),
                  .stride = view.shape[-1] * size_of(view.dtype)};
  return {rows, view.dtype, view.shape[-1]};
}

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
  check_sizes(call, 0, larger(view.shape[-2], view.shape[-1]));
  // Codes must reach wgmma whatever their place, or their bits would depend on it.
  const View read = k_major ? call.readable(view, 1, weight.scales && call.on_cuda() ? 16 : 1) : view;
  const int outer = k_major ? -2 : -1;
  WeightMatrix matrix{.data = static_cast<const char*>(read.data),
                      .dtype = view.dtype,
                      .n = view.shape[-2],
                      .k = view.shape[-1],
                      .k_major = k_major,
                      .stride = (view.shape[outer] > 1 ? read.strides[outer] : 0) * size_of(view.dtype),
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
  constexpr int64_t kFewRows = 128;
  if (call.on_cuda()) return {.next_tile = call.scratch<uint32_t>(backward || rows > kFewRows ? 1 : 0)};
  // Among the three products of a backward pass, each size takes each role.
  TileMemory memory = backward ? TileMemory::fitting(larger(rows, n), larger(n, k), larger(rows, n))
                               : TileMemory::fitting(rows, n, k);
  memory.data = call.scratch<float>(memory.per_thread() * larger(call.context().threads, 1));
  return memory;
}

void reserve_widened_weight(Call& call, GemmProblem& dgrad) {
  constexpr int64_t kMinRowsOfGroup = 64;
  constexpr int64_t kMaxBytes = int64_t{256} << 20;
  const int64_t bytes = dgrad.weight.n * dgrad.weight.k * 2;
  const bool is_narrow = dgrad.x.dtype != DType::Float32;
  if (!call.on_cuda() || dgrad.weight.dtype != DType::Float8E4M3 || !is_narrow || bytes == 0 ||
      dgrad.groups.rows < kMinRowsOfGroup * dgrad.groups.count)
    return;
  const int64_t parts = ceil_div(dgrad.groups.count, larger<int64_t>(kMaxBytes / bytes, 1));
  const int64_t groups = ceil_div(dgrad.groups.count, parts);
  dgrad.widened = {call.scratch<char>(groups * bytes), groups};
}

}  // namespace moesaic

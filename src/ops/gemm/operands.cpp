#include "ops/gemm/operands.h"

namespace moesaic {

RowMatrix row_matrix(Call& call, const View& view) { return {call.rows(view), view.dtype, view.shape[-1]}; }

Weight weight_of(Call& call, const View& view) {
  const auto is_contiguous = [&](int axis) { return view.shape[axis] <= 1 || view.strides[axis] == 1; };
  const bool k_major = is_contiguous(-1) || !is_contiguous(-2);
  const View read = k_major ? call.readable(view) : view;
  const int64_t bytes = size_of(view.dtype);
  return {.data = static_cast<const char*>(read.data),
          .dtype = view.dtype,
          .n = view.shape[-2],
          .k = view.shape[-1],
          .k_major = k_major,
          .stride = read.strides[k_major ? -2 : -1] * bytes,
          .group_stride = view.shape.rank() == 3 ? read.strides[0] * bytes : 0};
}

void check_expert_weight(Call& call, const View& view, const char* name, const char* shape) {
  call.check(view, name, Accepts::Floating);
  call.require(view.shape.rank() == 3, name, " must have shape ", shape, ", got ", view.shape);
  call.require(view.shape[0] >= 1 && view.shape[0] <= kMaxExperts, name, " must have from 1 to ", kMaxExperts,
               " experts, got shape ", view.shape);
}

TileMemory tile_memory(Call& call, int64_t rows, int64_t n, int64_t k, bool backward) {
  // Among the three products of a backward pass, each size takes each role.
  TileMemory memory = backward ? TileMemory::fitting(larger(rows, n), larger(n, k), larger(rows, n))
                               : TileMemory::fitting(rows, n, k);
  memory.data = call.scratch<float>(memory.per_thread() * larger(call.context().threads, 1));
  return memory;
}

}  // namespace moesaic

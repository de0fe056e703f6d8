#include "core/layout.h"

#include <limits>

namespace moesaic {
namespace {

// Dimensions merged wherever one stride continues another, innermost first. There is always at least one.
struct Levels {
  int count = 0;
  int64_t sizes[kMaxRank] = {1};
  int64_t strides[kMaxRank] = {};

  Levels(const View& view, int rank) {
    for (int axis = rank - 1; axis >= 0; --axis) {
      if (view.shape[axis] == 1) continue;
      if (count > 0 && view.strides[axis] == sizes[count - 1] * strides[count - 1]) {
        sizes[count - 1] *= view.shape[axis];
      } else {
        sizes[count] = view.shape[axis];
        strides[count++] = view.strides[axis];
      }
    }
    count = larger(count, 1);
  }
};

Dims squeezed(const Dims& shape) {
  int64_t sizes[kMaxRank];
  size_t rank = 0;
  for (int axis = 0; axis < shape.rank(); ++axis) {
    if (shape[axis] != 1) sizes[rank++] = shape[axis];
  }
  return {sizes, rank};
}

}  // namespace

bool has_strides(const View& view, const Dims& strides) {
  if (view.shape.product() == 0) return true;
  for (int axis = 0; axis < view.shape.rank(); ++axis) {
    if (view.shape[axis] > 1 && view.strides[axis] != strides[axis]) return false;
  }
  return true;
}

int64_t span_bytes(const View& view) {
  int64_t elements = 1;
  for (int axis = 0; axis < view.shape.rank(); ++axis) {
    if (view.shape[axis] == 0) return 0;
    elements += (view.shape[axis] - 1) * view.strides[axis];
  }
  return elements * size_of(view.dtype);
}

bool is_addressable(const View& view, int inner_rank) {
  const Dims leading = view.shape.without_last(inner_rank);
  const int levels = Levels(view, leading.rank()).count;
  return levels == 1 || (levels <= 3 && leading.product() <= std::numeric_limits<uint32_t>::max());
}

bool is_readable(const View& view, int inner_rank, int alignment) {
  if (view.shape.product() == 0) return true;
  if (inner_rank > 0 && view.shape[-1] > 1 && view.strides[-1] != 1) return false;
  if (!is_aligned(view.data, alignment)) return false;
  for (int axis = 0; axis < view.shape.rank() - 1; ++axis) {
    if (view.shape[axis] > 1 && (view.strides[axis] * size_of(view.dtype) & (alignment - 1)) != 0)
      return false;
  }
  return is_addressable(view, inner_rank);
}

Rows rows_of(const View& view, int inner_rank) {
  const Levels levels(view, view.shape.rank() - inner_rank);
  const int64_t bytes = size_of(view.dtype);
  Rows rows{.data = static_cast<const char*>(view.data), .stride = levels.strides[0] * bytes};
  if (levels.count > 1 && view.shape.product() > 0) {
    for (int i = 0; i < 2; ++i) {
      rows.inner_sizes[i] = static_cast<uint32_t>(levels.sizes[i]);
      rows.outer_strides[i] = levels.strides[i + 1] * bytes;
    }
  }
  return rows;
}

CopyProblem walk_of(const View& view) {
  const Levels levels(view, view.shape.rank());
  CopyProblem walk{.source = static_cast<const char*>(view.data),
                   .dtype = view.dtype,
                   .rank = levels.count,
                   .elements = view.shape.product()};
  for (int i = 0; i < levels.count; ++i) {
    walk.sizes[i] = levels.sizes[i];
    walk.strides[i] = levels.strides[i];
  }
  return walk;
}

std::optional<View> broadcast(const View& view, const Dims& shape) {
  const int rank = view.shape.rank();
  const bool is_scalar = view.shape.product() == 1;
  if (!is_scalar && rank != shape.rank() && !(rank == shape.rank() + 1 && view.shape[-1] == 1))
    return std::nullopt;
  View result{view.data, view.dtype, view.device, shape, shape};
  for (int axis = 0; axis < shape.rank(); ++axis) {
    const bool repeats = is_scalar || view.shape[axis] == 1;
    if (!repeats && view.shape[axis] != shape[axis]) return std::nullopt;
    result.strides[axis] = repeats ? 0 : view.strides[axis];
  }
  return result;
}

bool same_tokens(const Dims& a, const Dims& b) {
  if (a == b) return true;
  const Dims first = squeezed(a);
  const Dims second = squeezed(b);
  return a.product() == b.product() && (first.rank() <= 1 || second.rank() <= 1 || first == second);
}

}  // namespace moesaic

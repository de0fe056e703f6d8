#include "moesaic/core.h"

#include <algorithm>
#include <stdexcept>

namespace moesaic {

Dims::Dims(const std::int64_t* values, std::size_t count) : rank_(static_cast<int>(count)) {
  if (count > kMaxRank) {
    throw std::invalid_argument("a tensor may have at most " + std::to_string(kMaxRank) +
                                " dimensions, got " + std::to_string(count));
  }
  std::copy_n(values, count, values_);
}

std::int64_t Dims::product() const {
  std::int64_t product = 1;
  for (int axis = 0; axis < rank_; ++axis) product *= values_[axis];
  return product;
}

Dims Dims::followed_by(const Dims& more) const {
  std::int64_t joined[2 * kMaxRank];
  const std::int64_t* end = std::copy_n(more.values_, more.rank_, std::copy_n(values_, rank_, joined));
  return {joined, static_cast<std::size_t>(end - joined)};
}

bool Dims::operator==(const Dims& other) const {
  return std::equal(values_, values_ + rank_, other.values_, other.values_ + other.rank_);
}

View View::dense(const void* data, DType dtype, const Dims& shape, Device device) {
  View view{const_cast<void*>(data), dtype, device, shape, shape};
  std::int64_t stride = 1;
  for (int axis = shape.rank() - 1; axis >= 0; --axis) {
    view.strides[axis] = stride;
    stride *= std::max<std::int64_t>(shape[axis], 1);
  }
  return view;
}

Context Context::cuda(int index, void* stream) {
  Context context;
  context.device = Device::cuda(index);
  context.stream = stream;
  return context;
}

std::size_t workspace_bytes(Context context, const std::function<void(const Context&)>& calls) {
  std::size_t bytes = 0;
  context.workspace = {.measured = &bytes};
  calls(context);
  return bytes;
}

}  // namespace moesaic

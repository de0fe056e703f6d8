#include "core/footprint.h"

#include <cstdlib>

#include "core/formats.h"

namespace moesaic {

Footprint::Footprint(const View& view) : begin_(reinterpret_cast<int64_t>(view.data)), end_(begin_) {
  if (view.shape.product() == 0) return;
  end_ += size_of(view.dtype);
  int64_t outer_reach = 0;
  for (int axis = 0; axis < view.shape.rank(); ++axis) {
    const int64_t stride = view.strides[axis] * size_of(view.dtype);
    const int64_t reach = (view.shape[axis] - 1) * stride;
    (reach < 0 ? begin_ : end_) += reach;
    if (reach != 0 && std::abs(stride) > period_) {
      period_ = std::abs(stride);
      outer_reach = std::abs(reach);
    }
  }
  run_ = end_ - begin_ - outer_reach;
}

bool Footprint::overlaps(const Footprint& other) const {
  if (larger(begin_, other.begin_) >= smaller(end_, other.end_)) return false;
  return !has_gap_around(other) && !other.has_gap_around(*this);
}

bool Footprint::has_gap_around(const Footprint& other) const {
  if (period_ == 0 || other.begin_ < begin_) return false;
  const int64_t offset = (other.begin_ - begin_) % period_;
  const int64_t length = other.period_ == period_ ? other.run_ : other.end_ - other.begin_;
  return offset >= run_ && offset + length <= period_;
}

}  // namespace moesaic

// The shape of a hyper-connection call, and how its kernels address the streams.
#pragma once

#include "core/rows.h"

namespace moesaic {

inline constexpr int kMaxProjections = kMaxStreams * (kMaxStreams + 2);

struct MhcShape {
  DType dtype;
  int64_t tokens;
  int streams;
  int hidden;

  // If so, every row is aligned to 16 bytes too: the checks see to that.
  MOESAIC_HOST_DEVICE bool has_whole_vectors() const { return hidden % 8 == 0; }
  MOESAIC_HOST_DEVICE int64_t offset(int64_t token, int stream) const {
    return (token * streams + stream) * hidden;
  }
};

// A tensor [..., n, H].
struct Streams {
  Rows rows;
  int64_t stride;  // between streams, in elements; 0 for an expanded embedding

  template <class T>
  MOESAIC_HOST_DEVICE const T* at(int64_t token, int stream) const {
    return rows.at<T>(token) + stream * stride;
  }
  static Streams dense(const void* data, const MhcShape& shape) {
    return {{static_cast<const char*>(data), shape.offset(1, 0) * size_of(shape.dtype)}, shape.hidden};
  }
};

}  // namespace moesaic

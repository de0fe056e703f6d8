// The gather behind inputs that a kernel cannot read in place.
#pragma once

#include "core/backend.h"
#include "core/formats.h"

namespace moesaic {

struct CopyTask {
  const char* source;
  char* destination;  // row-major
  DType dtype;
  bool widen;  // to float32
  int rank;
  int64_t elements;
  int64_t sizes[kMaxRank];    // innermost first
  int64_t strides[kMaxRank];  // in elements

  MOESAIC_SHARED int64_t source_offset(int64_t element) const {
    int64_t offset = 0;
    for (int axis = 0; axis < rank - 1; ++axis) {
      offset += element % sizes[axis] * strides[axis];
      element /= sizes[axis];
    }
    return offset + element * strides[rank - 1];
  }

  MOESAIC_SHARED void copy(int64_t to, int64_t from) const {
    const int bytes = size_of(dtype);
    if (widen) {
      reinterpret_cast<float*>(destination)[to] = load_float(source, dtype, from);
    } else if (bytes == 2) {
      reinterpret_cast<uint16_t*>(destination)[to] = reinterpret_cast<const uint16_t*>(source)[from];
    } else if (bytes == 4) {
      reinterpret_cast<uint32_t*>(destination)[to] = reinterpret_cast<const uint32_t*>(source)[from];
    } else {
      for (int i = 0; i < bytes; ++i) destination[to * bytes + i] = source[from * bytes + i];
    }
  }

  template <Backend>
  void run(const Context& context) const;
};

}  // namespace moesaic

// The gather behind inputs that a kernel cannot read in place.
#pragma once

#include "core/backend.h"
#include "core/rows.h"

namespace moesaic {

struct CopyProblem {
  const char* source;
  char* destination;  // row-major
  DType dtype;
  DType destination_dtype;  // `dtype`, or else float32 or int64
  int rank;
  int64_t elements;
  int64_t sizes[kMaxRank];    // innermost first
  int64_t strides[kMaxRank];  // in elements

  MOESAIC_HOST_DEVICE int64_t source_offset(int64_t element) const {
    int64_t offset = 0;
    for (int axis = 0; axis < rank - 1; ++axis) {
      offset += element % sizes[axis] * strides[axis];
      element /= sizes[axis];
    }
    return offset + element * strides[rank - 1];
  }

  MOESAIC_HOST_DEVICE void copy(int64_t to, int64_t from) const {
    const int bytes = size_of(dtype);
    if (destination_dtype == DType::Float32 && dtype != DType::Float32) {
      reinterpret_cast<float*>(destination)[to] = load_float(source, dtype, from);
    } else if (destination_dtype != dtype) {
      reinterpret_cast<int64_t*>(destination)[to] = load_number<int64_t>(source + from * bytes, dtype);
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

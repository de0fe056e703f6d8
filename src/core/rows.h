// How kernels address the rows of a strided tensor.
#pragma once

#include "core/formats.h"

namespace moesaic {

struct RowRange {
  int64_t first;
  int64_t count;
};

// The leading dimensions of a view, merged into at most three levels, so that a slice such as
// logits[:, :-1] is read in place. Strides are in bytes.
struct Rows {
  const char* data = nullptr;
  int64_t stride = 0;
  int64_t outer_strides[2] = {};
  uint32_t inner_sizes[2] = {};  // zero when one level is enough

  template <class T = char>
  MOESAIC_HOST_DEVICE const T* at(int64_t row) const {
    return reinterpret_cast<const T*>(data + (is_flat() ? row * stride : nested_offset(row)));
  }
  MOESAIC_HOST_DEVICE bool is_flat() const { return inner_sizes[0] == 0; }
  MOESAIC_HOST_DEVICE explicit operator bool() const { return data != nullptr; }
  bool aligned(int64_t bytes = 16) const {
    return ((reinterpret_cast<int64_t>(data) | stride | outer_strides[0] | outer_strides[1]) & (bytes - 1)) ==
           0;
  }

 private:
  MOESAIC_HOST_DEVICE int64_t nested_offset(int64_t row) const {
    const uint32_t middle = static_cast<uint32_t>(row) / inner_sizes[0];
    const uint32_t outer = middle / inner_sizes[1];
    return (static_cast<uint32_t>(row) - middle * inner_sizes[0]) * stride +
           (middle - outer * inner_sizes[1]) * outer_strides[0] + outer * outer_strides[1];
  }
};

inline bool is_aligned(const void* pointer, int64_t bytes = 16) {
  return (reinterpret_cast<int64_t>(pointer) & (bytes - 1)) == 0;
}

MOESAIC_HOST_DEVICE int64_t load_index(const void* data, DType dtype, int64_t index = 0) {
  return dtype == DType::Int32 ? static_cast<const int32_t*>(data)[index]
                               : static_cast<const int64_t*>(data)[index];
}

// Any real dtype, converted to `Number`.
template <class Number>
MOESAIC_HOST_DEVICE Number load_number(const void* data, DType dtype) {
  switch (dtype) {
    case DType::Int32:
    case DType::Int64:
      return static_cast<Number>(load_index(data, dtype));
    case DType::Bool:
    case DType::UInt8:
      return *static_cast<const uint8_t*>(data);
    case DType::Int8:
      return *static_cast<const int8_t*>(data);
    case DType::Int16:
      return *static_cast<const int16_t*>(data);
    case DType::UInt16:
      return *static_cast<const uint16_t*>(data);
    case DType::UInt32:
      return static_cast<Number>(*static_cast<const uint32_t*>(data));
    case DType::Float64:
      return static_cast<Number>(*static_cast<const double*>(data));
    default:
      return static_cast<Number>(load_float(data, dtype, 0));
  }
}

// An additive mask, whose padding is negative, must not pass for one of weights.
template <class Number>
MOESAIC_HOST_DEVICE bool is_mask_weight(Number weight) {
  return weight >= 0 && weight < kInfinity;
}

// One number per row, such as a mask or a count, in whatever dtype the caller had it.
struct Values {
  Rows rows;
  DType dtype = DType::Float32;

  MOESAIC_HOST_DEVICE explicit operator bool() const { return static_cast<bool>(rows); }
  MOESAIC_HOST_DEVICE int64_t index(int64_t row) const { return load_index(rows.at(row), dtype); }
  // `absent` stands for every row when no tensor was given.
  template <class Number>
  MOESAIC_HOST_DEVICE Number number_or(int64_t row, Number absent) const {
    return rows ? load_number<Number>(rows.at(row), dtype) : absent;
  }
};

// A PerToken option, as kernels read it.
struct Setting {
  Values values;
  double scalar;
  bool per_token;  // also when there are no tokens, and so no values

  MOESAIC_HOST_DEVICE double at(int64_t token) const { return values.number_or(token, scalar); }
};

}  // namespace moesaic

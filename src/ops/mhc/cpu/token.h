// What the CPU's forward and backward passes share.
#pragma once

#include "cpu/parallel.h"
#include "ops/mhc/problem.h"

namespace moesaic::cpu {
inline namespace MOESAIC_ISA {

// Calls `body(element type, stream count)`, with four streams known at compile time.
template <class Body>
void with_mhc_types(const MhcShape& shape, const Body& body) {
  with_float_type(shape.dtype, [&](auto type) {
    shape.streams == 4 ? body(type, StreamCount<4>{4}) : body(type, StreamCount<0>{shape.streams});
  });
}

// The weighted sum of a token's streams at one vector of columns.
template <class T, int N>
MOESAIC_HOST_DEVICE Floats collapse(const T* first, int64_t stride, StreamCount<N> n, const float* weights,
                                    int count) {
  Floats sum{};
  for (int i = 0; i < n(); ++i) sum = fma(splat(weights[i]), load(first + i * stride, count), sum);
  return sum;
}

}  // namespace MOESAIC_ISA
}  // namespace moesaic::cpu

// The arguments of the RoPE kernels, and their formula.
#pragma once

#include "core/backend.h"
#include "core/rows.h"

namespace moesaic {

// Elements i and i + D / 2 of a head, or of a token's cosines or sines.
template <class Number>
struct RopePair {
  Number low;
  Number high;
};

// The backward pass is the transposed rotation.
template <class Pair>
MOESAIC_HOST_DEVICE Pair rotated(Pair x, Pair cos, Pair sin, bool is_backward) {
  if (is_backward) sin = {-sin.high, -sin.low};
  return {x.low * cos.low - x.high * sin.low, x.high * cos.high + x.low * sin.high};
}

struct RopeProblem {
  // Of q or of k. A row is one head of one token.
  struct Heads {
    Rows x;
    void* y;
    int64_t count;
  };

  Heads q;
  Heads k;
  Rows cos;
  Rows sin;
  DType dtype;
  DType table_dtype;
  int64_t tokens;
  int64_t half;  // of a head's width
  bool is_backward;

  template <Backend>
  void run(const Context& context) const;
};

}  // namespace moesaic

// The attention of `patch(mode="exact")`. It is not part of the API, and runs only on the CPU.
#pragma once

#include "moesaic/core.h"

namespace moesaic {

// softmax(scale * q k^T) v, in which each query sees the keys from spans[b, i, 0] up to spans[b, i, 1]. A
// query's bits depend on those keys and values alone, and an empty span gives zeros.
//
// q is [B, heads, queries, D], k is [B, key heads, keys, D], v is [B, key heads, keys, Dv], and y is
// [B, queries, heads, Dv]. `log_sums`, float32 [B, queries, heads], is the softmax's log-sum-exp.
void attention(const Context& context, const View& q, const View& k, const View& v, const View& spans,
               double scale, const Output& y, const Output& log_sums);

}  // namespace moesaic

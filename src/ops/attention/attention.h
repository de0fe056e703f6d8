// The attention and the RoPE of `patch(mode="exact")`. They are not part of the API.
#pragma once

#include "moesaic/core.h"

namespace moesaic {

// softmax(scale * q k^T) v, in which each query sees the keys from spans[b, i, 0] up to spans[b, i, 1]. A
// query's bits depend on those keys and values alone, and an empty span gives zeros.
//
// q is [B, heads, queries, D], k is [B, key heads, keys, D], v is [B, key heads, keys, Dv], and y is
// [B, queries, heads, Dv]. `log_sums`, float32 [B, queries, heads], is the softmax's log-sum-exp.
// It runs only on the CPU: on CUDA, exact mode calls PyTorch's FlashAttention.
void attention(const Context& context, const View& q, const View& k, const View& v, const View& spans,
               double scale, const Output& y, const Output& log_sums);

// x * cos + rotate_half(x) * sin for q and k, [B, tokens, heads, D], in fp32 with one rounding. `cos` and
// `sin` are [B, tokens, D], in q's dtype or float32.
void rope(const Context& context, const View& q, const View& k, const View& cos, const View& sin,
          const Output& rotated_q, const Output& rotated_k);
void rope_backward(const Context& context, const View& grad_rotated_q, const View& grad_rotated_k,
                   const View& cos, const View& sin, const Output& grad_q, const Output& grad_k);

}  // namespace moesaic

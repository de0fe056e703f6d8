// What the shape and strides of a view allow a kernel to do with it.
#pragma once

#include "core/copy.h"
#include "core/rows.h"

namespace moesaic {

// The view's shape with another last size.
inline Dims with_width(const View& x, int64_t width) { return x.shape.without_last().followed_by({width}); }

// Strides of dimensions of size 1 do not count.
bool has_strides(const View& view, const Dims& strides);

// The bytes from the first element to the end of the last, for strides of 0 or more.
int64_t span_bytes(const View& view);

// Whether `rows_of` can address the view's leading dimensions, which are all but the last `inner_rank`.
bool is_addressable(const View& view, int inner_rank);

// Whether it is addressable, has unit stride in its last dimension, and has rows aligned to `alignment`
// bytes.
bool is_readable(const View& view, int inner_rank, int alignment);

Rows rows_of(const View& view, int inner_rank = 1);

// A copy without a destination. Its `source_offset` visits the view's elements in row-major order.
CopyProblem walk_of(const View& view);

// The view repeated along its dimensions of size 1, or everywhere if it has no dimensions. Unlike in NumPy,
// no dimensions are added at the front, where [batch] would be taken for [length]. A last dimension of size 1
// beyond `shape` is dropped.
std::optional<View> broadcast(const View& view, const Dims& shape);

// Whether two shapes number the same tokens in the same order: they are equal but for dimensions of size 1,
// or one is the other flattened.
bool same_tokens(const Dims& a, const Dims& b);

}  // namespace moesaic

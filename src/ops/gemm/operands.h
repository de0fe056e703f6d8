// From checked views to the operands of a product.
#pragma once

#include "core/call.h"
#include "ops/gemm/problem.h"

namespace moesaic {

RowMatrix row_matrix(Call& call, const View& view);

// From [N, K] or [E, N, K]. It is copied only if neither N nor K has unit stride.
Weight weight_of(Call& call, const View& view);

// That a weight has three dimensions, and a number of experts within the limit.
void check_expert_weight(Call& call, const View& view, const char* name, const char* shape);

// Scratch memory for products of that many rows with weights up to [n, k] and, if `backward`, for their
// gradients.
TileMemory tile_memory(Call& call, int64_t rows, int64_t n, int64_t k, bool backward);

}  // namespace moesaic

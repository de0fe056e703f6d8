// From checked views to the operands of a product.
#pragma once

#include "core/call.h"
#include "moesaic/gemm.h"
#include "ops/gemm/problem.h"

namespace moesaic {

// What errors call a weight and its parts.
struct WeightNames {
  const char* whole;
  const char* codes;
  const char* scales;
  const char* master;
};

// That a weight has the `rank` that `shape` spells out, that its parts fit each other, and that with three
// dimensions its number of experts is within the limit.
void check_weight(Call& call, const Weight& weight, const WeightNames& names, int rank, const char* shape);

// The dtype of the product of such an input with the weight.
inline DType product_dtype(DType input, const Weight& weight) {
  return weight.scales ? input : promoted(input, weight.values.dtype);
}

// The memory for a weight's gradient, if it is wanted.
Result weight_gradient(Call& call, const Output& gradient, const char* name, const Weight& weight);

RowMatrix row_matrix(Call& call, const View& view);
RowMatrix row_matrix(Call& call, const QuantizedRows& rows);

// From [N, K] or [E, N, K]. It is copied only if neither N nor K has unit stride, and codes if K has not.
WeightMatrix weight_matrix(Call& call, const Weight& weight);

// Scratch memory for products of that many rows with weights up to [n, k] and, if `backward`, for their
// gradients.
TileMemory tile_memory(Call& call, int64_t rows, int64_t n, int64_t k, bool backward);

// Takes scratch memory for the weight of an input's gradient, if that pays.
void reserve_widened_weight(Call& call, GemmProblem& dgrad);

}  // namespace moesaic

#pragma once

#include "ops/gemm/cuda_plan.h"

namespace moesaic::gpu {

// Each kernel lets the next one start only after its own PDL wait, on which RowGroups::settled relies.
template <DType kDType>
void launch_wgmma(const Context& context, const Product& product, const ProductPlan& plan);
void launch_mma(const Context& context, const Product& product, const ProductPlan& plan);
void launch_fp32(const Context& context, const Product& product, const ProductPlan& plan);

// What FusedSwiglu asks for in the backward pass, from the product's result.
void launch_swiglu_backward(const Context& context, const Product& product);

// Writes the N-major codes a as dense matrices of b's dtype.
void widen_weight(const Context& context, const Product& product, void* to);

// Zeroes the rows of the result that lie between the groups, and turns what a bad group touches into NaN.
void fill_unowned_rows(const Context& context, const Product& product);

// The sums of each group's rows of b, for a product that sums over rows.
void launch_bias_gradient(const Context& context, const Product& product, float* grad_bias);

}  // namespace moesaic::gpu

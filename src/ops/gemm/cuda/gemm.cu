// The kernels of the matrix products, as the plan chose them.
#include "ops/gemm/cuda/launchers.h"

namespace moesaic {
namespace {

using namespace gpu;

void multiply(const Context& context, const Product& product) {
  const ProductPlan plan = plan_product(product, device_info(context));
#ifdef MOESAIC_WITH_SM90
  if (plan.kernel == ProductPlan::Kernel::Wgmma) {
    if (plan.dtype == DType::BFloat16) return launch_wgmma<DType::BFloat16>(context, product, plan);
    if (plan.dtype == DType::Float16) return launch_wgmma<DType::Float16>(context, product, plan);
    return launch_wgmma<DType::Float8E4M3>(context, product, plan);
  }
#endif
  plan.kernel == ProductPlan::Kernel::Mma ? launch_mma(context, product, plan)
                                          : launch_fp32(context, product, plan);
  if (product.swiglu.mode == FusedSwiglu::Mode::Backward) launch_swiglu_backward(context, product);
}

}  // namespace

template <>
void GemmProblem::run<Backend::Cuda>(const Context& context) const {
  if ((y.data == nullptr && swiglu.mode == FusedSwiglu::Mode::None) || weight.n == 0 || groups.rows == 0)
    return;
  const Product product = product_of(*this);
  if (widened.groups == 0) multiply(context, product);
  for (int64_t first = 0; widened.groups > 0 && first < groups.count; first += widened.groups) {
    const GemmProblem part = part_from(first);
    widen_weight(context, product_of(part), widened.data);
    multiply(context, product_of(part.with_widened_weight()));
  }
  if ((groups.offsets || groups.counts) && fills_unowned) fill_unowned_rows(context, product);
}

template <>
void WgradProblem::run<Backend::Cuda>(const Context& context) const {
  if (grad_y.width == 0) return;
  Product product = product_of(*this);
  if (grad_weight.data != nullptr && x.width > 0) {
    multiply(context, product);
    if (groups.offsets && !groups.from_plan) fill_unowned_rows(context, product);
  }
  if (grad_bias != nullptr) launch_bias_gradient(context, product, grad_bias);
}

}  // namespace moesaic

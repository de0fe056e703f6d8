// The kernels of mhc_pre, mhc_post_pre, mhc_head and mhc_coefficients, as the plan chose them.
#include "ops/mhc/cuda/launchers.h"

namespace moesaic {

template <>
void MhcPreProblem::run<Backend::Cuda>(const Context& context) const {
#ifdef MOESAIC_WITH_SM90
  if (plan.kernel == MhcForwardPlan::Kernel::SinglePass) return gpu::launch_single_pass(context, *this);
#endif
  if (plan.kernel == MhcForwardPlan::Kernel::Mma) {
    gpu::launch_mma_projection(context, *this);
  } else {
    if (mixes) update.run<Backend::Cuda>(context);
    gpu::launch_tf32_projection(context, *this);
  }
  gpu::launch_collapse(context, *this);
}

}  // namespace moesaic

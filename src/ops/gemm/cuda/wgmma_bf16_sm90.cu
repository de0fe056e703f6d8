#include "ops/gemm/cuda/wgmma_kernel.cuh"

namespace moesaic::gpu {

template void launch_wgmma<DType::BFloat16>(const Context&, const Product&, const ProductPlan&);

}  // namespace moesaic::gpu

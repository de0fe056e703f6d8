#include "ops/gemm/cuda/wgmma_kernel.cuh"

namespace moesaic::gpu {

template void launch_wgmma<DType::Float8E4M3>(const Context&, const Product&, const ProductPlan&);

}  // namespace moesaic::gpu

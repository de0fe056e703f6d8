#include "ops/gemm/cuda/wgmma_kernel.cuh"

namespace moesaic::gpu {

template void launch_wgmma<DType::Float16>(const Context&, const Product&, const ProductPlan&);

}  // namespace moesaic::gpu

// SwiGLU's gradient after a product whose kernel cannot fuse it. It shares the code of the wgmma kernel's
// epilogue, so the weights' gradients are summed in the same order whichever kernel multiplied. Eight threads
// take a row of a tile.
#include "cuda/runtime/launch.cuh"
#include "ops/gemm/cuda/launchers.h"
#include "ops/gemm/cuda/swiglu_rows.cuh"

namespace moesaic::gpu {
namespace {

constexpr int kThreads = 128;
constexpr int kTileRows = 128;

template <class T>
__global__ void __launch_bounds__(kThreads)
    swiglu_backward_kernel(const __grid_constant__ Product product, const __grid_constant__ Tiling tiling) {
  const int vector = threadIdx.x % 8 * 8;
  for_each_tile(product, tiling, [&](const Tile& tile) {
    DifferentiatedRows<T> rows(product, tile, tile.m, vector, threadIdx.x / 8);
    rows.start();
    for (int first = 0; first < tile.n.count; first += 16) {
      const int n = first + threadIdx.x / 8;
      rows(static_cast<const T*>(product.out.data) + int64_t{tile.n.first + n} * product.m + tile.m + vector,
           n);
    }
  });
}

}  // namespace

void launch_swiglu_backward(const Context& context, const Product& product) {
  constexpr int kColumns = FusedSwiglu::kDotColumns;
  const Tiling tiling{kColumns, static_cast<int>(ceil_div(product.m, kColumns)), kTileRows, 16};
  const Launch shape{smaller<int64_t>(max_tiles(product, tiling), 32 * device_info(context).multiprocessors),
                     kThreads};
  launch(
      context,
      product.out.dtype == DType::BFloat16 ? swiglu_backward_kernel<BFloat16> : swiglu_backward_kernel<Half>,
      shape, product, tiling);
}

}  // namespace moesaic::gpu

// Dequantizes the matrices of a weight, for the gradient of its input. A thread takes 16 codes of a row.
// Groups without rows are left out.
#include "cuda/divisor.cuh"
#include "cuda/runtime/launch.cuh"
#include "ops/gemm/cuda/elements.cuh"
#include "ops/gemm/cuda/launchers.h"

namespace moesaic::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kVector = 16;

template <class T>
__global__ void __launch_bounds__(kThreads)
    widen_kernel(const __grid_constant__ Product product, const Divisor vectors_per_row,
                 const Divisor rows_per_group, T* to) {
  pdl_trigger_and_wait();
  const int64_t all_rows = vectors_per_row.quotient(global_thread());
  const int group = static_cast<int>(rows_per_group.quotient(all_rows));
  if (group >= product.group_count() || product.groups[group].count <= 0) return;
  const int row = static_cast<int>(all_rows - group * rows_per_group.value);
  const int column = static_cast<int>(global_thread() - all_rows * vectors_per_row.value) * kVector;
  const auto codes =
      Vector<uint8_t, kVector>::load(reinterpret_cast<const uint8_t*>(product.a.row(group, row)) + column);
  widen_codes<T>(codes, *product.a.scale(group, row, column)).store(to + global_thread() * kVector);
}

}  // namespace

void widen_weight(const Context& context, const Product& product, void* to) {
  const Divisor vectors_per_row(product.m / kVector);
  const Launch shape{ceil_div(vectors_per_row.value * product.fixed * product.group_count(), kThreads),
                     kThreads};
  const auto launch_as = [&]<class T>(T) {
    launch(context, widen_kernel<T>, shape, product, vectors_per_row, Divisor(product.fixed),
           static_cast<T*>(to));
  };
  product.b.matrix.dtype == DType::BFloat16 ? launch_as(BFloat16{}) : launch_as(Half{});
}

}  // namespace moesaic::gpu

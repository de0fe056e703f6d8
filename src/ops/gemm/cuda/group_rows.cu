// The two passes over the groups' rows that multiply nothing: the fill of rows without an owner, and the
// gradient of the bias. Bad offsets leave no row with a sure owner, so they spoil the whole result.
#include "cuda/runtime/launch.cuh"
#include "ops/gemm/cuda/launchers.h"
#include "shared/cuda/fill_rows.cuh"

namespace moesaic::gpu {
namespace {

constexpr int kFillThreads = 256;

__device__ bool any_group_is_bad(const Product& product) {
  bool bad = false;
  for (int group = threadIdx.x; group < product.group_count(); group += blockDim.x)
    bad |= product.groups[group].count < 0;
  return __syncthreads_or(bad);
}

__device__ bool is_owned(const Product& product, int row) {
  int group = 0;
  for (int step = 1 << (31 - __clz(product.group_count())); step > 0; step /= 2) {
    if (group + step < product.group_count() && product.groups.start(group + step) <= row) group += step;
  }
  const Span rows = product.groups[group];
  return row >= rows.first && row < rows.first + rows.count;
}

__device__ int filler_of(const Product& product, int64_t row, bool any_bad) {
  if (!product.groups.given.offsets)
    return product.groups[static_cast<uint32_t>(row) / static_cast<uint32_t>(product.groups.share)].count < 0
               ? kNaNByte
               : kNoFiller;
  if (any_bad) return kNaNByte;
  return product.sums_rows || is_owned(product, static_cast<int>(row)) ? kNoFiller : 0;
}

template <class Word>
__global__ void __launch_bounds__(kFillThreads)
    fill_kernel(const __grid_constant__ Product product, int64_t rows, int64_t words) {
  pdl_trigger_and_wait();
  const bool any_bad = any_group_is_bad(product);
  if (!any_bad && (product.sums_rows || !product.groups.given.offsets)) return;
  fill_rows(static_cast<Word*>(product.out.data), rows, words, global_thread() / kWarp,
            gridDim.x * (kFillThreads / kWarp),
            [&](int64_t row) { return filler_of(product, row, any_bad); });
}

// A block takes 32 columns of one group. Its warps stride over the rows, and the first adds up their sums.
__global__ void __launch_bounds__(kMaxThreads)
    bias_gradient_kernel(const __grid_constant__ Product product, int spans, float* grad_bias) {
  __shared__ double of_warp[kWarp][kWarp];
  pdl_trigger_and_wait();
  const bool any_bad = any_group_is_bad(product);
  const int group = blockIdx.x / spans;
  const int column = blockIdx.x % spans * kWarp + lane_id();
  const Span rows = product.groups[group];
  double sum = 0;
#pragma unroll 8
  for (int row = warp_id(); row < rows.count; row += blockDim.x / kWarp)
    sum += load_float(product.b.row(0, rows.first + row), product.b.matrix.dtype,
                      min(column, product.fixed - 1));
  of_warp[warp_id()][lane_id()] = sum;
  __syncthreads();
  if (threadIdx.x >= kWarp || column >= product.fixed) return;
  for (int warp = 1; warp < blockDim.x / kWarp; ++warp) sum += of_warp[warp][lane_id()];
  grad_bias[int64_t{group} * product.fixed + column] = any_bad ? kNaN : static_cast<float>(sum);
}

}  // namespace

void fill_unowned_rows(const Context& context, const Product& product) {
  const int64_t rows =
      product.sums_rows ? product.out_row(product.group_count(), 0) : product.groups.given.rows;
  const int64_t bytes = int64_t{product.m} * size_of(product.out.dtype);
  const Launch shape{
      smaller<int64_t>(ceil_div(rows, kFillThreads / kWarp), 2 * device_info(context).multiprocessors),
      kFillThreads};
  if (bytes % 16 == 0 && is_aligned(product.out.data))
    return launch(context, fill_kernel<uint4>, shape, product, rows, bytes / 16);
  launch(context, fill_kernel<uint16_t>, shape, product, rows, bytes / 2);
}

void launch_bias_gradient(const Context& context, const Product& product, float* grad_bias) {
  const int spans = static_cast<int>(ceil_div(product.fixed, kWarp));
  launch(context, bias_gradient_kernel,
         {int64_t{product.group_count()} * spans, threads_for(4 * product.groups.share)}, product, spans,
         grad_bias);
}

}  // namespace moesaic::gpu

// quantize_weight in one read. A thread block holds a block of the weight in registers, 16 consecutive values
// of four rows to a thread, finds its largest magnitude, and encodes it. All warps have the same role, and
// shared memory holds one maximum for each.
#include "cuda/reduce.cuh"
#include "cuda/runtime/launch.cuh"
#include "moesaic/quantize.h"
#include "ops/quantize/weight_problem.h"
#include "shared/cuda/codes.cuh"

namespace moesaic {
namespace {

using namespace gpu;

constexpr int kThreads = 256;
constexpr int kVector = 16;
constexpr int kLanesPerRow = kWeightBlock / kVector;
constexpr int kRowStep = kThreads / kLanesPerRow;
constexpr int kRowsPerThread = kWeightBlock / kRowStep;

template <class T, bool kAligned>
__global__ void __launch_bounds__(kThreads)
    quantize_weight_kernel(const __grid_constant__ QuantizeWeightProblem problem, uint32_t down,
                           uint32_t across) {
  pdl_trigger_and_wait();
  const int64_t matrix_start = blockIdx.x / across / down * problem.n;
  const int64_t first_row = int64_t{blockIdx.x / across % down} * kWeightBlock + threadIdx.x / kLanesPerRow;
  const int64_t column = int64_t{blockIdx.x % across} * kWeightBlock + threadIdx.x % kLanesPerRow * kVector;
  const auto is_inside = [&](int j) { return first_row + j * kRowStep < problem.n && column < problem.k; };
  const auto row_of = [&](int j) { return matrix_start + first_row + j * kRowStep; };

  Vector<T, kVector> values[kRowsPerThread] = {};
#pragma unroll
  for (int j = 0; j < kRowsPerThread; ++j) {
    const T* from = problem.weight.at<T>(row_of(j)) + column;
    if (is_inside(j)) values[j] = load_vector<kAligned, kVector>(from, problem.k - column);
  }
  float largest = 0;
#pragma unroll
  for (const Vector<T, kVector>& vector : values) {
#pragma unroll
    for (int i = 0; i < kVector; ++i) largest = MaxKeepingNaN{}(largest, fabsf(vector[i]));
  }
  Encoding encoding = problem.encoding;
  encoding.int8 = false;
  // As integers, magnitudes keep their order and NaN ranks above infinity.
  const GroupScale scale = encoding.scale_for(__uint_as_float(reduce_block(__float_as_uint(largest), Max{})));

  if (threadIdx.x == 0) problem.scales[blockIdx.x] = scale.scale;
#pragma unroll
  for (int j = 0; j < kRowsPerThread; ++j) {
    uint8_t* to = problem.codes + row_of(j) * problem.k + column;
    if (is_inside(j)) store_vector<kAligned>(to, encode(encoding, values[j], scale), problem.k - column);
  }
}

}  // namespace

template <>
void QuantizeWeightProblem::run<Backend::Cuda>(const Context& context) const {
  const int64_t down = ceil_div(n, kWeightBlock);
  const int64_t across = ceil_div(k, kWeightBlock);
  const bool aligned = weight.aligned() && is_aligned(codes) && k % kVector == 0;
  with_float_type_and_flag(dtype, aligned, [&]<class T, bool kAligned>(T, std::bool_constant<kAligned>) {
    launch(context, quantize_weight_kernel<T, kAligned>, {matrices * down * across, kThreads}, *this,
           static_cast<uint32_t>(down), static_cast<uint32_t>(across));
  });
}

}  // namespace moesaic

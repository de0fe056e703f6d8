// dequantize: a thread takes 8 codes, which share a scale.
#include "cuda/divisor.cuh"
#include "cuda/runtime/launch.cuh"
#include "cuda/vector.cuh"
#include "ops/quantize/problem.h"

namespace moesaic {
namespace {

using namespace gpu;

constexpr int kThreads = 256;

template <class T, bool kAligned>
__global__ void __launch_bounds__(kThreads)
    dequantize_kernel(const __grid_constant__ DequantizeProblem problem, const Divisor vectors_per_row) {
  pdl_trigger_and_wait();
  const int64_t row = vectors_per_row.quotient(global_thread());
  if (row >= problem.live.total()) return;
  const int64_t column = (global_thread() - row * vectors_per_row.value) * 8;
  Vector<T> x;
  if (problem.live.is_live(row)) {
    const auto codes = load_vector<kAligned>(problem.codes.at<uint8_t>(row) + column, 8);
    const float scale = problem.scales.read(row, column >> problem.group_shift);
    x = Vector<T>::generate([&](int i) {
      const uint32_t code = (codes.words[i / 4] >> (i % 4 * 8)) & 0xffU;
      return (problem.int8 ? static_cast<int8_t>(code) : decode_e4m3<float>(code)) * scale;
    });
  } else {
    const float filler = problem.live.filler(row);
    x = Vector<T>::generate([&](int) { return filler; });
  }
  store_vector<kAligned>(static_cast<T*>(problem.x) + row * problem.width + column, x, 8);
}

}  // namespace

template <>
void DequantizeProblem::run<Backend::Cuda>(const Context& context) const {
  const Divisor vectors_per_row(width / 8);
  with_float_type_and_flag(dtype, codes.aligned(8) && is_aligned(x), [&](auto type, auto aligned) {
    launch(context, dequantize_kernel<decltype(type), decltype(aligned)::value>,
           {ceil_div(live.total() * vectors_per_row.value, kThreads), kThreads}, *this, vectors_per_row);
  });
}

}  // namespace moesaic

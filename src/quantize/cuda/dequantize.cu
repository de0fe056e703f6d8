#include "cuda/launch.cuh"
#include "cuda/vector.cuh"
#include "quantize/tasks.h"

namespace moesaic {
namespace {

using namespace cuda;

constexpr int kThreads = 256;

template <class T, bool kAligned>
__global__ void __launch_bounds__(kThreads)
    dequantize_kernel(const __grid_constant__ DequantizeTask task, const Divisor vectors_per_row) {
  await_inputs();
  const int64_t row = vectors_per_row.quotient(global_thread());
  if (row >= task.live.total()) return;
  const int64_t column = (global_thread() - row * vectors_per_row.value) * 8;
  Vector<T> x{};
  if (task.live.is_live(row)) {
    const auto codes = load_vector<kAligned>(task.codes.at<uint8_t>(row) + column, 8);
    const float scale = task.scales.read(row, column >> task.group_shift);
    x = Vector<T>::generate([&](int i) {
      const uint32_t code = (codes.words[i / 4] >> (i % 4 * 8)) & 0xffU;
      return (task.int8 ? static_cast<int8_t>(code) : decode_e4m3<float>(code)) * scale;
    });
  }
  store_vector<kAligned>(static_cast<T*>(task.x) + row * task.width + column, x, 8);
}

}  // namespace

template <>
void DequantizeTask::run<Backend::Cuda>(const Context& context) const {
  const Divisor vectors_per_row(width / 8);
  with_float_type_and_flag(dtype, codes.aligned(8) && is_aligned(x), [&](auto type, auto aligned) {
    launch(context, dequantize_kernel<decltype(type), decltype(aligned)::value>,
           {ceil_div(live.total() * vectors_per_row.value, kThreads), kThreads}, *this, vectors_per_row);
  });
}

}  // namespace moesaic

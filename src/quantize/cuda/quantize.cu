// A lane owns a piece of N consecutive values, and adjacent lanes make up a group.
#include "cuda/launch.cuh"
#include "cuda/reduce.cuh"
#include "quantize/cuda/activate.cuh"

namespace moesaic {
namespace {

using namespace cuda;

constexpr int kThreads = 256;
// Up to this many values the call is bound by latency, and 8 a lane shorten it. Beyond, 16 a lane halve the
// cost of each group's division and make the store 16 bytes.
constexpr int64_t kFewValues = 1 << 18;
// The masked kernel's fixed grid: more blocks stream faster, fewer start sooner when few rows are live.
constexpr int kMaskedBlocksPerMultiprocessor = 4;

__device__ __forceinline__ uint32_t encode_e4m3_pair(float low, float high) {
#if __CUDA_ARCH__ >= 890
  uint16_t pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
#else
  return encode_e4m3(low) | (encode_e4m3(high) << 8);
#endif
}

__device__ __forceinline__ uint32_t encode_int8(float scaled, bool toward_zero) {
  // No clamp: a scaled value exceeds 127 by a rounding error at most.
  return (toward_zero ? __float2int_rz(scaled) : __float2int_rn(scaled)) & 0xff;
}

template <class T, int N>
__device__ __forceinline__ Vector<uint8_t, N> encode(const Encoding& encoding, const Vector<T, N>& values,
                                                     GroupScale scale) {
  Vector<uint8_t, N> codes{};
  const auto scaled = [&](int i) { return values[i] * scale.multiplier; };
  if (!scale.is_finite()) return codes;
  if (encoding.int8) {
#pragma unroll
    for (int i = 0; i < N; ++i)
      codes.words[i / 4] |= encode_int8(scaled(i), encoding.toward_zero) << (i % 4 * 8);
  } else {
#pragma unroll
    for (int i = 0; i < N; i += 2)
      codes.words[i / 4] |= encode_e4m3_pair(scaled(i), scaled(i + 1)) << (i % 4 * 8);
  }
  return codes;
}

template <class T, int N, bool kFused, bool kAligned>
struct Quantizer {
  // Quantizes one piece of an expert's first `rows` rows. The whole warp must call it.
  static __device__ __forceinline__ void run(const QuantizeTask& task, const Divisor& pieces_per_row,
                                             int64_t expert, int64_t rows, int64_t piece) {
    const int64_t own_row = pieces_per_row.quotient(piece);
    const int column = static_cast<int>(piece - own_row * pieces_per_row.value) * N;
    // Lanes past the end work on the last row, to take part in the shuffles, and store nothing.
    const int64_t row = expert * task.live.capacity + min(own_row, rows - 1);
    const T* from = task.x.at<T>(row) + column;
    Vector<T, N> values = load_vector<kAligned, N>(from, N);
    if constexpr (kFused)
      values = activate(task.activation, values, load_vector<kAligned, N>(from + task.width, N), row);

    float largest[2] = {fabsf(values[0]), fabsf(values[1])};
#pragma unroll
    for (int i = 2; i < N; ++i) largest[i % 2] = MaxKeepingNaN{}(largest[i % 2], fabsf(values[i]));
    const int group_size = 1 << task.group_shift;
    const GroupScale scale = task.encoding.scale_for(
        reduce_lanes(MaxKeepingNaN{}(largest[0], largest[1]), MaxKeepingNaN{}, group_size / N));

    if (own_row >= rows) return;
    store_vector<kAligned>(task.codes + row * task.width + column, encode(task.encoding, values, scale), N);
    if ((column & (group_size - 1)) == 0)
      task.scales.write(expert, own_row, column >> task.group_shift, scale.scale);
  }
};

template <class Quantizer>
__global__ void __launch_bounds__(kThreads)
    dense_kernel(const __grid_constant__ QuantizeTask task, const Divisor pieces_per_row) {
  await_inputs();
  Quantizer::run(task, pieces_per_row, 0, task.live.capacity, global_thread());
}

// Each expert's live pieces are cut into runs of one warp, and the warps of a fixed grid stride over all
// runs. A warp finds the expert of a run in a prefix sum that it holds for 64 experts at a time.
template <class Quantizer>
__global__ void __launch_bounds__(kThreads, kMaskedBlocksPerMultiprocessor)
    masked_kernel(const __grid_constant__ QuantizeTask task, const Divisor pieces_per_row) {
  await_inputs();
  const auto runs_of = [&](uint32_t rows) {
    return static_cast<uint32_t>((rows * pieces_per_row.value + kWarp - 1) >> 5);
  };
  const auto rows_of = [&](int64_t expert) {
    const int64_t count = task.live.counts.index(min(expert, task.live.experts - 1));
    return static_cast<uint32_t>(expert < task.live.experts ? clamped<int64_t>(count, 0, task.live.capacity)
                                                            : 0);
  };
  uint32_t run = blockIdx.x * (kThreads / kWarp) + warp_id();
  for (int64_t first = 0; first < task.live.experts; first += 2 * kWarp) {
    const uint32_t even = rows_of(first + 2 * lane_id());
    const uint32_t odd = rows_of(first + 2 * lane_id() + 1);
    const uint32_t odd_end = warp_inclusive_sum(runs_of(even) + runs_of(odd));
    const uint32_t even_end = odd_end - runs_of(odd);
    const uint32_t total = __shfl_sync(kAllLanes, odd_end, kWarp - 1);
    for (; run < total; run += gridDim.x * (kThreads / kWarp)) {
      const int holder = __popc(__ballot_sync(kAllLanes, odd_end <= run));
      const bool is_odd = even_end <= run;
      const int expert = __shfl_sync(kAllLanes, 2 * lane_id() + is_odd, holder);
      const uint32_t rows = __shfl_sync(kAllLanes, is_odd ? odd : even, holder);
      const uint32_t start = __shfl_sync(kAllLanes, is_odd ? even_end : even_end - runs_of(even), holder);
      Quantizer::run(task, pieces_per_row, first + expert, rows, int64_t{run - start} * kWarp + lane_id());
    }
    run -= total;
  }
}

template <class T, int N, bool kFused, bool kAligned>
void launch_quantizer(const Context& context, const QuantizeTask& task) {
  using Q = Quantizer<T, N, kFused, kAligned>;
  const Divisor pieces_per_row(task.width / N);
  const int64_t blocks = task.live.experts * ceil_div(task.live.capacity * pieces_per_row.value, kThreads);
  if constexpr (N == 16) {
    const int64_t resident = device_info(context).multiprocessors * kMaskedBlocksPerMultiprocessor;
    if (task.live.counts)
      return launch(context, masked_kernel<Q>, {smaller(blocks, resident), kThreads}, task, pieces_per_row);
  }
  launch(context, dense_kernel<Q>, {blocks, kThreads}, task, pieces_per_row);
}

}  // namespace

template <>
void QuantizeTask::run<Backend::Cuda>(const Context& context) const {
  with_float_type_and_flag(dtype, fused, [&](auto type, auto is_fused) {
    using T = decltype(type);
    constexpr bool kFused = decltype(is_fused)::value;
    if (!x.aligned() || !is_aligned(codes)) return launch_quantizer<T, 16, kFused, false>(context, *this);
    if (!live.counts && live.capacity * width <= kFewValues)
      return launch_quantizer<T, 8, kFused, true>(context, *this);
    launch_quantizer<T, 16, kFused, true>(context, *this);
  });
}

}  // namespace moesaic

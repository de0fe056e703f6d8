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
constexpr int64_t kFewValues = 1 << 23;
// The masked kernel's fixed grid, in blocks to a multiprocessor. A second wave evens out the end of the
// first; more would delay a call with few live rows.
constexpr int kResidentBlocks = 4;
constexpr int kMaskedBlocks = 2 * kResidentBlocks;
constexpr int kSpreadBlocks = 2;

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

// Rows are unaligned or aligned. The usual call is so short that testing its options costs as much as its
// work, so it has a build in which they are constants.
enum class Path { Unaligned, Aligned, Usual };

bool is_usual(const QuantizeTask& task) {
  return task.dtype == DType::BFloat16 && task.x.is_flat() && task.group_shift == 7 && !task.encoding.int8 &&
         !task.activation.weights;
}

// One piece of an expert's first `rows` rows. Finding it reads no memory.
template <class T, int N, bool kFused, Path kPath>
class Quantizer {
 public:
  __device__ __forceinline__ Quantizer(const QuantizeTask& task, const Divisor& pieces_per_row,
                                       int64_t expert, int64_t rows, int64_t piece)
      : task_(task) {
    if constexpr (kPath == Path::Usual) {
      task_.x.inner_sizes[0] = 0;
      task_.group_shift = 7;
      task_.encoding.int8 = false;
      task_.activation.weights.rows.data = nullptr;
    }
    const int64_t own_row = pieces_per_row.quotient(piece);
    const int column = static_cast<int>(piece - own_row * pieces_per_row.value) * N;
    // Lanes past the end work on the last row, to take part in the shuffles, and store nothing.
    live_ = own_row < rows;
    row_ = expert * task.live.capacity + min(own_row, rows - 1);
    from_ = task_.x.template at<T>(row_) + column;
    codes_ = task.codes + row_ * task.width + column;
    group_ = column >> task_.group_shift;
    leads_ = (column & ((1 << task_.group_shift) - 1)) == 0;
    scale_ = task.scales.word(expert, own_row, group_);
  }

  // The whole warp must call it.
  __device__ __forceinline__ void run() const {
    constexpr bool kAligned = kPath != Path::Unaligned;
    Vector<T, N> values = load_vector<kAligned, N>(from_, N);
    if constexpr (kFused)
      values = activate(task_.activation, values, load_vector<kAligned, N>(from_ + task_.width, N), row_);

    float largest[2] = {fabsf(values[0]), fabsf(values[1])};
#pragma unroll
    for (int i = 2; i < N; ++i) largest[i % 2] = MaxKeepingNaN{}(largest[i % 2], fabsf(values[i]));
    const GroupScale scale = task_.encoding.scale_for(
        reduce_lanes(MaxKeepingNaN{}(largest[0], largest[1]), MaxKeepingNaN{}, (1 << task_.group_shift) / N));

    if (!live_) return;
    store_vector<kAligned>(codes_, encode(task_.encoding, values, scale), N);
    if (leads_) task_.scales.write(scale_, group_, scale.scale);
  }

 private:
  QuantizeTask task_;
  int64_t row_;
  const T* from_;
  uint8_t* codes_;
  uint32_t* scale_;
  int group_;
  bool live_;
  bool leads_;
};

template <class Quantizer>
__global__ void __launch_bounds__(kThreads)
    dense_kernel(const __grid_constant__ QuantizeTask task, const Divisor pieces_per_row) {
  release_next_kernel();
  const Quantizer quantizer(task, pieces_per_row, 0, task.live.capacity, global_thread());
  await_previous_kernel();
  quantizer.run();
}

// Each expert's live pieces are cut into runs of one warp, and the warps of a fixed grid stride over all
// runs. A warp finds the expert of a run in a prefix sum that it holds for 64 experts at a time.
template <class Quantizer>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    masked_kernel(const __grid_constant__ QuantizeTask task, const Divisor pieces_per_row, uint32_t spread) {
  await_inputs();
  const auto runs_of = [&](uint32_t rows) {
    return static_cast<uint32_t>((rows * pieces_per_row.value + kWarp - 1) >> 5);
  };
  const auto rows_of = [&](int64_t expert) {
    const int64_t count = task.live.counts.index(min(expert, task.live.experts - 1));
    return static_cast<uint32_t>(expert < task.live.experts ? clamped<int64_t>(count, 0, task.live.capacity)
                                                            : 0);
  };
  // The first runs go round the first `spread` blocks, so that a few spread over all multiprocessors.
  const uint32_t warp = warp_id();
  uint32_t run = blockIdx.x < spread ? warp * spread + blockIdx.x : blockIdx.x * (kThreads / kWarp) + warp;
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
      Quantizer(task, pieces_per_row, first + expert, rows, int64_t{run - start} * kWarp + lane_id()).run();
    }
    run -= total;
  }
}

template <class T, int N, bool kFused, Path kPath>
void launch_quantizer(const Context& context, const QuantizeTask& task) {
  using Q = Quantizer<T, N, kFused, kPath>;
  const Divisor pieces_per_row(task.width / N);
  const int64_t blocks = task.live.experts * ceil_div(task.live.capacity * pieces_per_row.value, kThreads);
  if constexpr (N == 16) {
    if (task.live.counts) {
      const int64_t multiprocessors = device_info(context).multiprocessors;
      const auto spread = static_cast<uint32_t>(smaller(blocks, kSpreadBlocks * multiprocessors));
      return launch(context, masked_kernel<Q>, {smaller(blocks, kMaskedBlocks * multiprocessors), kThreads},
                    task, pieces_per_row, spread);
    }
  }
  launch(context, dense_kernel<Q>, {blocks, kThreads}, task, pieces_per_row);
}

}  // namespace

template <>
void QuantizeTask::run<Backend::Cuda>(const Context& context) const {
  with_float_type_and_flag(dtype, fused, [&](auto type, auto is_fused) {
    using T = decltype(type);
    constexpr bool kFused = decltype(is_fused)::value;
    if (!x.aligned() || !is_aligned(codes))
      return launch_quantizer<T, 16, kFused, Path::Unaligned>(context, *this);
    if (!is_usual(*this)) return launch_quantizer<T, 16, kFused, Path::Aligned>(context, *this);
    if (!live.counts && live.capacity * width <= kFewValues)
      return launch_quantizer<BFloat16, 8, kFused, Path::Usual>(context, *this);
    launch_quantizer<BFloat16, 16, kFused, Path::Usual>(context, *this);
  });
}

}  // namespace moesaic

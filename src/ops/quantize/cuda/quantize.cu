// quantize and swiglu_quantize. A lane loads a vector of 8 or 16 consecutive values, and adjacent lanes make
// up a group. They find its largest magnitude by shuffles, each encodes its own values, and the first writes
// the scale. All warps have the same role, and there is no shared memory.
#include "cuda/divisor.cuh"
#include "cuda/reduce.cuh"
#include "cuda/runtime/launch.cuh"
#include "ops/quantize/plan.h"
#include "shared/cuda/codes.cuh"
#include "shared/cuda/swiglu.cuh"

namespace moesaic {
namespace {

using namespace gpu;
using Path = QuantizePath;

constexpr int kThreads = QuantizePlan::kThreads;

// One vector of an expert's first `rows` rows. Finding it reads no memory.
template <class T, int N, bool kFused, Path kPath>
class Quantizer {
 public:
  __device__ __forceinline__ Quantizer(const QuantizeProblem& problem, const Divisor& vectors_per_row,
                                       int64_t expert, int64_t rows, int64_t vector)
      : problem_(problem) {
    if constexpr (kPath == Path::Specialized) {
      problem_.x.inner_sizes[0] = 0;
      problem_.group_shift = 7;
      problem_.encoding.int8 = false;
      problem_.activation.weights.rows.data = nullptr;
    }
    const int64_t own_row = vectors_per_row.quotient(vector);
    const int column = static_cast<int>(vector - own_row * vectors_per_row.value) * N;
    // Lanes past the end work on the last row, to take part in the shuffles, and store nothing.
    live_ = own_row < rows;
    row_ = expert * problem.live.capacity + min(own_row, rows - 1);
    from_ = problem_.x.template at<T>(row_) + column;
    codes_ = problem.codes + row_ * problem.width + column;
    group_ = column >> problem_.group_shift;
    leads_ = (column & ((1 << problem_.group_shift) - 1)) == 0;
    scale_ = problem.scales.word(expert, own_row, group_);
  }

  // The whole warp must call it.
  __device__ __forceinline__ void run() const {
    constexpr bool kAligned = kPath != Path::Unaligned;
    Vector<T, N> values = load_vector<kAligned, N>(from_, N);
    if constexpr (kFused)
      values =
          activate(problem_.activation, values, load_vector<kAligned, N>(from_ + problem_.width, N), row_);

    float largest[2] = {fabsf(values[0]), fabsf(values[1])};
#pragma unroll
    for (int i = 2; i < N; ++i) largest[i % 2] = MaxKeepingNaN{}(largest[i % 2], fabsf(values[i]));
    const GroupScale scale = problem_.encoding.scale_for(reduce_lanes(
        MaxKeepingNaN{}(largest[0], largest[1]), MaxKeepingNaN{}, (1 << problem_.group_shift) / N));

    if (!live_) return;
    store_vector<kAligned>(codes_, encode(problem_.encoding, values, scale), N);
    if (leads_) problem_.scales.write(scale_, group_, scale.scale);
  }

 private:
  QuantizeProblem problem_;
  int64_t row_;
  const T* from_;
  uint8_t* codes_;
  uint32_t* scale_;
  int group_;
  bool live_;
  bool leads_;
};

__device__ __forceinline__ void zero_scale_padding(const ScaleWriter& scales) {
  if (scales.padding == 0) return;
#pragma unroll 1
  for (int64_t column = global_thread(); column < scales.padded_columns;
       column += int64_t{gridDim.x} * kThreads)
    scales.zero_padding(column);
}

// Gives every group of an expert with a bad count what a group with NaN gets.
__device__ __forceinline__ void spoil_bad_experts(const QuantizeProblem& problem) {
  const LiveRows& live = problem.live;
#pragma unroll 1
  for (int64_t expert = 0; expert < live.experts; ++expert) {
    if (live.is_valid(live.count(expert))) continue;
    for (int64_t row = blockIdx.x; row < live.capacity; row += gridDim.x) {
      uint8_t* codes = problem.codes + (expert * live.capacity + row) * problem.width;
#pragma unroll 1
      for (int64_t column = threadIdx.x; column < problem.width; column += kThreads) codes[column] = 0;
#pragma unroll 1
      for (int group = threadIdx.x; group < problem.scales.groups; group += kThreads)
        problem.scales.write(expert, row, group, kNaN);
    }
  }
}

template <class Quantizer>
__global__ void __launch_bounds__(kThreads)
    dense_kernel(const __grid_constant__ QuantizeProblem problem, const Divisor vectors_per_row) {
  pdl_trigger();
  const Quantizer quantizer(problem, vectors_per_row, 0, problem.live.capacity, global_thread());
  pdl_wait();
  quantizer.run();
  zero_scale_padding(problem.scales);
}

// Each expert's live vectors are cut into runs of one warp, and the warps of a fixed grid stride over all
// runs. A warp finds the expert of a run in a prefix sum that it holds for 64 experts at a time.
template <class Quantizer>
__global__ void __launch_bounds__(kThreads, QuantizePlan::kResidentBlocks)
    masked_kernel(const __grid_constant__ QuantizeProblem problem, const Divisor vectors_per_row,
                  uint32_t spread) {
  pdl_trigger_and_wait();
  const auto runs_of = [&](uint32_t rows) {
    return static_cast<uint32_t>((rows * vectors_per_row.value + kWarp - 1) >> 5);
  };
  bool any_bad = false;
  const auto rows_of = [&](int64_t expert) {
    const int64_t count = problem.live.counts.index(min(expert, problem.live.experts - 1));
    const bool valid = problem.live.is_valid(count);
    any_bad |= !valid;
    return static_cast<uint32_t>(expert < problem.live.experts && valid ? count : 0);
  };
  // The first `spread` blocks take turns at the first runs, so that a few runs use all multiprocessors.
  const uint32_t warp = warp_id();
  uint32_t run = blockIdx.x < spread ? warp * spread + blockIdx.x : blockIdx.x * (kThreads / kWarp) + warp;
  for (int64_t first = 0; first < problem.live.experts; first += 2 * kWarp) {
    const uint32_t even = rows_of(first + 2 * lane_id());
    const uint32_t odd = rows_of(first + 2 * lane_id() + 1);
    const uint32_t odd_end = warp_inclusive_sum(runs_of(even) + runs_of(odd));
    const uint32_t even_end = odd_end - runs_of(odd);
    const uint32_t total = __shfl_sync(kAllLanes, odd_end, kWarp - 1);
    for (; run < total; run += gridDim.x * (kThreads / kWarp)) {
      const int holder = first_lane_past(odd_end, run);
      const bool is_odd = even_end <= run;
      const int expert = __shfl_sync(kAllLanes, 2 * lane_id() + is_odd, holder);
      const uint32_t rows = __shfl_sync(kAllLanes, is_odd ? odd : even, holder);
      const uint32_t start = __shfl_sync(kAllLanes, is_odd ? even_end : even_end - runs_of(even), holder);
      Quantizer(problem, vectors_per_row, first + expert, rows, int64_t{run - start} * kWarp + lane_id())
          .run();
    }
    run -= total;
  }
  zero_scale_padding(problem.scales);
  if (__any_sync(kAllLanes, any_bad)) spoil_bad_experts(problem);
}

template <class T, int N, bool kFused, Path kPath>
void launch_quantizer(const Context& context, const QuantizeProblem& problem, const QuantizePlan& plan) {
  using Q = Quantizer<T, N, kFused, kPath>;
  const Divisor vectors_per_row(problem.width / N);
  if constexpr (N == 16) {
    if (problem.live.counts)
      return launch(context, masked_kernel<Q>, {plan.blocks, kThreads}, problem, vectors_per_row,
                    plan.spread);
  }
  launch(context, dense_kernel<Q>, {plan.blocks, kThreads}, problem, vectors_per_row);
}

}  // namespace

template <>
void QuantizeProblem::run<Backend::Cuda>(const Context& context) const {
  const QuantizePlan plan = plan_quantize(*this, device_info(context));
  with_float_type_and_flag(dtype, fused, [&]<class T, bool kFused>(T, std::bool_constant<kFused>) {
    if (plan.path == Path::Unaligned)
      return launch_quantizer<T, 16, kFused, Path::Unaligned>(context, *this, plan);
    if (plan.path == Path::Aligned)
      return launch_quantizer<T, 16, kFused, Path::Aligned>(context, *this, plan);
    if (plan.per_lane == 8)
      return launch_quantizer<BFloat16, 8, kFused, Path::Specialized>(context, *this, plan);
    launch_quantizer<BFloat16, 16, kFused, Path::Specialized>(context, *this, plan);
  });
}

}  // namespace moesaic

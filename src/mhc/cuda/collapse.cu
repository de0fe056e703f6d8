// From a token's partial sums to its outputs, a block per token. Three warps collapse the streams while the
// fourth runs Sinkhorn. The tuned build fetches the whole token into shared memory in one go, while it adds
// up the sums.
#include "mhc/cuda/streams.cuh"

namespace moesaic::cuda {
namespace {

constexpr int kWarps = kSumParts;
constexpr int kCollapsers = (kWarps - 1) * kWarp;
constexpr int kStep = kCollapsers * 8;

template <class Build>
class Collapse {
 public:
  using T = typename Build::T;
  static constexpr bool kStaged = Build::kStreams > 0;
  static constexpr int kMostSums = Build::kMost * (Build::kMost + 2) + 1;
  struct Memory {
    float sums_of_warp[kWarps][kMostSums];
    float scale[kMostSums];
    float base[kMostSums];
    float logits[kMostSums];
    float squares[kWarps - 1][kWarp];
  };

  __device__ __forceinline__ Collapse(const MhcPreTask& task, Memory& memory, T* stage)
      : task_(task),
        shape_(task.shape),
        gates_(task.gates),
        memory_(memory),
        stage_(stage),
        token_(blockIdx.x) {}

  __device__ __forceinline__ void run() {
    if (kStaged && threadIdx.x < kCollapsers) fetch_streams();
    add_partials();
    __syncthreads();
    threadIdx.x < kCollapsers ? write_layer_input() : write_coefficients();
  }

 private:
  // A thread later reads only what it fetched itself, so it needs no barrier.
  __device__ __forceinline__ void fetch_streams() {
    const T* first = task_.residual.at<T>(token_, 0);
    for (int column = threadIdx.x * 8; column < shape_.hidden; column += kStep) {
      Build::each_stream(shape_, [&](int i) {
        copy_async(stage_ + i * shape_.hidden + column, first + i * task_.residual.stride + column);
      });
    }
    commit_copies();
  }

  __device__ __forceinline__ void add_partials() {
    constexpr int kInFlight = 8;
    const int width = gates_.sums_width();
    const int warp = threadIdx.x / kWarp;
    const bool fetches_gate = threadIdx.x < gates_.rows;
    const float scale = fetches_gate ? gates_.scale[gates_.part_of(threadIdx.x)] : 0;
    const float base = fetches_gate ? gates_.base[threadIdx.x] : 0;
#pragma unroll 1
    for (int i = lane_id(); i < width; i += kWarp) {
      const float* from = task_.partials + token_ * task_.slices * width + i;
      float sum = 0;
#pragma unroll 1
      for (int first = warp; first < task_.slices; first += kWarps * kInFlight) {
        float parts[kInFlight];
#pragma unroll
        for (int k = 0; k < kInFlight; ++k)
          parts[k] = first + k * kWarps < task_.slices ? __ldcg(from + (first + k * kWarps) * width) : 0;
#pragma unroll
        for (int k = 0; k < kInFlight; ++k) sum += parts[k];
      }
      memory_.sums_of_warp[warp][i] = sum;
    }
    if (!fetches_gate) return;
    memory_.scale[threadIdx.x] = scale;
    memory_.base[threadIdx.x] = base;
  }

  __device__ __forceinline__ float sum(int i) const {
    return add_parts([&](int part) { return memory_.sums_of_warp[part][i]; });
  }
  __device__ __forceinline__ float logit(int row) const {
    return Gates::logit(sum(row), gates_.inverse_rms(sum(gates_.rows)), memory_.scale[row],
                        memory_.base[row]);
  }

  __device__ __forceinline__ void write_coefficients() {
    const int n = Build::streams(shape_);
#pragma unroll 1
    for (int i = lane_id(); i <= gates_.rows; i += kWarp) {
      if (task_.saved != nullptr) task_.saved[token_ * gates_.sums_width() + i] = sum(i);
      if (i == gates_.rows) break;
      const float own = memory_.logits[i] = logit(i);
      if (i < n && task_.pre != nullptr) task_.pre[token_ * n + i] = gates_.pre(own);
      if (i >= n && i < 2 * n) task_.post[token_ * n + i - n] = Gates::post(own);
    }
    __syncwarp();
    if (lane_id() == 0 && !gates_.is_head())
      gates_.write_comb<Build::kStreams>(memory_.logits + 2 * n, task_.comb + token_ * n * n);
  }

  __device__ __forceinline__ void write_layer_input() {
    const int stream = min(lane_id(), Build::streams(shape_) - 1);
    const float own = gates_.given_pre != nullptr ? gates_.given_pre[token_ * shape_.streams + stream]
                                                  : gates_.pre(logit(stream));
    float weights[Build::kMost];
    Build::each_stream(shape_, [&](int i) { weights[i] = __shfl_sync(kAllLanes, own, i); });
    const bool normed = gates_.norm_weight != nullptr;
    const T* first = kStaged ? stage_ : task_.residual.at<T>(token_, 0);
    const int64_t stride = kStaged ? shape_.hidden : task_.residual.stride;
    T* output = static_cast<T*>(task_.layer_input) + token_ * shape_.hidden;
    T* unnormed = kStaged ? stage_ : output;
    if (kStaged) await_copies<0>();
    float squares = 0;  // lane s holds those of slice s, as in the single pass
    for (int slice = threadIdx.x / kWarp; slice * kWarp * 8 < shape_.hidden; slice += kWarps - 1) {
      const int column = (slice * kWarp + lane_id()) * 8;
      const bool present = column < shape_.hidden;
      typename Build::Vectors streams = {};
      if (present) Build::load_streams(shape_, first, stride, column, streams);
      const Vector<T> collapsed = Build::collapse(shape_, streams, weights);
      if (normed) {
        const float own_squares = slice_squares(collapsed, present);
        if (slice % kWarp == lane_id()) squares += own_squares;
        if (present) Build::store(shape_, unnormed, column, collapsed);
      } else if (present) {
        Build::store(shape_, output, column, collapsed);
      }
    }
    if (normed) normalize(unnormed, squares, output);
  }

  __device__ __forceinline__ void normalize(const T* unnormed, float squares, T* output) {
    auto& parts = memory_.squares;
    parts[threadIdx.x / kWarp][lane_id()] = squares;
    barrier_wait(1, kCollapsers);
    squares = reduce_lanes(parts[0][lane_id()] + parts[1][lane_id()] + parts[2][lane_id()], Sum{});
    const float inverse = gates_.inverse_norm(squares, shape_.hidden);
#pragma unroll 3
    for (int column = threadIdx.x * 8; column < shape_.hidden; column += kStep) {
      const Vector<float> weights = Build::load(shape_, gates_.norm_weight, column);
      Build::store(shape_, output, column,
                   normalized(Build::load(shape_, unnormed, column), inverse, weights));
    }
  }

  const MhcPreTask& task_;
  const MhcShape& shape_;
  const Gates& gates_;
  Memory& memory_;
  T* stage_;
  int64_t token_;
};

template <class Build>
__global__ void __launch_bounds__(kWarps* kWarp) collapse_kernel(const __grid_constant__ MhcPreTask task) {
  extern __shared__ uint4 stage[];
  __shared__ typename Collapse<Build>::Memory memory;
  await_inputs();
  Collapse<Build>(task, memory, reinterpret_cast<typename Build::T*>(stage)).run();
}

}  // namespace

void launch_collapse(const Context& context, const MhcPreTask& task) {
  with_mhc_build(task.shape, [&](auto build) {
    using Build = decltype(build);
    const size_t stage_bytes =
        Collapse<Build>::kStaged ? task.shape.offset(1, 0) * sizeof(typename Build::T) : 0;
    launch(context, collapse_kernel<Build>, {task.shape.tokens, kWarps * kWarp, stage_bytes}, task);
  });
}

}  // namespace moesaic::cuda

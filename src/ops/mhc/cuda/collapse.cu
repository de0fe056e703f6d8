// The second kernel of the forward pass: from a token's partial sums to its outputs, a block per token.
//
// All four warps first add up the slices' sums. Then three collapse the streams, and apply the norm, while
// the fourth writes the coefficients and runs Sinkhorn.
//
// Static shared memory holds the sums and the logits. For four bfloat16 streams, dynamic shared memory holds
// the whole token, which is fetched while the sums are added; its first stream is then reused for the norm's
// input.
#include "cuda/ptx/cp_async.cuh"
#include "cuda/ptx/named_barrier.cuh"
#include "ops/mhc/cuda/streams.cuh"

namespace moesaic::gpu {
namespace {

constexpr int kWarps = kSumParts;
constexpr int kCollapsers = (kWarps - 1) * kWarp;
constexpr int kStep = kCollapsers * 8;

template <class Ops>
class Collapse {
 public:
  using T = typename Ops::T;
  static constexpr bool kStaged = Ops::kStreams > 0;
  static constexpr int kMaxSums = Ops::kMax * (Ops::kMax + 2) + 1;
  struct Memory {
    float sums_of_warp[kWarps][kMaxSums];
    float scale[kMaxSums];
    float base[kMaxSums];
    float logits[kMaxSums];
    float squares[kWarps - 1][kWarp];
  };

  __device__ __forceinline__ Collapse(const MhcPreProblem& problem, Memory& memory, T* stage)
      : problem_(problem),
        shape_(problem.shape),
        gates_(problem.gates),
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
    const T* first = problem_.residual.at<T>(token_, 0);
    for (int column = threadIdx.x * 8; column < shape_.hidden; column += kStep) {
      Ops::each_stream(shape_, [&](int i) {
        cp_async(stage_ + i * shape_.hidden + column, first + i * problem_.residual.stride + column);
      });
    }
    cp_async_commit();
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
      const float* from = problem_.partials + token_ * problem_.plan.slices * width + i;
      float sum = 0;
#pragma unroll 1
      for (int first = warp; first < problem_.plan.slices; first += kWarps * kInFlight) {
        float parts[kInFlight];
#pragma unroll
        for (int k = 0; k < kInFlight; ++k)
          parts[k] =
              first + k * kWarps < problem_.plan.slices ? __ldcg(from + (first + k * kWarps) * width) : 0;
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
    const int n = Ops::streams(shape_);
#pragma unroll 1
    for (int i = lane_id(); i <= gates_.rows; i += kWarp) {
      if (problem_.saved != nullptr) problem_.saved[token_ * gates_.sums_width() + i] = sum(i);
      if (i == gates_.rows) break;
      const float own = memory_.logits[i] = logit(i);
      if (i < n && problem_.pre != nullptr) problem_.pre[token_ * n + i] = gates_.pre(own);
      if (i >= n && i < 2 * n) problem_.post[token_ * n + i - n] = Gates::post(own);
    }
    __syncwarp();
    if (lane_id() == 0 && !gates_.is_head())
      gates_.write_comb<Ops::kStreams>(memory_.logits + 2 * n, problem_.comb + token_ * n * n);
  }

  __device__ __forceinline__ void write_layer_input() {
    const int stream = min(lane_id(), Ops::streams(shape_) - 1);
    const float own = gates_.given_pre != nullptr ? gates_.given_pre[token_ * shape_.streams + stream]
                                                  : gates_.pre(logit(stream));
    float weights[Ops::kMax];
    Ops::each_stream(shape_, [&](int i) { weights[i] = __shfl_sync(kAllLanes, own, i); });
    const bool normed = gates_.norm_weight != nullptr;
    const T* first = kStaged ? stage_ : problem_.residual.at<T>(token_, 0);
    const int64_t stride = kStaged ? shape_.hidden : problem_.residual.stride;
    T* output = static_cast<T*>(problem_.layer_input) + token_ * shape_.hidden;
    T* unnormed = kStaged ? stage_ : output;
    if (kStaged) cp_async_wait<0>();
    float squares = 0;  // lane s holds those of slice s, as in the single pass
    for (int slice = threadIdx.x / kWarp; slice * kWarp * 8 < shape_.hidden; slice += kWarps - 1) {
      const int column = (slice * kWarp + lane_id()) * 8;
      const bool present = column < shape_.hidden;
      typename Ops::Vectors streams = {};
      if (present) Ops::load_streams(shape_, first, stride, column, streams);
      const Vector<T> collapsed = Ops::collapse(shape_, streams, weights);
      if (normed) {
        const float own_squares = slice_squares(collapsed, present);
        if (slice % kWarp == lane_id()) squares += own_squares;
        if (present) Ops::store(shape_, unnormed, column, collapsed);
      } else if (present) {
        Ops::store(shape_, output, column, collapsed);
      }
    }
    if (normed) normalize(unnormed, squares, output);
  }

  __device__ __forceinline__ void normalize(const T* unnormed, float squares, T* output) {
    auto& parts = memory_.squares;
    parts[threadIdx.x / kWarp][lane_id()] = squares;
    named_barrier_sync(1, kCollapsers);
    squares = reduce_lanes(parts[0][lane_id()] + parts[1][lane_id()] + parts[2][lane_id()], Sum{});
    const float inverse = gates_.inverse_norm(squares, shape_.hidden);
#pragma unroll 3
    for (int column = threadIdx.x * 8; column < shape_.hidden; column += kStep) {
      const Vector<float> weights = Ops::load(shape_, gates_.norm_weight, column);
      Ops::store(shape_, output, column, normalized(Ops::load(shape_, unnormed, column), inverse, weights));
    }
  }

  const MhcPreProblem& problem_;
  const MhcShape& shape_;
  const Gates& gates_;
  Memory& memory_;
  T* stage_;
  int64_t token_;
};

template <class Ops>
__global__ void __launch_bounds__(kWarps* kWarp)
    collapse_kernel(const __grid_constant__ MhcPreProblem problem) {
  extern __shared__ uint4 stage[];
  __shared__ typename Collapse<Ops>::Memory memory;
  pdl_trigger_and_wait();
  Collapse<Ops>(problem, memory, reinterpret_cast<typename Ops::T*>(stage)).run();
}

}  // namespace

void launch_collapse(const Context& context, const MhcPreProblem& problem) {
  with_stream_ops(problem.shape, [&](auto ops) {
    using Ops = decltype(ops);
    const size_t stage_bytes =
        Collapse<Ops>::kStaged ? problem.shape.offset(1, 0) * sizeof(typename Ops::T) : 0;
    launch(context, collapse_kernel<Ops>, {problem.shape.tokens, kWarps * kWarp, stage_bytes}, problem);
  });
}

}  // namespace moesaic::gpu

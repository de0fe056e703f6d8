// The second kernel of the forward pass: from a token's partial sums to its outputs, a block per token.
//
// Four warps first add up the slices' sums. Then warp 0 writes the coefficients and runs Sinkhorn, while the
// others collapse the streams and apply the norm (layer_input.cuh). Shared memory holds the sums and the
// logits.
#include "cuda/ptx/named_barrier.cuh"
#include "ops/mhc/cuda/layer_input.cuh"

namespace moesaic::gpu {
namespace {

static_assert(kMinCollapseWarps + 1 >= kSumParts);

template <class Ops>
class Collapse {
 public:
  using T = typename Ops::T;
  static constexpr int kMaxSums = Ops::kMax * (Ops::kMax + 2) + 1;
  struct Memory {
    float sums_of_warp[kSumParts][kMaxSums];
    float scale[kMaxSums];
    float base[kMaxSums];
    float logits[kMaxSums];
    float squares[kWarp];
  };

  __device__ __forceinline__ Collapse(const MhcPreProblem& problem, Memory& memory)
      : problem_(problem),
        shape_(problem.shape),
        gates_(problem.gates),
        memory_(memory),
        token_(blockIdx.x),
        warp_(threadIdx.x / kWarp) {}

  __device__ __forceinline__ void run() {
    if (warp_ < kSumParts) add_partials();
    __syncthreads();
    if (warp_ == 0) return write_coefficients();
    if (problem_.collapses) write_layer_input();
  }

 private:
  __device__ __forceinline__ void add_partials() {
    constexpr int kInFlight = 8;
    const int width = gates_.sums_width();
    const bool fetches_gate = threadIdx.x < gates_.rows;
    const int row = fetches_gate ? threadIdx.x : 0;
    const auto scale = ParameterValue::load(gates_.scale, gates_.part_of(row));
    const auto base = ParameterValue::load(gates_.base, row);
#pragma unroll 1
    for (int i = lane_id(); i < width; i += kWarp) {
      const float* from = problem_.partials + token_ * problem_.plan.slices * width + i;
      float sum = 0;
#pragma unroll 1
      for (int first = warp_; first < problem_.plan.slices; first += kSumParts * kInFlight) {
        float parts[kInFlight];
#pragma unroll
        for (int k = 0; k < kInFlight; ++k)
          parts[k] = first + k * kSumParts < problem_.plan.slices
                         ? __ldcg(from + (first + k * kSumParts) * width)
                         : 0;
#pragma unroll
        for (int k = 0; k < kInFlight; ++k) sum += parts[k];
      }
      memory_.sums_of_warp[warp_][i] = sum;
    }
    if (!fetches_gate) return;
    memory_.scale[row] = scale.widened(gates_.scale.dtype);
    memory_.base[row] = base.widened(gates_.base.dtype);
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
    const T* first = problem_.residual.at<T>(token_, 0);
    T* output = static_cast<T*>(problem_.layer_input) + token_ * shape_.hidden;
    const auto collapse = [&](int column) {
      typename Ops::Vectors streams;
      Ops::load_streams(shape_, first, problem_.residual.stride, column, streams);
      return Ops::collapse(shape_, streams, weights);
    };
    const auto gather = [&](bool holds, float squares) {
      if (holds) memory_.squares[lane_id()] = squares;
      named_barrier_sync(1, problem_.collapse_warps * kWarp);
      return memory_.squares[lane_id()];
    };
    LayerInputWriter<Ops>(shape_, warp_ - 1, problem_.collapse_warps)
        .write(gates_.norm, output, collapse, gather);
  }

  const MhcPreProblem& problem_;
  const MhcShape& shape_;
  const Gates& gates_;
  Memory& memory_;
  int64_t token_;
  int warp_;
};

template <class Ops>
__global__ void __launch_bounds__((max_collapse_warps(Ops::kStreams) + 1) * kWarp)
    collapse_kernel(const __grid_constant__ MhcPreProblem problem) {
  __shared__ typename Collapse<Ops>::Memory memory;
  // In this order, the next call's projection does not start until this call's has left its multiprocessors.
  pdl_wait();
  pdl_trigger();
  Collapse<Ops>(problem, memory).run();
}

}  // namespace

void launch_collapse(const Context& context, const MhcPreProblem& problem) {
  with_stream_ops(problem.shape, [&](auto ops) {
    launch(context, collapse_kernel<decltype(ops)>,
           {problem.shape.tokens, (problem.collapse_warps + 1) * kWarp}, problem);
  });
}

}  // namespace moesaic::gpu

// The gradients of RMSNorm in one read. With n the normalised row and g its gradient, x's gradient is
// factor * (g - n * mean(g * n)).
//
// A block to a multiprocessor strides over the rows, a group of threads to each (row_group.cuh), and loads
// its next rows before it works on the present ones. A thread keeps its columns, so it sums their part of the
// weight's gradient in registers. All warps have the same role. Shared memory holds the warps' sums for two
// rows in turn, and at the end the groups' sums of the weight's gradient.
#include "cuda/runtime/launch.cuh"
#include "ops/norm/cuda/row_group.cuh"
#include "shared/rms.h"

namespace moesaic {
namespace {

using namespace gpu;

constexpr int kHeld = NormPlan::kHeldVectors;

template <class X, class Y, bool kAligned>
class NormBackward {
 public:
  using Group = RowGroup<kAligned>;

  __device__ __forceinline__ NormBackward(const NormBackwardProblem& problem, const NormPlan& plan)
      : problem_(problem),
        forward_(problem.forward),
        plan_(plan),
        group_(plan, forward_.width),
        chunk_sums_(problem.chunk_sums + blockIdx.x * forward_.width) {}

  __device__ __forceinline__ void run() {
    __shared__ float of_warp[2][2][Group::kMaxWarps];
    const int step = gridDim.x * plan_.groups;
    int64_t first = blockIdx.x * plan_.groups;
    Row next = kLoadsAhead ? load(first + group_.index()) : Row{};
    scales_ = group_.held_scales(forward_);
    if (wants_weight()) group_.for_each_other([&](int64_t column) { group_.store(chunk_sums_, column, {}); });
    for (int turn = 0; first < forward_.tokens; first += step, turn ^= 1) {
      const int64_t token = first + group_.index();
      const Row row = kLoadsAhead ? next : load(token);
      if (kLoadsAhead) next = load(token + step);
      differentiate(token, row, of_warp[turn]);
    }
    if (wants_weight()) write_weight_sums();
  }

 private:
  static constexpr bool kLoadsAhead = sizeof(X) == 2;  // two rows of float32 do not fit the registers

  struct Row {
    HeldVectors<X> x;
    HeldVectors<Y> grad_y;
  };
  struct Factors {
    float factor;
    float mean;  // of g * n
  };

  __device__ __forceinline__ bool wants_weight() const { return problem_.chunk_sums != nullptr; }
  __device__ __forceinline__ const X* x_of(int64_t token) const { return forward_.x.at<X>(token); }
  __device__ __forceinline__ const Y* grad_y_of(int64_t token) const { return problem_.grad_y.at<Y>(token); }

  __device__ __forceinline__ Row load(int64_t token) const {
    if (token >= forward_.tokens) return {};
    return {group_.load_held(x_of(token)), group_.load_held(grad_y_of(token))};
  }

  // Calls `visit(column, x, grad_y, scale)` for the vectors that are not held. Rows that have any take the
  // whole block, so `token` is never past the end.
  template <class Visit>
  __device__ __forceinline__ void for_each_other(int64_t token, const Visit& visit) const {
    group_.for_each_other([&](int64_t column) {
      const NormVector<X> x = group_.load(x_of(token), column);
      const NormVector<Y> grad_y = group_.load(grad_y_of(token), column);
      visit(column, x, grad_y, group_.scale(forward_, column));
    });
  }

  __device__ __forceinline__ Factors factors_of(int64_t token, const Row& row,
                                                float (&of_warp)[2][Group::kMaxWarps]) const {
    float sums[2] = {};  // of x * x and of g * x
    const auto add = [&](int64_t, const NormVector<X>& x, const NormVector<Y>& grad_y,
                         const NormVector<float>& scale) {
#pragma unroll
      for (int i = 0; i < NormPlan::kVector; ++i) {
        sums[0] = fmaf(x[i], x[i], sums[0]);
        sums[1] = fmaf(grad_y[i] * scale[i], x[i], sums[1]);
      }
    };
#pragma unroll
    for (int j = 0; j < kHeld; ++j) add(0, row.x[j], row.grad_y[j], scales_[j]);
    for_each_other(token, add);
    group_.sum(sums, of_warp);
    const float factor = rms_factor(sums[0], inverse_width_, forward_.eps);
    return {factor, sums[1] * factor * inverse_width_};
  }

  __device__ __forceinline__ void differentiate(int64_t token, const Row& row,
                                                float (&of_warp)[2][Group::kMaxWarps]) {
    const Factors factors = factors_of(token, row, of_warp);
    if (token >= forward_.tokens) return;
    const auto write_grad_x = [&](int64_t column, const NormVector<X>& x, const NormVector<Y>& grad_y,
                                  const NormVector<float>& scale) {
      if (problem_.grad_x == nullptr) return;
      group_.store(static_cast<X*>(problem_.grad_x) + token * forward_.width, column,
                   NormVector<X>::generate([&](int i) {
                     return fmaf(x[i] * factors.factor, -factors.mean, grad_y[i] * scale[i]) * factors.factor;
                   }));
    };
    const auto added = [&](const NormVector<float>& sums, const NormVector<X>& x,
                           const NormVector<Y>& grad_y) {
      return NormVector<float>::generate(
          [&](int i) { return fmaf(grad_y[i], x[i] * factors.factor, sums[i]); });
    };
#pragma unroll
    for (int j = 0; j < kHeld; ++j) {
      write_grad_x(group_.column(j), row.x[j], row.grad_y[j], scales_[j]);
      weight_sums_.vectors[j] = added(weight_sums_[j], row.x[j], row.grad_y[j]);
    }
    for_each_other(token, [&](int64_t column, const auto& x, const auto& grad_y, const auto& scale) {
      write_grad_x(column, x, grad_y, scale);
      if (wants_weight())
        group_.store(chunk_sums_, column, added(group_.load(chunk_sums_, column), x, grad_y));
    });
  }

  __device__ __forceinline__ void write_weight_sums() const {
    __shared__ alignas(16) float of_group[NormPlan::kMaxThreads * kHeld * NormPlan::kVector];
    const int held_columns = plan_.group_threads * kHeld * NormPlan::kVector;
#pragma unroll
    for (int j = 0; j < kHeld; ++j)
      weight_sums_[j].store(of_group + group_.index() * held_columns + group_.column(j));
    __syncthreads();
    for (int column = threadIdx.x; column < held_columns && column < forward_.width; column += blockDim.x) {
      float sum = 0;
      for (int group = 0; group < plan_.groups; ++group) sum += of_group[group * held_columns + column];
      chunk_sums_[column] = sum;
    }
  }

  const NormBackwardProblem& problem_;
  const NormProblem& forward_;
  const NormPlan plan_;
  const Group group_;
  float* const chunk_sums_;  // the block's
  const float inverse_width_ = 1.F / static_cast<float>(forward_.width);
  HeldVectors<float> scales_;
  HeldVectors<float> weight_sums_ = {};
};

template <class X, class Y, bool kAligned>
__global__ void __launch_bounds__(NormPlan::kMaxThreads)
    rms_norm_backward_kernel(const __grid_constant__ NormBackwardProblem problem, const NormPlan plan) {
  pdl_trigger_and_wait();
  NormBackward<X, Y, kAligned>(problem, plan).run();
}

}  // namespace

template <>
void NormBackwardProblem::run<Backend::Cuda>(const Context& context) const {
  const NormPlan plan = plan_norm_backward(forward.width);
  with_norm_types(forward, grad_y.aligned() && is_aligned(grad_x), [&]<class X, class Y>(X, Y, auto aligned) {
    launch(context, rms_norm_backward_kernel<X, Y, aligned()>, {chunks, plan.threads()}, *this, plan);
  });
}

}  // namespace moesaic

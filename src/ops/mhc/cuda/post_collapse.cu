// mhc_post_collapse in one read of the residual. A block takes a token, or with few tokens a cluster of
// blocks does.
//
// All warps have the same role: they mix their slices, write them, and collapse them while they are in
// registers (layer_input.cuh). Shared memory is one `Squares`, through which they pool the norm's sums.
#include <cuda/ptx>

#include "ops/mhc/cuda/layer_input.cuh"
#include "ops/mhc/cuda/mixer.cuh"

namespace moesaic {
namespace {

using namespace gpu;

// In a cluster, each sum is sent to every block with st.async. A cluster barrier would have to wait for the
// stores of the new residual first. With a ClusterMbarrier, ptxas 13.0 has the whole warp initialize it here,
// which racecheck reports.
struct Squares {
  uint64_t mbarrier;
  float of_lane[kWarp];

  __device__ __forceinline__ void initialize([[maybe_unused]] int cluster) {
#if __CUDA_ARCH__ >= 900
    namespace ptx = cuda::ptx;
    if (cluster == 1) return;
    if (threadIdx.x == 0) ptx::mbarrier_init(&mbarrier, 1);
    __cluster_barrier_arrive();
    __cluster_barrier_wait();
    if (threadIdx.x == 0)
      ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, &mbarrier,
                                     sizeof(of_lane));
#endif
  }

  __device__ __forceinline__ float gather([[maybe_unused]] int cluster, bool holds, float sum) {
#if __CUDA_ARCH__ >= 900
    if (cluster > 1) {
      for (int block = 0; holds && block < cluster; ++block) {
        auto* other = static_cast<Squares*>(__cluster_map_shared_rank(this, block));
        cuda::ptx::st_async(&other->of_lane[lane_id()], sum, &other->mbarrier);
      }
      while (!cuda::ptx::mbarrier_try_wait_parity(&mbarrier, 0)) {
      }
      return of_lane[lane_id()];
    }
#endif
    if (holds) of_lane[lane_id()] = sum;
    __syncthreads();
    return of_lane[lane_id()];
  }
};

template <class Ops>
__global__ void __launch_bounds__(MhcPostCollapsePlan::kMaxWarps* kWarp)
    post_collapse_kernel(const __grid_constant__ MhcPostCollapseProblem problem) {
  using T = typename Ops::T;
  __shared__ Squares squares;
  const MhcShape& shape = problem.update.shape;
  const MhcPostCollapsePlan& plan = problem.plan;
  const int64_t token = blockIdx.x / plan.cluster;
  const TokenMixer<Ops> mixer(problem.update, token);
  const LayerInputWriter<Ops> writer(shape, blockIdx.x % plan.cluster * plan.warps + warp_id(),
                                     plan.cluster * plan.warps);
  const float* pre = problem.pre + token * Ops::streams(shape);
  pdl_trigger();
  if (writer.first_column() < shape.hidden) {
    mixer.prefetch(writer.first_column());
    if (lane_id() == 0) prefetch_to_l2(pre);
    if (problem.norm && starts_line<float>())
      prefetch_to_l2(address_of(problem.norm.weight, writer.first_column()));
  }
  if (problem.norm) squares.initialize(plan.cluster);
  pdl_wait();

  // Fetched now, since the stores that follow could alias them.
  Vector<float, 4> four_weights;
  if constexpr (Ops::kStreams == 4) four_weights = Vector<float, 4>::load(pre);
  const auto collapse = [&](int column) {
    // A warp has registers for one slice's loads, which are too few to keep memory busy.
    const int next = column + plan.cluster * plan.warps * MhcForwardPlan::kSliceWidth;
    if (next < shape.hidden) mixer.prefetch(next);
    float sums[8] = {};
    mixer.mix(column, [&](int j, const Vector<T>& mixed) {
      const float weight = Ops::kStreams == 4 ? four_weights[j] : pre[j];
#pragma unroll
      for (int e = 0; e < 8; ++e) sums[e] = fmaf(weight, mixed[e], sums[e]);
    });
    return Vector<T>::generate([&](int e) { return sums[e]; });
  };
  T* output = static_cast<T*>(problem.layer_input) + token * shape.hidden;
  writer.write(problem.norm, output, collapse,
               [&](bool holds, float sum) { return squares.gather(plan.cluster, holds, sum); });
}

}  // namespace

template <>
void MhcPostCollapseProblem::run<Backend::Cuda>(const Context& context) const {
  with_stream_ops(update.shape, [&](auto ops) {
    launch(context, post_collapse_kernel<decltype(ops)>,
           {.blocks = update.shape.tokens * plan.cluster,
            .threads = plan.warps * kWarp,
            .cluster = plan.cluster},
           *this);
  });
}

}  // namespace moesaic

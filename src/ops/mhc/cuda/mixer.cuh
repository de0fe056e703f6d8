// Mixes one token straight from global memory, 8 columns at a time.
#pragma once

#include "cuda/ptx/memory.cuh"
#include "ops/mhc/cuda/streams.cuh"

namespace moesaic::gpu {

template <class Ops>
class TokenMixer {
 public:
  using T = typename Ops::T;

  __device__ __forceinline__ TokenMixer(const MhcPostProblem& problem, int64_t token)
      : problem_(problem),
        token_(token),
        x_(problem.x.at<T>(token)),
        residual_(problem.residual.at<T>(token, 0)) {}

  // Safe before `pdl_wait`.
  __device__ __forceinline__ void prefetch(int column) const {
    const int n = Ops::streams(problem_.shape);
    if (!starts_line<T>()) return;
    prefetch_to_l2(x_ + column);
    Ops::each_stream(problem_.shape,
                     [&](int i) { prefetch_to_l2(residual_ + i * problem_.residual.stride + column); });
    prefetch_to_l2(lane_id() == 0 ? problem_.post + token_ * n : problem_.comb + token_ * n * n);
  }

  // Writes the columns of the new residual, and calls `use(j, values)` for each stream in order.
  template <class Use>
  __device__ __forceinline__ void mix(int column, const Use& use) const {
    const MhcShape& shape = problem_.shape;
    const Vector<T> x = Ops::load(shape, x_, column);
    typename Ops::Vectors streams;
    Ops::load_streams(shape, residual_, problem_.residual.stride, column, streams);
    T* output = static_cast<T*>(problem_.new_residual) + shape.offset(token_, 0);
    const auto write = [&](const float* post, const float* comb, int j) {
      const Vector<T> mixed = Ops::mix(shape, x, streams, post, comb, j);
      Ops::store(shape, output + j * shape.hidden, column, mixed);
      use(j, mixed);
    };
    if constexpr (Ops::kStreams == 4) {
      // Fetched with the streams: a store could alias them, which would hold each later load back.
      const auto post = Vector<float, 4>::load(problem_.post + token_ * 4);
      const auto comb = Vector<float, 16>::load(problem_.comb + token_ * 16);
      Ops::each_stream(shape, [&](int j) {
        write(reinterpret_cast<const float*>(post.words), reinterpret_cast<const float*>(comb.words), j);
      });
    } else {
      const int n = Ops::streams(shape);
#pragma unroll(Ops::kStreams == 2 ? 2 : 1)
      for (int j = 0; j < n; ++j) write(problem_.post + token_ * n, problem_.comb + token_ * n * n, j);
    }
  }

 private:
  const MhcPostProblem& problem_;
  const int64_t token_;
  const T* const x_;
  const T* const residual_;
};

}  // namespace moesaic::gpu

// How a consumer warpgroup of the wgmma kernel writes its results.
//
// A lane holds neighbours along n, and the result has m along its rows. So the sums are rounded and go
// through shared memory 16 rows at a time, transposed by stmatrix. Each thread then has one 128-bit vector of
// each slice, of one row, and SwiGLU works on those with the code, and so the bits, of its own kernel.
#pragma once

#include "cuda/ptx/named_barrier.cuh"
#include "ops/gemm/cuda/wgmma_pipeline.cuh"
#include "shared/cuda/swiglu.cuh"

namespace moesaic::gpu {

// Two buffers, so one barrier for each 16 rows is enough. The padding spreads the rows over the banks.
struct alignas(16) EpilogueStaging {
  uint16_t values[2][16][2 * kSliceRows + 8];
};

template <class V>
using Sums = float[V::kSlices][V::kMaxN / 2];

template <class V>
class Epilogue {
 public:
  __device__ __forceinline__ Epilogue(const WgmmaArguments& arguments, EpilogueStaging& staging,
                                      const Tile& tile, int consumer)
      : arguments_(arguments),
        product_(arguments.product),
        staging_(staging),
        tile_(tile),
        consumer_(consumer) {
    // Otherwise the addresses that follow from it would be computed once, and take registers from the main
    // loop.
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread_));
    thread_ &= kWarpgroup - 1;
  }

  __device__ __forceinline__ void run(const Sums<V>& sums) {
    if (!V::kSumsRows && product_.bias) load_bias();
    if (product_.out.dtype == DType::Float32) return store_floats(sums);
    const DType dtype = V::kScaled ? product_.out.dtype : V::kDType;
    dtype == DType::Float16 ? store_rounded<Half>(sums) : store_rounded<BFloat16>(sums);
  }

 private:
  using Mode = FusedSwiglu::Mode;

  // The first of the two places in a slice whose sums this thread holds.
  __device__ __forceinline__ int held_m() const { return thread_ / kWarp * 16 + thread_ % kWarp / 4; }
  __device__ __forceinline__ int slice_start(int slice) const {
    return arguments_.slice_start(tile_, (V::kTakesTurns ? 0 : consumer_ * V::kSlices) + slice);
  }
  __device__ __forceinline__ int m_end() const { return min(product_.m, tile_.m + arguments_.tiling.m_step); }
  __device__ __forceinline__ void sync() const { named_barrier_sync(1 + consumer_, kWarpgroup); }

  __device__ __forceinline__ void load_bias() {
#pragma unroll
    for (int i = 0; i < 2 * V::kSlices; ++i)
      bias_[i / 2][i % 2] =
          product_.bias_of(tile_.group, min(slice_start(i / 2) + held_m() + i % 2 * 8, product_.m - 1));
  }

  // Adding a bias of zero still turns -0 into 0, as the other kernels do.
  __device__ __forceinline__ float result(const Sums<V>& sums, int slice, int index) const {
    return sums[slice][index] + bias_[slice][index / 2 % 2];
  }

  // Eight lanes fill a sector, so these need no staging.
  __device__ __forceinline__ void store_floats(const Sums<V>& sums) const {
    const int n = thread_ % kWarp % 4 * 2;
    const int m = slice_start(0) + held_m();
    const int columns = m_end() - m;
    const int rows = tile_.n.count - n;
    float* to = static_cast<float*>(product_.out.data) +
                product_.out_row(tile_.group, tile_.n.first + n) * product_.m + m;
#pragma unroll
    for (int i = 0; i < V::kMaxN / 4; ++i) {
      if (i / 2 * 8 + i % 2 >= rows) break;
#pragma unroll
      for (int j = 0; j < 2 * V::kSlices; ++j) {
        const int column = j / 2 * kSliceRows + j % 2 * 8;
        if (column < columns) to[column] = result(sums, j / 2, i / 2 * 4 + j % 2 * 2 + i % 2);
      }
      to += int64_t{product_.m} * (i % 2 == 0 ? 1 : 7);
    }
  }

  template <class T>
  __device__ __forceinline__ void store_rounded(const Sums<V>& sums) const {
    uint32_t pairs[V::kSlices][V::kMaxN / 4];
#pragma unroll
    for (int slice = 0; slice < V::kSlices; ++slice) {
#pragma unroll
      for (int i = 0; i < V::kMaxN / 4; ++i)
        pairs[slice][i] = pack_pair<T>(result(sums, slice, 2 * i), result(sums, slice, 2 * i + 1));
    }
    if (product_.swiglu.mode == Mode::Backward) prefetch_hidden();
    sync();
#pragma unroll 1
    for (int chunk = 0; chunk * 16 < tile_.n.count; ++chunk) {
      auto& buffer = staging_.values[chunk % 2];
      const int lane = thread_ % kWarp;
      const uint32_t to =
          shared_address(&buffer[lane / 16 * 8 + lane % 8][thread_ / kWarp * 16 + lane / 8 % 2 * 8]);
#pragma unroll
      for (int slice = 0; slice < V::kSlices; ++slice) {
        stmatrix_x4_trans(to + slice * kStepBytes, pairs[slice]);
        // Registers cannot be indexed at run time, so the next rows move up.
#pragma unroll
        for (int i = 4; i < V::kMaxN / 4; ++i) pairs[slice][i - 4] = pairs[slice][i];
      }
      sync();
      finish_row(reinterpret_cast<const T*>(buffer[thread_ / 8]), chunk * 16 + thread_ / 8);
      __syncwarp();
    }
  }

  // Eight threads share a row.
  template <class T>
  __device__ __forceinline__ void finish_row(const T* staged, int n) const {
    const int64_t row = product_.out_row(tile_.group, tile_.n.first + n);
    if constexpr (V::kSlices == 2 && !V::kSumsRows) {
      if (product_.swiglu.mode == Mode::Forward) return activate_row(staged, row, n < tile_.n.count);
      if constexpr (!V::kScaled) {
        if (product_.swiglu.mode == Mode::Backward) return differentiate_row(staged, row, n < tile_.n.count);
      }
    }
    if (n >= tile_.n.count) return;
    T* to = static_cast<T*>(product_.out.data) + row * product_.m + slice_start(0);
    const int columns = m_end() - slice_start(0);
    if ((product_.m * sizeof(T) | reinterpret_cast<uintptr_t>(product_.out.data)) % 16 != 0) {
#pragma unroll 4
      for (int m = thread_ % 8; m < min(columns, V::kSlices * kSliceRows); m += 8) to[m] = staged[m];
      return;
    }
#pragma unroll
    for (int slice = 0; slice < V::kSlices; ++slice) {
      const int m = slice * kSliceRows + thread_ % 8 * 8;
      if (m < columns) Vector<T>::load(staged + m).store(to + m);
    }
  }

  template <class T>
  __device__ __forceinline__ void activate_row(const T* staged, int64_t row, bool is_live) const {
    const int width = product_.m / 2;
    const int m = slice_start(0) + thread_ % 8 * 8;
    if (!is_live || m >= width) return;
    const auto gate = Vector<T>::load(staged + thread_ % 8 * 8);
    const auto up = Vector<T>::load(staged + kSliceRows + thread_ % 8 * 8);
    if (T* hidden = static_cast<T*>(product_.out.data)) {
      gate.store(hidden + row * product_.m + m);
      up.store(hidden + row * product_.m + width + m);
    }
    const Activation activation{product_.swiglu.limit};
    activate(activation, gate, up, row).store(static_cast<T*>(product_.swiglu.activated) + row * width + m);
  }

  __device__ __forceinline__ void prefetch_hidden() const {
    const auto* hidden = static_cast<const uint16_t*>(product_.swiglu.hidden);
    const int m = min(tile_.m + thread_ % 2 * kSliceRows, product_.m - 1) + thread_ / 2 % 2 * product_.m;
#pragma unroll 1
    for (int n = thread_ / 4; n < tile_.n.count; n += kWarpgroup / 4)
      prefetch_to_l2(hidden + int64_t{tile_.n.first + n} * 2 * product_.m + m);
  }

  template <class T>
  __device__ __forceinline__ void differentiate_row(const T* staged, int64_t row, bool is_live) const {
    const FusedSwiglu& swiglu = product_.swiglu;
    const Activation activation{swiglu.limit};
    const int first = tile_.m + thread_ % 8 * 8;
    const int64_t gates = row * 2 * product_.m + first;
    const int columns = is_live ? product_.m - first : 0;
    const float weight = is_live ? load_float(swiglu.weights, swiglu.weights_dtype, row) : 0;
    Vector<T> hidden[2][2] = {};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i / 2 * kSliceRows < columns)
        hidden[i / 2][i % 2] = Vector<T>::load(static_cast<const T*>(swiglu.hidden) + gates +
                                               i / 2 * kSliceRows + i % 2 * product_.m);
    }
    float dot = 0;
#pragma unroll
    for (int slice = 0; slice < 2; ++slice) {
      const int m = slice * kSliceRows;
      if (m >= columns) break;
      const auto &gate = hidden[slice][0], &up = hidden[slice][1];
      store_swiglu_gradient<true>(activation, gate, up, weight, Vector<T>::load(staged + m + thread_ % 8 * 8),
                                  static_cast<T*>(swiglu.grad_hidden) + gates + m, product_.m, 8, dot);
      if (swiglu.activated == nullptr) continue;
      const auto plain = activate(activation, gate, up, row);
      Vector<T>::generate([&](int i) {
        return plain[i] * weight;
      }).store(static_cast<T*>(swiglu.activated) + row * product_.m + first + m);
    }
    dot = reduce_lanes<8>(dot, Sum{});
    if (swiglu.dots != nullptr && columns > 0 && thread_ % 8 == 0)
      swiglu.dots[tile_.m / FusedSwiglu::kDotColumns * product_.groups.given.rows + row] = dot;
  }

  const WgmmaArguments& arguments_;
  const Product& product_;
  EpilogueStaging& staging_;
  const Tile& tile_;
  int consumer_;
  int thread_;
  float bias_[V::kSlices][2] = {};
};

}  // namespace moesaic::gpu

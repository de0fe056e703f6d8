// How a consumer warpgroup of the wgmma kernel writes its results.
//
// A lane holds neighbours along n, and the result has m along its rows. So the sums are rounded and go
// through shared memory 16 rows at a time, transposed by stmatrix. Each thread then has one 128-bit vector of
// each slice, of one row.
#pragma once

#include "cuda/ptx/named_barrier.cuh"
#include "ops/gemm/cuda/swiglu_rows.cuh"
#include "ops/gemm/cuda/wgmma_pipeline.cuh"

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

  // What the tile's epilogue will read, before its products start.
  static __device__ __forceinline__ void prefetch(const WgmmaArguments& arguments, const Tile& tile) {
    if constexpr (kCanFuse && !V::kScaled) {
      if (arguments.product.swiglu.mode == Mode::Backward)
        prefetch_hidden<V::kTileSlices, kWarpgroup>(arguments.product, tile);
    }
  }

  __device__ __forceinline__ void run(const Sums<V>& sums) {
    if (!V::kSumsRows && product_.bias) load_bias();
    if (product_.out.dtype == DType::Float32) return store_floats(sums);
    const DType dtype = V::kScaled ? product_.out.dtype : V::kDType;
    dtype == DType::Float16 ? store_rounded<Half>(sums) : store_rounded<BFloat16>(sums);
  }

 private:
  using Mode = FusedSwiglu::Mode;
  static constexpr bool kCanFuse = V::kSlices == 2 && !V::kSumsRows;

  __device__ __forceinline__ Mode mode() const { return kCanFuse ? product_.swiglu.mode : Mode::None; }
  // Where this thread's vector starts in a slice's part of a row.
  __device__ __forceinline__ int vector() const { return thread_ % 8 * 8; }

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
    const auto pair = [&](int slice, int index) {
      return pack_pair<T>(result(sums, slice, 2 * index), result(sums, slice, 2 * index + 1));
    };
    sync();
    const bool aligned = (product_.m * sizeof(T) | reinterpret_cast<uintptr_t>(product_.out.data)) % 16 == 0;
    if (mode() == Mode::None && aligned) return store_vectors<T>(pair);
    if (mode() == Mode::None)
      return for_each_row<T>(pair, [&](const T* staged, int n) { store_elements(staged, n); });
    if constexpr (kCanFuse) {
      if (mode() == Mode::Forward)
        return for_each_row<T>(pair, ActivatedRows<T>(product_, tile_, slice_start(0) + vector()));
      if constexpr (!V::kScaled)
        for_each_row<T>(pair, DifferentiatedRows<T>(product_, tile_, slice_start(0), vector(), thread_ / 8));
    }
  }

  // Returns the thread's vector of the first slice, in its row of the 16. The second slice's lies 64 further
  // on.
  template <class T>
  __device__ __forceinline__ const T* transpose(int chunk, const uint32_t (&pairs)[V::kSlices][4]) const {
    auto& buffer = staging_.values[chunk % 2];
    const int lane = thread_ % kWarp;
    const uint32_t to =
        shared_address(&buffer[lane / 16 * 8 + lane % 8][thread_ / kWarp * 16 + lane / 8 % 2 * 8]);
#pragma unroll
    for (int slice = 0; slice < V::kSlices; ++slice) stmatrix_x4<true>(to + slice * kStepBytes, pairs[slice]);
    sync();
    return reinterpret_cast<const T*>(buffer[thread_ / 8]) + vector();
  }

  template <class T, class Pair>
  __device__ __forceinline__ void store_vectors(const Pair& pair) const {
    const int m = slice_start(0) + vector();
    const int columns = m_end() - m;
    const int rows = tile_.n.count - thread_ / 8;
    T* to = static_cast<T*>(product_.out.data) +
            product_.out_row(tile_.group, tile_.n.first + thread_ / 8) * product_.m + m;
#pragma unroll
    for (int chunk = 0; chunk < V::kMaxN / 16; ++chunk) {
      if (16 * chunk >= tile_.n.count) break;
      uint32_t pairs[V::kSlices][4];
#pragma unroll
      for (int i = 0; i < 4 * V::kSlices; ++i) pairs[i / 4][i % 4] = pair(i / 4, 4 * chunk + i % 4);
      const T* staged = transpose<T>(chunk, pairs);
      Vector<T> values[V::kSlices];
#pragma unroll
      for (int slice = 0; slice < V::kSlices; ++slice)
        values[slice] = Vector<T>::load(staged + slice * kSliceRows);
#pragma unroll
      for (int slice = 0; slice < V::kSlices; ++slice)
        store_if(16 * chunk < rows && slice * kSliceRows < columns, to + slice * kSliceRows,
                 values[slice].words);
      to += 16 * int64_t{product_.m};
    }
  }

  // For work that is too long to unroll. Rounding all sums first frees half their registers for it.
  template <class T, class Pair, class Finish>
  __device__ __forceinline__ void for_each_row(const Pair& pair, Finish finish) const {
    constexpr int kChunks = V::kMaxN / 16;
    uint32_t pairs[kChunks][V::kSlices][4];
#pragma unroll
    for (int i = 0; i < 4 * kChunks * V::kSlices; ++i)
      pairs[i / 4 % kChunks][i / (4 * kChunks)][i % 4] = pair(i / (4 * kChunks), i % (4 * kChunks));
    if constexpr (requires { finish.start(); }) finish.start();
#pragma unroll 1
    for (int chunk = 0; chunk * 16 < tile_.n.count; ++chunk) {
      finish(transpose<T>(chunk, pairs[0]), chunk * 16 + thread_ / 8);
      // Registers cannot be indexed at run time, so the next rows move up.
#pragma unroll
      for (int i = 0; i < 4 * V::kSlices * (kChunks - 1); ++i) {
        const int later = i / (4 * V::kSlices) + 1;
        pairs[later - 1][i / 4 % V::kSlices][i % 4] = pairs[later][i / 4 % V::kSlices][i % 4];
      }
      __syncwarp();
    }
  }

  // Eight neighbouring threads take turns along the row.
  template <class T>
  __device__ __forceinline__ void store_elements(const T* staged, int n) const {
    if (n >= tile_.n.count) return;
    T* to = static_cast<T*>(product_.out.data) +
            product_.out_row(tile_.group, tile_.n.first + n) * product_.m + slice_start(0);
    const int columns = min(m_end() - slice_start(0), V::kSlices * kSliceRows);
#pragma unroll 4
    for (int m = thread_ % 8; m < columns; m += 8) to[m] = staged[m - vector()];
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

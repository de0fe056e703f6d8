// SwiGLU and its gradient in the epilogue of the wgmma kernel. A thread is handed one row in 16, as a 128-bit
// vector of each of two slices, and works on them with the code, and so the bits, of SwiGLU's own kernels.
#pragma once

#include "cuda/ptx/memory.cuh"
#include "ops/gemm/cuda/scheduler.cuh"
#include "shared/cuda/swiglu.cuh"

namespace moesaic::gpu {

// The slices hold gates and their partners.
template <class T>
class ActivatedRows {
 public:
  __device__ __forceinline__ ActivatedRows(const Product& product, const Tile& tile, int m)
      : product_(product), tile_(tile), m_(m) {}

  __device__ __forceinline__ void operator()(const T* staged, int n) const {
    const int width = product_.m / 2;
    if (n >= tile_.n.count || m_ >= width) return;
    const int64_t row = tile_.n.first + n;
    const auto gate = Vector<T>::load(staged);
    const auto up = Vector<T>::load(staged + kSliceRows);
    if (T* hidden = static_cast<T*>(product_.out.data)) {
      gate.store(hidden + row * product_.m + m_);
      up.store(hidden + row * product_.m + width + m_);
    }
    activate({product_.swiglu.limit}, gate, up, row)
        .store(static_cast<T*>(product_.swiglu.activated) + row * width + m_);
  }

 private:
  const Product& product_;
  const Tile& tile_;
  int m_;
};

// Brings the tile's gates and their partners into L2. kThreads threads call it.
template <int kSlices, int kThreads>
__device__ __forceinline__ void prefetch_hidden(const Product& product, const Tile& tile) {
  const int own = threadIdx.x % kThreads;
  const auto* hidden = static_cast<const uint16_t*>(product.swiglu.hidden);
  const int m = min(tile.m + own % kSlices * kSliceRows, product.m - 1) + own / kSlices % 2 * product.m;
#pragma unroll 1
  for (int n = own / (2 * kSlices); n < tile.n.count; n += kThreads / (2 * kSlices))
    prefetch_to_l2(hidden + int64_t{tile.n.first + n} * 2 * product.m + m);
}

// The slices hold the gradient of the activation. Each row's other inputs are loaded while the one before is
// worked on.
template <class T>
class DifferentiatedRows {
 public:
  __device__ __forceinline__ DifferentiatedRows(const Product& product, const Tile& tile, int first_m,
                                                int vector, int first_n)
      : product_(product), swiglu_(product.swiglu), tile_(tile), m_(first_m + vector), first_n_(first_n) {}

  __device__ __forceinline__ void start() { next_ = load(first_n_); }

  __device__ __forceinline__ void operator()(const T* staged, int n) {
    const Inputs inputs = next_;
    next_ = load(n + 16);
    float dot = 0;
    if (n < tile_.n.count) {
      // Without a limit, the compiler drops a quarter of the work.
      dot = swiglu_.limit < kInfinity ? differentiate({swiglu_.limit}, inputs, staged, n)
                                      : differentiate({}, inputs, staged, n);
    }
    dot = reduce_lanes<8>(dot, Sum{});
    if (swiglu_.dots != nullptr && n < tile_.n.count && m_ < product_.m && m_ % kSliceRows == 0)
      swiglu_.dots[m_ / FusedSwiglu::kDotColumns * product_.groups.given.rows + tile_.n.first + n] = dot;
  }

 private:
  struct Inputs {
    Vector<T> gates[2];
    Vector<T> ups[2];
    float weight;
  };

  // Places outside the tile repeat others, so that no load needs a branch.
  __device__ __forceinline__ Inputs load(int n) const {
    const int64_t row = max(tile_.n.first + min(n, tile_.n.count - 1), 0);
    const T* hidden = static_cast<const T*>(swiglu_.hidden) + row * 2 * product_.m;
    Inputs inputs;
#pragma unroll
    for (int slice = 0; slice < 2; ++slice) {
      const int m = min(m_ + slice * kSliceRows, product_.m - 8);
      inputs.gates[slice] = Vector<T>::load(hidden + m);
      inputs.ups[slice] = Vector<T>::load(hidden + product_.m + m);
    }
    inputs.weight = swiglu_.weights[row];
    return inputs;
  }

  __device__ __forceinline__ float differentiate(const Activation& activation, const Inputs& inputs,
                                                 const T* staged, int n) const {
    const int64_t row = tile_.n.first + n;
    float dot = 0;
#pragma unroll
    for (int slice = 0; slice < 2; ++slice) {
      const int m = m_ + slice * kSliceRows;
      if (m >= product_.m) break;
      const auto plain = store_swiglu_gradient<true>(
          activation, inputs.gates[slice], inputs.ups[slice], inputs.weight,
          Vector<T>::load(staged + slice * kSliceRows),
          static_cast<T*>(swiglu_.grad_hidden) + row * 2 * product_.m + m, product_.m, 8, dot);
      store_if(swiglu_.activated != nullptr, static_cast<T*>(swiglu_.activated) + row * product_.m + m,
               Vector<T>::generate([&](int i) { return plain[i] * inputs.weight; }).words);
    }
    return dot;
  }

  const Product& product_;
  const FusedSwiglu& swiglu_;
  const Tile& tile_;
  int m_;
  int first_n_;
  Inputs next_ = {};
};

}  // namespace moesaic::gpu

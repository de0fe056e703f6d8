// SwiGLU on a vector. The fused and the plain kernel both call this, which is why their bits agree.
#pragma once

#include "cuda/vector.cuh"
#include "shared/swiglu.h"

namespace moesaic::gpu {

template <class T, int N>
__device__ __forceinline__ Vector<T, N> multiply(Vector<T, N> a, const Vector<T, N>& b) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    // One packed instruction a pair. The addend is -0, which leaves every product as it is.
#pragma unroll
    for (int w = 0; w < a.kWords; ++w) {
      asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a.words[w]) : "r"(b.words[w]), "r"(0x80008000U));
    }
    return a;
  } else {
    return Vector<T, N>::generate([&](int i) { return a[i] * b[i]; });
  }
}

template <class T, int N>
__device__ __forceinline__ Vector<T, N> activate(const Activation& activation, Vector<T, N> gate,
                                                 Vector<T, N> up, int64_t row) {
  using V = Vector<T, N>;
  if (activation.is_limited()) {
    gate = V::generate([&](int i) { return activation.capped_gate(gate[i]); });
    up = V::generate([&](int i) { return activation.capped_up(up[i]); });
  }
  const V product = multiply(V::generate([&](int i) { return silu(gate[i]); }), up);
  if (!activation.weights) return product;
  const float weight = load_float(activation.weights.rows.at(row), activation.weights.dtype, 0);
  return V::generate([&](int i) { return product[i] * weight; });
}

// Writes `count` gradients of gates, and `width` further on those of their partners. Adds the vector's part
// of the gradient of the row's weight to `grad_weight`, and returns what `activate` gives without a weight.
template <bool kAligned, class T>
__device__ __forceinline__ Vector<T> store_swiglu_gradient(const Activation& activation,
                                                           const Vector<T>& gate, const Vector<T>& up,
                                                           float weight, const Vector<T>& grad, T* grad_gate,
                                                           int64_t width, int64_t count, float& grad_weight) {
  SwigluGradient<float> grads[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    grads[i] = swiglu_gradient(activation, gate[i], up[i], weight, grad[i]);
    grad_weight += grads[i].weight;
  }
  store_vector<kAligned>(grad_gate, Vector<T>::generate([&](int i) { return grads[i].gate; }), count);
  store_vector<kAligned>(grad_gate + width, Vector<T>::generate([&](int i) { return grads[i].up; }), count);
  return multiply(Vector<T>::generate([&](int i) { return grads[i].activated; }),
                  Vector<T>::generate([&](int i) { return grads[i].capped_up; }));
}

}  // namespace moesaic::gpu

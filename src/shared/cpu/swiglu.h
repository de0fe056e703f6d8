// SwiGLU along a row, for `swiglu` and `swiglu_quantize` alike.
#pragma once

#include "cpu/pairs.h"
#include "shared/swiglu.h"

namespace moesaic::cpu {
inline namespace MOESAIC_ISA {

// SiLU, rounded to T. A 16-bit T has a table of every value: real gates use a few KiB of it, and a lookup
// beats the exponential.
template <class T>
class Silu {
 public:
  Silu() {
    for (uint32_t first = 0; first < 1 << 16; first += kLanes) {
      store_lanes(table_ + first, narrow(Bits(lane_indices()) + first));
      store(table_ + first, silu(load(table_ + first)));
    }
  }

  MOESAIC_HOST_DEVICE Pair<T> operator()(const T* gates, int count) const {
    T padded[kPairLanes];
    if (count < kPairLanes) {
      store_lanes(padded, load_lanes<Words>(gates, count));
      gates = padded;
    }
    return unpack<T>(look_up<kPairLanes>(gates));
  }

 private:
  // Lane by lane, which beats a gather instruction on Zen 3. Loads are the limit, so each fetches two gates.
  template <int kCount>
  MOESAIC_HOST_DEVICE auto look_up(const T* gates) const {
    if constexpr (kCount > 8) {
      return concatenate(look_up<kCount / 2>(gates), look_up<kCount / 2>(gates + kCount / 2));
    } else {
      using Eight = uint16_t __attribute__((vector_size(16)));
      Eight values{};
      for (int i = 0; i < 8; i += 2) {
        uint32_t two;
        std::memcpy(&two, gates + i, sizeof(two));
        values[i] = table_[two & 0xffffU].bits;
        values[i + 1] = table_[two >> 16].bits;
      }
      return values;
    }
  }

  T table_[1 << 16];
};

template <>
class Silu<float> {
 public:
  MOESAIC_HOST_DEVICE Pair<float> operator()(const float* gates, int count) const {
    return load_pair(gates, count).map([](Floats gate) { return silu(gate); });
  }
};

// Gates above the limit all have one SiLU, `at_limit`, so the others can be looked up where they lie.
template <class T>
MOESAIC_HOST_DEVICE Pair<T> limited_product(const Activation& activation, const Silu<T>& table,
                                            Floats at_limit, const T* gate, const T* up, int count) {
  const Pair<T> gates = load_pair(gate, count);
  const Pair<T> ups = load_pair(up, count).map([&](Floats x) { return activation.capped_up(x); });
  if constexpr (sizeof(T) == 4)
    return gates.map([&](Floats x) { return silu(activation.capped_gate(x)); }) * ups;
  const Pair<T> unlimited = table(gate, count);
  return Pair<T>{gates.first > activation.limit ? at_limit : unlimited.first,
                 gates.second > activation.limit ? at_limit : unlimited.second} *
         ups;
}

// A row of an input, and the row after it to prefetch.
template <class T>
struct InputRow {
  const T* x;
  const T* next;
  int64_t width;  // of the result
  float weight;
};

// Writes `size` results to `y`, from `column` on. The arguments are copies, which stores cannot alias.
template <class T>
void activate(const Activation activation, const InputRow<T> row, int64_t column, int64_t size, T* y) {
  static const Silu<T> silu;
  const T* gate = row.x + column;
  const T* up = gate + row.width;
  const T* ahead = row.next + 2 * column;
  const float weight = row.weight;
  const bool weighted = static_cast<bool>(activation.weights);
  const auto write = [&](const auto& product_at) {
    for_each_pair(size, [=](int64_t i, int count) {
      prefetch(ahead + 2 * i);  // at twice the pace, to cover both gate and up
      const Pair<T> product = product_at(i, count);
      store(y + i, weighted ? rounded(product) * weight : product, count);
    });
  };
  if (activation.is_limited()) {
    const Floats at_limit = rounded<T>(moesaic::silu(rounded<T>(splat(activation.limit))));
    write([=](int64_t i, int count) {
      return limited_product(activation, silu, at_limit, gate + i, up + i, count);
    });
  } else {
    write([=](int64_t i, int count) { return silu(gate + i, count) * load_pair(up + i, count); });
  }
}

}  // namespace MOESAIC_ISA
}  // namespace moesaic::cpu

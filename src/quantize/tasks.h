// The quantization kernels' arguments, and the arithmetic that both back ends must do alike.
#pragma once

#include "core/backend.h"
#include "core/rows.h"

namespace moesaic {

// Rows come in blocks of `capacity`, one block per expert. Without counts there is one block, all live.
struct LiveRows {
  Values counts;
  int64_t experts;
  int64_t capacity;

  MOESAIC_SHARED int64_t total() const { return experts * capacity; }
  MOESAIC_SHARED int64_t count(int64_t expert) const {
    return counts ? clamped<int64_t>(counts.index(expert), 0, capacity) : capacity;
  }
  MOESAIC_SHARED bool is_live(int64_t row) const { return !counts || row % capacity < count(row / capacity); }
};

struct Activation {
  float limit = kInfinity;
  Values weights;

  MOESAIC_SHARED bool is_limited() const { return limit < kInfinity; }
  template <class F>
  MOESAIC_SHARED F capped_gate(F gate) const {
    return smaller(gate, Math<F>::splat(limit));
  }
  template <class F>
  MOESAIC_SHARED F capped_up(F up) const {
    return clamped(up, Math<F>::splat(-limit), Math<F>::splat(limit));
  }
};

template <class F>
MOESAIC_SHARED F silu(F gate) {
  return gate * sigmoid(gate);
}

template <class F>
struct SwigluGradient {
  F gate;
  F up;
  F weight;  // still to be summed over the row
};

template <class F>
MOESAIC_SHARED SwigluGradient<F> swiglu_gradient(const Activation& activation, F gate, F up, float weight,
                                                 F grad) {
  const F capped_gate = activation.capped_gate(gate);
  const F capped_up = activation.capped_up(up);
  const F opening = sigmoid(capped_gate);
  const F activated = capped_gate * opening;
  const F slope = Math<F>::fma(activated, 1.F - opening, opening);
  const F weighted = grad * weight;
  return {gate > activation.limit ? F{} : weighted * capped_up * slope,
          magnitude(up) > activation.limit ? F{} : weighted * activated, grad * activated * capped_up};
}

struct GroupScale {
  float scale;       // NaN for a group that is not finite
  float multiplier;  // takes values to codes

  MOESAIC_SHARED bool is_finite() const { return scale == scale; }
};

struct Encoding {
  bool int8;
  bool pow2;
  bool toward_zero;
  float eps;

  MOESAIC_SHARED GroupScale scale_for(float largest) const {
    if (!(largest < kInfinity)) return {kNaN, 0};
    const float size = larger(largest, eps);
    const float scale = size * (int8 ? 1.F / 127 : 1.F / 448);
    if (!pow2) return {scale, (int8 ? 127.F : 448.F) / size};
    const uint32_t exponent = (bit_cast<uint32_t>(scale) + 0x7fffffU) & 0x7f800000U;
    return {bit_cast<float>(exponent), bit_cast<float>((254U << 23) - exponent)};
  }
};

inline constexpr int kExponentsPerWord = 4;

// Where scales go, with strides in 4-byte words.
struct ScaleWriter {
  uint32_t* words;
  int64_t expert_stride;
  int64_t row_stride;
  int64_t group_stride;
  int groups;
  bool packed;

  MOESAIC_SHARED uint32_t* word(int64_t expert, int64_t row, unsigned group) const {
    return words + expert * expert_stride + row * row_stride +
           (packed ? group / kExponentsPerWord : group) * group_stride;
  }
  MOESAIC_SHARED void write(int64_t expert, int64_t row, int group, float scale) const {
    write(word(expert, row, group), group, scale);
  }
  MOESAIC_SHARED void write(uint32_t* own_word, int group, float scale) const {
    const auto bits = bit_cast<uint32_t>(scale);
    if (!packed) {
      *own_word = bits;
      return;
    }
    auto* bytes = reinterpret_cast<uint8_t*>(own_word);
    const int own = group % kExponentsPerWord;
    bytes[own] = static_cast<uint8_t>(bits >> 23);
    for (int spare = 1; spare < kExponentsPerWord; ++spare) {
      if (group == groups - 1 && spare > own) bytes[spare] = 0;
    }
  }
};

struct ScaleReader {
  Rows rows;
  int64_t group_stride;
  bool packed;

  MOESAIC_SHARED float read(int64_t row, int64_t group) const {
    const uint32_t word = rows.at<uint32_t>(row)[(packed ? group / kExponentsPerWord : group) * group_stride];
    if (!packed) return bit_cast<float>(word);
    const uint32_t exponent = (word >> (group % kExponentsPerWord * 8)) & 0xffU;
    if (exponent == 0xffU) return kNaN;
    return exponent == 0 ? 0x1p-127F : bit_cast<float>(exponent << 23);
  }
};

struct QuantizeTask {
  Rows x;
  DType dtype;
  bool fused;
  Activation activation;
  LiveRows live;
  int64_t width;  // of the codes
  int group_shift;
  Encoding encoding;
  uint8_t* codes;
  ScaleWriter scales;

  template <Backend>
  void run(const Context& context) const;
};

struct SwigluTask {
  Rows x;
  DType dtype;
  Activation activation;
  LiveRows live;
  int64_t width;  // of y
  void* y;

  template <Backend>
  void run(const Context& context) const;
};

struct SwigluBackwardTask {
  SwigluTask forward;
  Rows grad_y;
  void* grad_x;
  float* grad_weights;

  template <Backend>
  void run(const Context& context) const;
};

struct DequantizeTask {
  Rows codes;
  bool int8;
  ScaleReader scales;
  LiveRows live;
  int64_t width;
  int group_shift;
  DType dtype;
  void* x;

  template <Backend>
  void run(const Context& context) const;
};

}  // namespace moesaic

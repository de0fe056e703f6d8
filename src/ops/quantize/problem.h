// The quantization kernels' arguments.
#pragma once

#include "core/backend.h"
#include "shared/group_scale.h"
#include "shared/swiglu.h"

namespace moesaic {

// Rows come in blocks of `capacity`, one block per expert. Without counts there is one block, all live.
// A count outside [0, capacity], which only CUDA lets through, leaves no row live and makes all results NaN.
struct LiveRows {
  Values counts;
  int64_t experts;
  int64_t capacity;

  MOESAIC_HOST_DEVICE int64_t total() const { return experts * capacity; }
  MOESAIC_HOST_DEVICE int64_t count(int64_t expert) const { return counts ? counts.index(expert) : capacity; }
  MOESAIC_HOST_DEVICE bool is_valid(int64_t count) const {
    return static_cast<uint64_t>(count) <= static_cast<uint64_t>(capacity);
  }
  MOESAIC_HOST_DEVICE bool is_live(int64_t row) const {
    return !counts || (is_valid(count(row / capacity)) && row % capacity < count(row / capacity));
  }
  // What the results of a row that is not live are filled with.
  MOESAIC_HOST_DEVICE float filler(int64_t row) const { return is_valid(count(row / capacity)) ? 0 : kNaN; }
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
  // The TMA layouts have up to 3 words of padding after each column, and a matmul reads them.
  int padding;
  int64_t
      padded_columns;  // over all experts; the very last is left out if the output ends before its padding

  MOESAIC_HOST_DEVICE void zero_padding(int64_t column) const {
    for (int i = 1; i <= padding; ++i) words[(column + 1) * group_stride - i] = 0;
  }
  MOESAIC_HOST_DEVICE uint32_t* word(int64_t expert, int64_t row, unsigned group) const {
    return words + expert * expert_stride + row * row_stride +
           (packed ? group / kExponentsPerWord : group) * group_stride;
  }
  MOESAIC_HOST_DEVICE void write(int64_t expert, int64_t row, int group, float scale) const {
    write(word(expert, row, group), group, scale);
  }
  MOESAIC_HOST_DEVICE void write(uint32_t* own_word, int group, float scale) const {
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
  int64_t groups;

  // Scales for 1, 2 and 4 groups all pack into one word, so their shape cannot show a wrong group size. Their
  // bytes do: a group's is never 0, and a spare one always is.
  MOESAIC_HOST_DEVICE bool is_ambiguous() const {
    return packed && groups <= kExponentsPerWord && groups != 3;
  }
  MOESAIC_HOST_DEVICE bool fits_groups(uint32_t word) const {
    const uint32_t from_last = word >> (8 * (groups - 1));
    return from_last <= 0xffU && (from_last != 0 || groups == 1);
  }
  MOESAIC_HOST_DEVICE float read(int64_t row, int64_t group) const {
    const uint32_t word = rows.at<uint32_t>(row)[(packed ? group / kExponentsPerWord : group) * group_stride];
    if (!packed) return bit_cast<float>(word);
    const uint32_t exponent = (word >> (group % kExponentsPerWord * 8)) & 0xffU;
    if (exponent == 0xffU || (is_ambiguous() && !fits_groups(word))) return kNaN;
    return exponent == 0 ? 0x1p-127F : bit_cast<float>(exponent << 23);
  }
};

struct QuantizeProblem {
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

struct SwigluProblem {
  Rows x;
  DType dtype;
  Activation activation;
  LiveRows live;
  int64_t width;  // of y
  void* y;

  template <Backend>
  void run(const Context& context) const;
};

struct SwigluBackwardProblem {
  SwigluProblem forward;
  Rows grad_y;
  void* grad_x;
  float* grad_weights;

  template <Backend>
  void run(const Context& context) const;
};

struct DequantizeProblem {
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

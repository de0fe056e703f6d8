// A row's logits as a list of keys and their counts. The CPU's radix passes run over it, since it is usually
// far shorter than the row.
#pragma once

#include <algorithm>

#include "ops/vocab/cpu/logit_row.h"

namespace moesaic::cpu {
inline namespace MOESAIC_ISA {

// The vector forms of KeyFormat::value and, for numbers, of KeyFormat::key.
MOESAIC_HOST_DEVICE Floats values_of(KeyFormat format, Bits keys) {
  if (format.dtype == DType::Float32) return bit_cast<Floats>(keys ^ (((keys >> 31) - 1U) | 0x80000000U));
  const Bits bits = keys >= 0x8000U ? keys ^ 0x8000U : keys ^ 0xffffU;
  return format.dtype == DType::BFloat16 ? bit_cast<Floats>(bits << 16) : from_halves(narrow(bits));
}
MOESAIC_HOST_DEVICE Bits keys_of(KeyFormat format, Floats logits) {
  if (format.dtype != DType::Float16) return ordered_key(logits) >> (32 - format.bits());
  const Bits bits = widen(to_halves(logits));
  return bits > 0x8000U ? bits ^ 0xffffU : bits | 0x8000U;
}

class KeyList {
 public:
  KeyList(const CpuListPlan& plan, uint32_t* scratch)
      : plan_(plan), keys_(scratch), counts_(scratch + plan.capacity) {}

  bool is_empty() const { return size_ == 0; }

  // Whether every logit from `lowest` on is listed.
  bool covers(float lowest) const { return lowest >= lowest_; }

  // Lists at least the logits that reach the k-th best, or all if `top_k` is 0.
  __attribute__((noinline)) void fill(const LogitRow& row, int top_k) {
    if (plan_.counts_values_for(top_k) || !list_from(row, top_k > 0 ? row.top_k_bound(top_k) : -kInfinity))
      list_distinct_values(row);
    pad();
  }

  // Lists only the logits in the range. A run of equal ones shares an entry, so all-equal rows stay short.
  __attribute__((noinline)) void fill_range(const LogitRow& row, Tempering tempering, ExponentRange range) {
    const KeyFormat format = row.format();
    int size = 0;
    row.scan(0, row.columns(), -kInfinity, [&](Floats logits) {
      const Ints held = range.holds(tempering.exponent(logits));
      if (lane_mask(held) == 0) return;
      const Bits keys = keys_of(format, logits);
      if (size > 0 && lane_mask(held & (keys != keys_[size - 1])) == 0) {
        counts_[size - 1] += __builtin_popcount(lane_mask(held));
        return;
      }
      for_each_lane(held, [&](int lane) {
        keys_[size] = keys[lane];
        counts_[size++] = 1;
      });
    });
    size_ = size;
    lowest_ = kNaN;
    pad();
  }

  // Calls `visit(keys, counts)`. Lanes past the end count 0 times.
  template <class Visit>
  __attribute__((flatten)) void for_each_vector(const Visit& visit) const {
    for (int i = 0; i < size_; i += kLanes) visit(load_lanes<Bits>(keys_ + i), load_lanes<Bits>(counts_ + i));
  }

 private:
  void pad() {
    store_lanes(keys_ + size_, Bits{});
    store_lanes(counts_ + size_, Bits{});
  }

  // Logits on the bound share one entry, so masked and all-equal rows stay short. Gives up, and returns
  // false, once counting values would be quicker.
  bool list_from(const LogitRow& row, float bound) {
    constexpr int kRun = 4096;
    const KeyFormat format = row.format();
    Ints on_bound{};
    int size = 0;
    for (int begin = 0; begin < row.columns(); begin += kRun) {
      if (plan_.counts_values && size > kRun) return false;
      row.scan(begin, smaller(begin + kRun, row.columns()), kNaN, [&](Floats logits) {
        on_bound -= logits == bound;
        if (lane_mask(logits > bound) == 0) return;
        const Bits keys = keys_of(format, logits);
        for_each_lane(logits > bound, [&](int lane) { keys_[size++] = keys[lane]; });
      });
    }
    std::fill_n(counts_, size, 1);
    keys_[size] = format.key(bound);
    counts_[size] = sum_lanes(on_bound);
    size_ = size + 1;
    lowest_ = bound;
    return true;
  }

  void list_distinct_values(const LogitRow& row) {
    uint32_t* histogram = counts_ + plan_.capacity;
    std::fill_n(histogram, CpuListPlan::kShortKeys, 0);
    const uint16_t* logits = row.shorts();
    const int columns = row.columns();
#pragma GCC unroll 8
    for (int i = 0; i < columns; ++i) ++histogram[logits[i]];
    int size = 0;
    for (uint32_t first = 0; first < CpuListPlan::kShortKeys; first += kLanes) {
      for_each_lane(load_lanes<Bits>(histogram + first) != 0U, [&](int lane) {
        keys_[size] = KeyFormat::of_short(first + lane);
        counts_[size++] = histogram[first + lane];
      });
    }
    size_ = size;
    lowest_ = -kInfinity;
  }

  CpuListPlan plan_;
  uint32_t* keys_;
  uint32_t* counts_;
  int size_ = 0;
  float lowest_ = kNaN;  // covers nothing
};

}  // namespace MOESAIC_ISA
}  // namespace moesaic::cpu

// The passes that the CPU runs on a token's logits where they lie, a vector at a time.
#pragma once

#include "cpu/simd.h"
#include "ops/vocab/problem.h"

namespace moesaic::cpu {
inline namespace MOESAIC_ISA {

// The sum of `to_mass` over the vectors `relative(i)` of numbers from 0 to 1. Vector units do not convert to
// 64-bit integers, so each mass is split exactly into a multiple of 2^21 and the rest, which are summed in
// 32-bit lanes. Those and their sum hold 1024 numbers.
template <class Relative>
MOESAIC_HOST_DEVICE uint64_t sum_masses(int count, const Relative& relative) {
  constexpr float kSplit = 0x1p21F;
  constexpr float kRounder = 0x1.8p23F;  // adding it leaves the nearest integer in the low bits
  Ints high_sum{};
  Ints low_sum{};
  for (int i = 0; i < count; ++i) {
    const Floats scaled = relative(i) * (kUnitMass / kSplit);
    const Floats high = scaled + kRounder;
    const Floats low = fma(scaled - (high - kRounder), splat(kSplit), splat(kRounder));
    high_sum += Ints(high) - bit_cast<int32_t>(kRounder);
    low_sum += Ints(low) - bit_cast<int32_t>(kRounder);
  }
  return sum_lanes(high_sum) * static_cast<int64_t>(kSplit) + sum_lanes(low_sum);
}

// The logits whose tempered exponents are above `low`, and up to `high`.
struct ExponentRange {
  float high;
  float low;

  Ints holds(Floats exponents) const { return (exponents > low) & (exponents <= high); }
};

struct MassesOutside {
  uint64_t above;
  uint64_t below;
};

class LogitRow {
 public:
  LogitRow(const Vocabulary& vocabulary, int64_t token)
      : data_(vocabulary.logits.at(token)), format_(vocabulary.format), columns_(vocabulary.columns) {}

  int columns() const { return columns_; }
  KeyFormat format() const { return format_; }
  float operator[](int column) const { return load_float(data_, format_.dtype, column); }
  const uint16_t* shorts() const { return static_cast<const uint16_t*>(data_); }

  // Calls `visit(logits)` on the vectors of columns [begin, end), the last one filled up with `padding`.
  template <class Visit>
  __attribute__((flatten)) void scan(int begin, int end, float padding, const Visit& visit) const {
    with_float_type(format_.dtype, [&](auto type) {
      const auto* logits = static_cast<const decltype(type)*>(data_) + begin;
      for_each_vector(end - begin, [&](int64_t i, int count) { visit(load(logits + i, count, padding)); });
    });
  }

  // The largest key, which is NaN's if there is one, or 0 for a shard without columns.
  uint32_t top_key() const {
    if (columns_ == 0) return 0;
    Floats top = splat(-kInfinity);
    Ints nan{};
    scan(0, columns_, -kInfinity, [&](Floats logits) {
      top = larger(top, logits);
      nan |= logits != logits;
    });
    return format_.key(lane_mask(nan) != 0 ? kNaN : max_lane(top));
  }

  // The sums over the logits from `lowest` on. None may be above `tempering.top`.
  MassSums sums(Tempering tempering, float lowest, bool with_entropy) const {
    MassSums sums{};
    for_each_block(tempering, lowest, [&](const Floats* exponents, const Floats* relative, int count) {
      sums.mass += sum_masses(count, [&](int i) { return relative[i]; });
      if (with_entropy)
        sums.entropy_sum += sum_masses(count, [&](int i) { return relative[i] * -exponents[i]; });
    });
    return sums;
  }

  MassesOutside masses_outside(Tempering tempering, ExponentRange range) const {
    MassesOutside masses{};
    for_each_block(tempering, -kInfinity, [&](const Floats* exponents, const Floats* relative, int count) {
      masses.above += sum_masses(count, [&](int i) { return exponents[i] > range.high ? relative[i] : 0; });
      masses.below += sum_masses(count, [&](int i) { return exponents[i] <= range.low ? relative[i] : 0; });
    });
    return masses;
  }

  // A logit that at least `k` reach, or -inf: the least of the maxima of k or more disjoint sets of columns.
  // About k ln k logits are above it.
  float top_k_bound(int k) const {
    const int runs = static_cast<int>(ceil_div(k, kLanes));
    const int length = columns_ / (runs * kLanes) * kLanes;
    if (length == 0) return -kInfinity;
    Floats least = splat(kInfinity);
    for (int run = 0; run < runs; ++run) {
      Floats best = splat(-kInfinity);
      scan(run * length, (run + 1) * length, -kInfinity, [&](Floats logits) { best = larger(best, logits); });
      least = smaller(least, best);
    }
    return -max_lane(-least);
  }

  uint32_t count_equal(int begin, int end, float logit) const {
    Ints equal{};
    scan(begin, end, kNaN, [&](Floats logits) { equal -= logits == logit; });
    return sum_lanes(equal);
  }

 private:
  static constexpr int kBlockVectors = 64;
  static_assert(kBlockVectors * kLanes <= 1024, "sum_masses would overflow");

  // Calls `visit(exponents, relative, count)` on blocks of `count` vectors, with the logits under `lowest`
  // masked. One loop would be a single long chain of dependent instructions, and a third slower than these.
  template <class Visit>
  __attribute__((flatten)) void for_each_block(Tempering tempering, float lowest, const Visit& visit) const {
    for (int first = 0; first < columns_; first += kBlockVectors * kLanes) {
      Floats exponents[kBlockVectors];
      Floats relative[kBlockVectors];
      int count = 0;
      scan(first, smaller(first + kBlockVectors * kLanes, columns_), -kInfinity, [&](Floats logits) {
        exponents[count++] = tempering.exponent(logits >= lowest ? logits : splat(-kInfinity));
      });
      for (int i = 0; i < count; ++i) relative[i] = Math<Floats>::exp2(exponents[i]);
      visit(exponents, relative, count);
    }
  }

  const void* data_;
  KeyFormat format_;
  int columns_;
};

}  // namespace MOESAIC_ISA
}  // namespace moesaic::cpu

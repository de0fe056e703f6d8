// The kept set is found without a sort, by radix select. Logits are compared as integer keys, and their
// probabilities are fixed-point masses. A radix pass fills a histogram of one digit, among the keys that have
// the digits found so far, and the bucket in which the count reaches k, or the mass reaches p, gives the next
// digit of the threshold.
//
// Every pass over a row yields a few integers, which add up (or take the maximum) over any split of the row.
// That is what makes threads, blocks and ranks agree to the bit.
#pragma once

#include <cfloat>

#include "core/formats.h"

namespace moesaic {

// A logit as an integer of its own width with the same order. Keys of numbers are above 0.
struct KeyFormat {
  DType dtype;

  MOESAIC_HOST_DEVICE int bits() const { return 8 * size_of(dtype); }
  static MOESAIC_HOST_DEVICE uint32_t of_short(uint32_t bits) {
    return bits > 0x8000U ? bits ^ 0xffffU : bits | 0x8000U;  // -0 joins +0
  }
  static MOESAIC_HOST_DEVICE uint32_t of(float logit) { return ordered_key(logit); }
  static MOESAIC_HOST_DEVICE uint32_t of(BFloat16 logit) { return of_short(logit.bits); }
  static MOESAIC_HOST_DEVICE uint32_t of(Half logit) { return of_short(logit.bits); }
  // Every NaN gets the largest key, so that a maximum finds it.
  MOESAIC_HOST_DEVICE uint32_t key(float value) const {
    if (value != value) return 0xffffffffU >> (32 - bits());
    return with_float_type(dtype, [&](auto type) { return of(from_float<decltype(type)>(value)); });
  }
  // Key 0, which stands for no logit at all, gives -inf.
  MOESAIC_HOST_DEVICE float value(uint32_t key) const {
    if (key == 0) return -kInfinity;
    if (dtype == DType::Float32) return key_value(key);
    const auto bits = static_cast<uint16_t>(key >= 0x8000U ? key ^ 0x8000U : key ^ 0xffffU);
    return dtype == DType::BFloat16 ? to_float(BFloat16{bits}) : to_float(Half{bits});
  }
};

// The best logit has this mass. 2^21 of them still fit a signed 64-bit sum, and rounding as many small ones
// moves the total by under 5e-7.
inline constexpr float kUnitMass = 0x1p41F;

MOESAIC_HOST_DEVICE uint64_t to_mass(float relative) {
#ifdef __CUDA_ARCH__
  return __float2ull_rn(relative * kUnitMass);
#else
  return std::llrint(relative * kUnitMass);
#endif
}

// Turns a logit into the base-2 exponent of its probability, relative to the best.
struct Tempering {
  float top;
  float rate;  // log2(e) / temperature

  static MOESAIC_HOST_DEVICE float rate_of(double temperature) {
    return smaller(kLog2E / static_cast<float>(temperature), FLT_MAX);
  }

  // Bounded, so that a masked logit has 0 times a finite exponent in the entropy.
  template <class F>
  MOESAIC_HOST_DEVICE F exponent(F logit) const {
    return larger((logit - top) * rate, Math<F>::splat(-256));
  }
  // The probability, over that of the best.
  template <class F>
  MOESAIC_HOST_DEVICE F relative(F logit) const {
    return Math<F>::exp2(exponent(logit));
  }
};

// The sum of masses, and of masses times minus their exponent, from which the entropy follows.
struct MassSums {
  uint64_t mass;
  uint64_t entropy_sum;

  MOESAIC_HOST_DEVICE void add(float exponent, float relative, uint64_t count, bool with_entropy_sum) {
    mass += count * to_mass(relative);
    if (with_entropy_sum) entropy_sum += count * to_mass(relative * -exponent);
  }
};

inline constexpr int kBinWords = 32;  // 32 masses, or 64 counts of 32 bits
inline constexpr int kMaxPassWords = kBinWords + 1;

// The words of a Max pass. The last three are there only with a replayed set, and the last is not sent.
enum MaxWord : uint8_t { kRowTopKey, kTargetKey, kKeptTopKey, kKeptVerdict, kKeptChecksum };
enum KeptVerdict : uint8_t { kTargetNotKept, kTargetKept, kBadKeptId };

// Which passes a call needs.
struct PassPlan {
  int key_bits;
  bool top_k;
  bool top_p;
  bool total;
  bool row_mass;
};

struct Pass {
  enum Kind : uint8_t {
    Max,      // the largest key, and the target's
    RowMass,  // the mass of the whole row, on which the joint order measures top-p
    TopK,     // one digit of the top-k threshold: counts by digit, among keys with the digits so far
    TopP,  // one digit of the top-p threshold: masses, or counts for the last digit, where a bin is one value
    Total,      // MassSums of the kept set, then of the whole row
    LocalTopK,  // a shard's k best keys, which stand in for all of the above when k is small
    Ties,       // how many of a shard's logits lie on the threshold, for the backward pass
    Done,
  };
  Kind kind = Max;
  int shift = 0;  // of the digit within the key
  int bits = 0;

  MOESAIC_HOST_DEVICE bool is_digit() const { return kind == TopK || kind == TopP; }
  MOESAIC_HOST_DEVICE bool is_last_digit() const { return is_digit() && shift == 0; }
  MOESAIC_HOST_DEVICE bool adds_counts() const { return kind == TopK || shift == 0; }

  // The digit below one that starts at bit `above`.
  static MOESAIC_HOST_DEVICE Pass digit(Kind kind, int above) {
    const int bits = kind == TopK || above <= 6 ? smaller(above, 6) : smaller(above - 6, 5);
    return {kind, above - bits, bits};
  }
  MOESAIC_HOST_DEVICE Pass next(const PassPlan& plan) const {
    if (is_digit() && shift > 0) return digit(kind, shift);
    if (kind < RowMass && plan.row_mass) return {RowMass};
    if (kind < TopK && plan.top_k) return digit(TopK, plan.key_bits);
    if (kind < TopP && plan.top_p) return digit(TopP, plan.key_bits);
    return {kind < Total && plan.total ? Total : Done};
  }
};

MOESAIC_HOST_DEVICE uint32_t count_in(const uint64_t* words, int bin) {
  return static_cast<uint32_t>(words[bin / 2] >> (bin % 2 * 32));
}

}  // namespace moesaic

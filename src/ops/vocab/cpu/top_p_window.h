// Finds a narrow range of a row that holds its top-p threshold, so that the radix passes skip the rest.
//
// A histogram counts the logits by their exponent. That gives each bin's mass to within the bin's width, and
// so the few bins in which the running sum can reach p. The caller confirms the range with exact masses.
#pragma once

#include <array>
#include <numeric>

#include "ops/vocab/cpu/logit_row.h"

namespace moesaic::cpu {
inline namespace MOESAIC_ISA {

class ExponentHistogram {
 public:
  __attribute__((noinline)) ExponentHistogram(const LogitRow& row, Tempering tempering) {
    constexpr int kRun = 1024;
    // With one bin for all masked logits, each increment would wait for the one before.
    const Floats spare_bins = __builtin_convertvector(lane_indices() + kBins, Floats);
    for (int begin = 0; begin < row.columns(); begin += kRun) {
      int32_t bins[kRun];
      int size = 0;
      row.scan(begin, smaller(begin + kRun, row.columns()), -kInfinity, [&](Floats logits) {
        const Floats depths = tempering.exponent(logits) * -kBinsPerOctave;
        store_lanes(bins + size, __builtin_convertvector(smaller(depths, spare_bins), Ints));
        size += lane_mask(depths < kBins) != 0 ? kLanes : 0;
      });
#pragma GCC unroll 4
      for (int i = 0; i < size; ++i) ++counts_[bins[i]];
    }
  }

  // Of logits that may have any mass.
  int count() const { return std::accumulate(counts_.begin(), counts_.begin() + kBins, 0); }
  static constexpr ExponentRange whole_range() { return {.high = 0, .low = kBins / -kBinsPerOctave}; }

  ExponentRange window_for(double top_p) const {
    std::array<float, kBins> masses;
    for (int first = 0; first < kBins; first += kLanes) {
      const Floats exponents = __builtin_convertvector(lane_indices() + first, Floats) / -kBinsPerOctave;
      const Floats counts = __builtin_convertvector(load_lanes<Ints>(&counts_[first]), Floats);
      store_lanes(&masses[first], counts * Math<Floats>::exp2(exponents));
    }
    const double total = std::accumulate(masses.begin(), masses.end(), 0.0);
    int bin = 0;
    double head = masses[0];
    const auto advance_until_reached = [&](double error) {
      while (bin < kBins - 1 && head * (1 - top_p) * error < (total - head) * top_p) head += masses[++bin];
      return static_cast<float>(bin);
    };
    const float first = advance_until_reached(kMassError);
    const float last = advance_until_reached(1 / kMassError);
    return {.high = first / -kBinsPerOctave, .low = (last + 1) / -kBinsPerOctave};
  }

 private:
  static constexpr float kBinsPerOctave = 32;
  static constexpr int kBins = 42 * 32;        // a mass rounds to 0 from 2^-42 down
  static constexpr double kMassError = 1.023;  // a little over 2^(1 / kBinsPerOctave)

  std::array<int32_t, kBins + kLanes> counts_{};
};

}  // namespace MOESAIC_ISA
}  // namespace moesaic::cpu

// The tokens of a row that a finished selection keeps, in the order of their ids.
#pragma once

#include <array>

#include "ops/vocab/cpu/logit_row.h"
#include "ops/vocab/selection.h"

namespace moesaic::cpu {
inline namespace MOESAIC_ISA {

// Of the logits on the threshold, the kept ones all lie on one side of some column. So the set is two ranges
// of columns, each with a lowest logit.
class KeptSet {
 public:
  template <class Exp>
  KeptSet(const LogitRow& row, const Selection<Exp>& selection, bool prefers_high_ids)
      : row_(row), tempering_(selection.tempering) {
    const float lowest = larger(selection.threshold, -FLT_MAX);  // a masked token is never kept
    ranges_ = {{{0, 0, lowest}, {0, row.columns(), lowest}}};
    if (!selection.split || selection.threshold < lowest) return;
    const int kept = static_cast<int>(selection.ties_kept);
    const int earlier = prefers_high_ids ? static_cast<int>(selection.own_ties) - kept : kept;
    ranges_[0].end = ranges_[1].begin = column_of_tie(lowest, earlier);
    ranges_[prefers_high_ids ? 0 : 1].lowest = key_value(ordered_key(lowest) + 1);
  }

  // The first token at which the sum of the masses exceeds `point`, which must be below their total.
  int draw(uint64_t point) const {
    int drawn = 0;
    find_block([&](const Range& block) {
      const uint64_t mass = mass_of(block);
      if (point >= mass) {
        point -= mass;
        return false;
      }
      drawn = draw_in(block, point);
      return true;
    });
    return drawn;
  }

  // Whether the set has at most `capacity` tokens. If so, `ids`, unless it is null, gets them and then -1.
  bool list(int32_t* ids, int capacity) const {
    int count = 0;
    find_block([&](const Range& block) {
      scan(block, [&](int first, Floats /*logits*/, Ints kept) {
        for_each_lane(kept, [&](int lane) {
          if (ids != nullptr && count < capacity) ids[count] = first + lane;
          ++count;
        });
      });
      return count > capacity;
    });
    if (ids != nullptr && count < capacity) std::fill(ids + count, ids + capacity, -1);
    return count <= capacity;
  }

 private:
  struct Range {
    int begin;
    int end;
    float lowest;
  };
  static constexpr int kBlock = 1024;  // as many masses as `sum_masses` takes

  // Calls `found(block)` on the ranges, a block at a time, until it returns true.
  template <class Found>
  void find_block(const Found& found) const {
    for (const Range& range : ranges_) {
      for (int begin = range.begin; begin < range.end; begin += kBlock) {
        if (found(Range{begin, smaller(begin + kBlock, range.end), range.lowest})) return;
      }
    }
  }

  // Calls `visit(first column, logits, which are kept)` on each vector.
  template <class Visit>
  void scan(const Range& range, const Visit& visit) const {
    int first = range.begin;
    row_.scan(range.begin, range.end, -kInfinity, [&](Floats logits) {
      visit(first, logits, logits >= range.lowest);
      first += kLanes;
    });
  }

  // Most vectors of a filtered row keep nothing, and take no exponential.
  uint64_t mass_of(const Range& block) const {
    Floats values[kBlock / kLanes];
    int count = 0;
    scan(block, [&](int /*first*/, Floats logits, Ints kept) {
      values[count] = kept ? logits : splat(-kInfinity);
      count += static_cast<int>(lane_mask(kept) != 0);
    });
    for (int i = 0; i < count; ++i) values[i] = tempering_.relative(values[i]);
    return sum_masses(count, [&](int i) { return values[i]; });
  }

  int draw_in(const Range& block, uint64_t point) const {
    uint64_t sum = 0;
    int drawn = block.begin;
    scan(block, [&](int first, Floats logits, Ints kept) {
      if (sum > point || lane_mask(kept) == 0) return;
      const Floats relative = tempering_.relative(logits);
      for_each_lane(kept, [&](int lane) {
        if (sum <= point) drawn = first + lane;
        sum += to_mass(relative[lane]);
      });
    });
    return drawn;
  }

  // The column of the logit equal to `value` that has `earlier` such logits before it.
  int column_of_tie(float value, int earlier) const {
    int column = 0;
    for (; column + kBlock < row_.columns(); column += kBlock) {
      const auto ties = static_cast<int>(row_.count_equal(column, column + kBlock, value));
      if (ties > earlier) break;
      earlier -= ties;
    }
    while (column < row_.columns() && (row_[column] != value || earlier-- > 0)) ++column;
    return column;
  }

  LogitRow row_;
  Tempering tempering_;
  std::array<Range, 2> ranges_{};
};

}  // namespace MOESAIC_ISA
}  // namespace moesaic::cpu

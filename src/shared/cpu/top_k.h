// The k best of a row of ranking keys, on the CPU. Rows are padded to whole vectors with 0, which never wins.
//
// A cheap bound leaves little more than k candidates, and each candidate's place is the number of those that
// beat it. Counting has no branch to mispredict, unlike a heap or an insertion sort.
#pragma once

#include <algorithm>

#include "cpu/simd.h"

namespace moesaic::cpu {
inline namespace MOESAIC_ISA {

// The most keys that `order_by_counting` takes, since its time is quadratic.
inline constexpr int kMaxCandidates = 2 * kMaxTopK + 16;

inline int count_above(const uint32_t* keys, int count, uint32_t bound) {
  Ints above{};
  for (int first = 0; first < count; first += kLanes) above -= load_lanes<Bits>(keys + first) > bound;
  return sum_lanes(above);
}

// A key that `k` keys reach, and more only if they tie with it. It is at least 1.
inline uint32_t top_k_threshold(const uint32_t* keys, int count, int k) {
  constexpr int kMostToCompareInPairs = 32;
  if (count <= kMostToCompareInPairs) {
    Bits threshold = Bits{} + 1U;
    for (int first = 0; first < count; first += kLanes) {
      const Bits own = load_lanes<Bits>(keys + first);
      Ints reaching{};
      for (int other = 0; other < count; ++other) reaching -= own <= keys[other];
      threshold = reaching >= k ? larger(threshold, own) : threshold;
    }
    return max_lane(threshold);
  }
  uint32_t threshold = 0;
  for (uint32_t bit = 1U << 31; bit != 0; bit >>= 1) {
    const int reaching = count_above(keys, count, (threshold | bit) - 1);
    threshold |= reaching >= k ? bit : 0;
    if (reaching == k) break;
  }
  return larger(threshold, 1U);
}

// Calls `visit(index, whether its key is among the k best)` for each key in order. It may overwrite the keys
// that it has seen. At least `k` keys must be above 0.
template <class Visit>
void mark_top_k(const uint32_t* keys, int count, int k, bool highest_wins, const Visit& visit) {
  const uint32_t threshold = top_k_threshold(keys, count, k);
  const int places_for_ties = k - count_above(keys, count, threshold);
  int place = highest_wins ? k - count_above(keys, count, threshold - 1) : 0;  // of the next tie
  for (int i = 0; i < count; ++i) {
    const bool tied = keys[i] == threshold;
    visit(i, (keys[i] > threshold) | (tied & (place >= 0) & (place < places_for_ties)));
    place += static_cast<int>(tied);
  }
}

// Writes the indices of the `k` best of at most kMaxCandidates keys, best first.
inline void order_by_counting(const uint32_t* keys, int count, int k, bool highest_wins, int32_t* indices) {
  // x86 compares signed lanes in one instruction. No key stays 0, so that taking 1 from it cannot wrap.
  int32_t signed_keys[kMaxCandidates];
  for (int first = 0; first < count; first += kLanes)
    store_lanes(signed_keys + first, larger(load_lanes<Bits>(keys + first), Bits{} + 1U) ^ 0x80000000U);
  const int direction = highest_wins ? -1 : 1;
  int32_t places[kMaxCandidates];
  for (int first = 0; first < count; first += kLanes) {
    const Ints own = load_lanes<Ints>(signed_keys + first);
    Ints behind = (lane_indices() + first) * direction;  // positive in the lanes that lose a tie with `other`
    Ints place{};
    for (int other = 0; other < count; ++other, behind -= direction)
      place -= signed_keys[other] > own + (behind > 0);
    store_lanes(places + first, place);
  }
  int32_t ordered[kMaxCandidates];
  for (int i = 0; i < count; ++i) ordered[places[i]] = i;
  std::copy_n(ordered, k, indices);
}

// A key that at least `k` keys reach: the k-th best of the maxima of interleaved columns. With two columns
// for each pick, about 1.4 k keys reach it.
inline uint32_t top_k_bound(const uint32_t* keys, int count, int k) {
  constexpr int kStep = 16;
  const int columns = static_cast<int>(round_up(int64_t{2} * k, kStep));
  uint32_t maxima[2 * kMaxTopK];
  for (int column = 0; column < columns; column += kStep) {
    Bits best[kStep / kLanes] = {};
    // A last, partial step is left out. The bound holds for any subset of the keys.
    for (int first = column; first + kStep <= count; first += columns) {
      for (int v = 0; v < kStep / kLanes; ++v)
        best[v] = larger(best[v], load_lanes<Bits>(keys + first + v * kLanes));
    }
    std::memcpy(maxima + column, best, sizeof(best));
  }
  return top_k_threshold(maxima, columns, k);
}

// The keys of a row that reach a bound, in order.
struct Candidates {
  uint32_t keys[kMaxExperts + kLanes];
  int32_t ids[kMaxExperts];
  int count = 0;

  // The masks of 64 keys are walked in one loop, since the end of each loop is mispredicted.
  Candidates(const uint32_t* row, int size, uint32_t bound) {
    int found = 0;
    for_each_vector<64>(size, [&](int64_t begin, int length) {
      uint64_t mask = 0;
      for (int first = 0; first < length; first += kLanes)
        mask |= uint64_t{lane_mask(load_lanes<Bits>(row + begin + first) >= bound)} << first;
      for (; mask != 0; mask &= mask - 1) {
        const int id = static_cast<int>(begin) + __builtin_ctzll(mask);
        keys[found] = row[id];
        ids[found++] = id;
      }
    });
    truncate(found);
  }

  void keep_top_k(int k, bool highest_wins) {
    int kept = 0;
    mark_top_k(keys, count, k, highest_wins, [&](int i, bool stays) {
      keys[kept] = keys[i];
      ids[kept] = ids[i];
      kept += static_cast<int>(stays);
    });
    truncate(kept);
  }

 private:
  void truncate(int size) {
    count = size;
    store_lanes(keys + size, Bits{});
  }
};

// Writes the indices of the `k` best keys, best first. At least `k` keys must be above 0.
inline void select_top_k(const uint32_t* keys, int count, int k, bool highest_wins, int32_t* ids) {
  const int few = 2 * k + 16;
  if (count <= few) return order_by_counting(keys, count, k, highest_wins, ids);
  Candidates candidates(keys, count, top_k_bound(keys, count, k));
  // Ties, or a row whose best keys share columns, leave the bound loose.
  if (candidates.count > few) candidates.keep_top_k(k, highest_wins);
  order_by_counting(candidates.keys, candidates.count, k, highest_wins, ids);
  for (int j = 0; j < k; ++j) ids[j] = candidates.ids[ids[j]];
}

}  // namespace MOESAIC_ISA
}  // namespace moesaic::cpu

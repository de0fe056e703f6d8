// One thread takes a token. The maximum and the sums are read from the row itself, and a search for a
// threshold first lists the keys that can matter. Once there is a list, every pass that it covers runs over
// it instead.
#pragma once

#include <algorithm>

#include "ops/vocab/cpu/key_list.h"
#include "ops/vocab/cpu/top_p_window.h"
#include "ops/vocab/drivers.h"

namespace moesaic::cpu {
inline namespace MOESAIC_ISA {

struct VectorExp {
  static float exp2(float x) { return Math<Floats>::exp2(splat(x))[0]; }
};

class Worker {
 public:
  Selection<VectorExp> selection{};
  uint64_t words[kMaxPassWords] = {};

  Worker(const LogProbsProblem& problem, int64_t token, int worker)
      : problem_(problem),
        vocabulary_(problem.vocabulary),
        token_(token),
        row_(vocabulary_, token),
        list_(problem.lists, problem.scratch + worker * problem.lists.words()) {}

  template <class Step>
  static void on_leader(const Step& step) {
    step();
  }
  template <class Step>
  static void for_each(int count, const Step& step) {
    for (int i = 0; i < count; ++i) step(i);
  }
  template <class Term>
  static uint32_t largest(int count, const Term& term) {
    uint32_t result = 0;
    for (int i = 0; i < count; ++i) result = larger<uint32_t>(result, term(i));
    return result;
  }

  void absorb(Pass pass) { selection.absorb(problem_, pass, words); }

  const LogitRow& row() const { return row_; }

  // Finds the kept set of a selection that has begun, on a rank that has the whole row.
  void select() {
    count_values_if_needed();
    run_row_pass(*this, problem_, {Pass::Max});
    run_row_pass(*this, problem_, {Pass::RowMass});
    list_top_p_window_if_needed();
    run_passes(*this, {Pass::Max}, whole_plan(problem_, selection), [&](Pass pass) { scan_row(pass); });
  }

  // A list of the whole row serves every pass, so making it first saves reading the row again.
  void count_values_if_needed() {
    if (!selection.is_live()) return;
    const bool searches = selection.top_k > 0 || selection.has_top_p();
    const bool sums_row = searches ? selection.joint : !vocabulary_.replays;
    if ((searches && problem_.lists.counts_values_for(selection.top_k)) ||
        ((sums_row || vocabulary_.full_entropy) && problem_.lists.counts_for_sums))
      list_.fill(row_, 0);
  }

  // Without a top-k, the top-p search would list the whole row. The row's maximum must be known.
  void list_top_p_window_if_needed() {
    const bool lists_row = selection.wants({Pass::TopP}) && selection.top_k == 0 && list_.is_empty();
    if (!lists_row || !problem_.lists.narrows_top_p) return;
    const Tempering tempering = selection.tempering;
    const ExponentHistogram histogram(row_, tempering);
    // Under a mask, so few logits have mass that listing them all is quicker than summing the row.
    if (histogram.count() < row_.columns() / 16)
      return list_.fill_range(row_, tempering, ExponentHistogram::whole_range());
    const ExponentRange window = histogram.window_for(selection.top_p);
    const auto [above, below] = row_.masses_outside(tempering, window);
    list_.fill_range(row_, tempering, window);
    uint64_t inside[2] = {};
    list_.for_each_vector(
        [&](Bits keys, Bits counts) { add_sums(tempering, -kInfinity, keys, counts, inside); });
    const uint64_t goal = selection.top_p_goal(above + inside[0] + below);
    // The histogram does not round as masses do, which matters for a p within 1e-7 of 1.
    if (goal <= above || goal > above + inside[0]) return list_.fill(row_, 0);
    selection.above = above;
    selection.outside = above + below;
  }

  void scan_row(Pass pass) {
    std::fill_n(words, kMaxPassWords, 0);
    const PassFilter filter(selection, pass);
    if (pass.kind == Pass::Max) return scan_max(filter);
    if (pass.is_digit()) {
      if (list_.is_empty()) list_.fill(row_, selection.top_k);
      return list_.for_each_vector([&](Bits keys, Bits counts) { add(filter, keys, counts); });
    }
    if (pass.kind == Pass::Total && vocabulary_.replays) {
      scan_list(ReplayedKeys{vocabulary_, token_}, pass);
    } else {
      scan_sums(filter.tempering, filter.lowest, words);
    }
    if (pass.kind == Pass::Total && vocabulary_.full_entropy)
      scan_sums(filter.full_tempering, -kInfinity, words + 2);
  }

  template <class List>
  void scan_list(const List& list, Pass pass) {
    std::fill_n(words, kMaxPassWords, 0);
    const PassFilter filter(selection, pass);
    for_each_vector_of(list, [&](Bits keys, Bits counts) { add(filter, keys, counts); });
  }

  template <class List, class Body>
  static void with_list(const List& list, const Body& body) {
    body(list);
  }

  template <class List>
  void search_list(const List& list, const PassPlan& plan) {
    run_passes(*this, {Pass::Max}, plan, [&](Pass pass) { scan_list(list, pass); });
  }

  uint32_t count_ties_before() const {
    const ColumnRange range = columns_before(vocabulary_, selection.target);
    return row_.count_equal(range.begin, range.end, selection.target_logit);
  }

  void list_best(void* best) {
    run_row_pass(*this, problem_, {Pass::Max});
    run_passes(*this, {Pass::Max}, {vocabulary_.format.bits(), true}, [&](Pass pass) { scan_row(pass); });
    if (!selection.is_live()) return;
    const uint32_t threshold = vocabulary_.format.key(selection.threshold);
    int slot = 0;
    list_.for_each_vector([&](Bits keys, Bits counts) {
      for_each_lane(keys > threshold, [&](int lane) {
        for (uint32_t i = 0; i < counts[lane]; ++i) store_key(best, vocabulary_.format, slot++, keys[lane]);
      });
    });
  }

 private:
  void scan_max(const PassFilter& filter) {
    if (list_.covers(-kInfinity)) {
      list_.for_each_vector([&](Bits keys, Bits counts) { add(filter, keys, counts); });
    } else {
      words[kRowTopKey] = row_.top_key();
    }
    const ReplayedKeys replayed{vocabulary_, token_};
    words[kTargetKey] = replayed.key_of(selection.target);
    for (int i = 0; i < replayed.size(); ++i) {
      words[kKeptTopKey] = larger<uint64_t>(words[kKeptTopKey], replayed[i].key);
      words[kKeptVerdict] = larger<uint64_t>(words[kKeptVerdict], replayed.verdict(i, selection.target));
      words[kKeptChecksum] += replayed.checksum(i);
    }
  }

  void scan_sums(Tempering tempering, float lowest, uint64_t* to) {
    if (!list_.covers(lowest) && problem_.lists.counts_for_sums) list_.fill(row_, 0);
    if (list_.covers(lowest))
      return list_.for_each_vector(
          [&](Bits keys, Bits counts) { add_sums(tempering, lowest, keys, counts, to); });
    const MassSums sums = row_.sums(tempering, lowest, problem_.with_entropy);
    to[0] = sums.mass;
    to[1] = sums.entropy_sum;
  }

  void add_sums(Tempering tempering, float lowest, Bits keys, Bits counts, uint64_t* to) const {
    const Floats logits = values_of(vocabulary_.format, keys);
    const Ints included = (logits >= lowest) & (counts != 0U);
    if (lane_mask(included) == 0) return;
    const Floats exponents = tempering.exponent(logits);
    const Floats relative = Math<Floats>::exp2(exponents);
    MassSums sums{to[0], to[1]};
    for_each_lane(included, [&](int lane) {
      sums.add(exponents[lane], relative[lane], counts[lane], problem_.with_entropy);
    });
    to[0] = sums.mass;
    to[1] = sums.entropy_sum;
  }

  void add(const PassFilter& filter, Bits keys, Bits counts) {
    if (filter.pass.kind == Pass::Total || filter.pass.kind == Pass::RowMass)
      return add_sums(filter.tempering, filter.lowest, keys, counts, words);
    const Floats logits = values_of(vocabulary_.format, keys);
    if (filter.pass.kind == Pass::Max) {
      const Bits ranked = logits != logits ? Bits{} + vocabulary_.format.key(kNaN) : keys;
      const auto top = static_cast<uint32_t>(words[kRowTopKey]);
      for_each_lane((ranked > top) & (counts != 0U),
                    [&](int lane) { words[kRowTopKey] = larger<uint64_t>(words[kRowTopKey], ranked[lane]); });
      return;
    }
    const Ints included = filter.has_prefix(keys) & (logits >= filter.lowest) & (counts != 0U);
    if (lane_mask(included) == 0) return;
    if (filter.pass.adds_counts()) {
      return for_each_lane(included, [&](int lane) {
        const int bin = filter.bin(keys[lane]);
        words[bin / 2] += uint64_t{counts[lane]} << (bin % 2 * 32);
      });
    }
    const Floats relative = filter.tempering.relative(logits);
    for_each_lane(included,
                  [&](int lane) { words[filter.bin(keys[lane])] += counts[lane] * to_mass(relative[lane]); });
  }

  template <class List, class Visit>
  static void for_each_vector_of(const List& list, const Visit& visit) {
    for_each_vector(list.size(), [&](int64_t first, int count) {
      Bits keys{};
      Bits counts{};
      for (int lane = 0; lane < count; ++lane) {
        const KeyCount entry = list[static_cast<int>(first) + lane];
        keys[lane] = entry.key;
        counts[lane] = entry.count;
      }
      visit(keys, counts);
    });
  }

  const LogProbsProblem& problem_;
  const Vocabulary& vocabulary_;
  int64_t token_;
  LogitRow row_;
  KeyList list_;
};

}  // namespace MOESAIC_ISA
}  // namespace moesaic::cpu

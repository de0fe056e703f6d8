// A row becomes a list of keys and counts in one read; every sweep then runs over that list.
#include <algorithm>

#include "cpu/parallel.h"
#include "log_probs/stages.h"

namespace moesaic {
namespace {

using namespace cpu;

struct VectorExp {
  static float exp2(float x) { return Math<Floats>::exp2(splat(x))[0]; }
};

MOESAIC_SHARED Floats values_of(KeyFormat format, Bits keys) {
  if (format.dtype == DType::Float32) return bit_cast<Floats>(keys ^ (((keys >> 31) - 1U) | 0x80000000U));
  const Bits bits = keys >= 0x8000U ? keys ^ 0x8000U : keys ^ 0xffffU;
  return format.dtype == DType::BFloat16 ? bit_cast<Floats>(bits << 16) : from_halves(narrow(bits));
}

class Worker {
 public:
  Selection<VectorExp> selection{};
  uint64_t words[kMostSweepWords] = {};

  Worker(const LogProbsTask& task, int64_t token, int worker)
      : task_(task),
        vocabulary_(task.vocabulary),
        token_(token),
        keys_(task.scratch + worker * task.scratch_words()),
        counts_(keys_ + task.list_capacity()) {}

  template <class Step>
  static void lead(const Step& step) {
    step();
  }
  template <class Step>
  static void for_each(int count, const Step& step) {
    for (int i = 0; i < count; ++i) step(i);
  }

  void sweep_row(Sweep sweep) {
    std::fill_n(words, kMostSweepWords, 0);
    const SweepFilter filter(selection, sweep);
    const ReplayedKeys replayed{vocabulary_, token_};
    if (sweep.kind == Sweep::Total && vocabulary_.replays) {
      for_each_vector_of(replayed, [&](Bits keys, Bits counts) { add(filter, keys, counts); });
    } else {
      for_each_vector_of_row([&](Bits keys, Bits counts) { add(filter, keys, counts); });
    }
    if (sweep.kind == Sweep::Total && vocabulary_.full_entropy) {
      for_each_vector_of_row([&](Bits keys, Bits counts) {
        add_sums(filter.full_tempering, -kInfinity, keys, counts, words + 2);
      });
    }
    if (sweep.kind != Sweep::Extent) return;
    words[kTargetKey] = replayed.key_of(selection.target);
    for (int i = 0; i < replayed.size(); ++i) {
      words[kKeptTopKey] = larger<uint64_t>(words[kKeptTopKey], replayed[i].key);
      words[kKeptVerdict] = larger<uint64_t>(words[kKeptVerdict], replayed.verdict(i, selection.target));
    }
  }

  template <class List>
  void sweep_list(const List& list, Sweep sweep) {
    std::fill_n(words, kMostSweepWords, 0);
    const SweepFilter filter(selection, sweep);
    for_each_vector_of(list, [&](Bits keys, Bits counts) { add(filter, keys, counts); });
  }

  template <class List, class Body>
  static void with_list(const List& list, const Body& body) {
    body(list);
  }

  template <class List>
  void search_list(const List& list, const SweepPlan& plan) {
    run_sweeps(*this, task_, {Sweep::Extent}, plan, [&](Sweep sweep) { sweep_list(list, sweep); });
  }

  uint32_t count_ties_before() const {
    const ColumnRange range = columns_before(vocabulary_, selection.target);
    Ints ties{};
    with_float_type(vocabulary_.format.dtype, [&](auto type) {
      const auto* row = vocabulary_.logits.at<decltype(type)>(token_) + range.begin;
      for_each_vector(range.end - range.begin, [&](int64_t i, int count) {
        ties -= load(row + i, count, kNaN) == selection.target_logit;
      });
    });
    return sum_lanes(ties);
  }

  void list_best(void* best) {
    sweep_extent(*this, task_);
    run_sweeps(*this, task_, {Sweep::Extent}, {vocabulary_.format.bits(), true},
               [&](Sweep sweep) { sweep_row(sweep); });
    if (!selection.is_live()) return;
    const uint32_t edge = vocabulary_.format.key(selection.edge);
    int slot = 0;
    for_each_vector_of_row([&](Bits keys, Bits counts) {
      for_each_lane(keys > edge, [&](int lane) {
        for (uint32_t i = 0; i < counts[lane]; ++i) store_key(best, vocabulary_.format, slot++, keys[lane]);
      });
    });
  }

 private:
  void add_sums(Tempering tempering, float lowest, Bits keys, Bits counts, uint64_t* to) const {
    const Floats logits = values_of(vocabulary_.format, keys);
    const Ints included = (logits >= lowest) & (counts != 0U);
    if (lane_mask(included) == 0) return;
    const Floats exponents = tempering.exponent(logits);
    const Floats relative = Math<Floats>::exp2(exponents);
    MassSums sums{to[0], to[1]};
    for_each_lane(included, [&](int lane) {
      sums.add(exponents[lane], relative[lane], counts[lane], task_.with_entropy);
    });
    to[0] = sums.mass;
    to[1] = sums.spread;
  }

  void add(const SweepFilter& filter, Bits keys, Bits counts) {
    if (filter.sweep.kind == Sweep::Total)
      return add_sums(filter.tempering, filter.lowest, keys, counts, words);
    const Floats logits = values_of(vocabulary_.format, keys);
    if (filter.sweep.kind == Sweep::Extent) {
      const Bits ranked = logits != logits ? Bits{} + vocabulary_.format.key(kNaN) : keys;
      const auto top = static_cast<uint32_t>(words[kRowTopKey]);
      for_each_lane((ranked > top) & (counts != 0U),
                    [&](int lane) { words[kRowTopKey] = larger<uint64_t>(words[kRowTopKey], ranked[lane]); });
      return;
    }
    const Ints included = filter.has_prefix(keys) & (logits >= filter.lowest) & (counts != 0U);
    if (lane_mask(included) == 0) return;
    if (filter.sweep.adds_counts()) {
      return for_each_lane(included, [&](int lane) {
        const int bin = filter.bin(keys[lane]);
        words[bin / 2] += uint64_t{counts[lane]} << (bin % 2 * 32);
      });
    }
    const Floats relative = Math<Floats>::exp2(filter.tempering.exponent(logits));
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

  template <class Visit>
  __attribute__((flatten)) void for_each_vector_of_row(const Visit& visit) {
    if (listed_ < 0) list_row();
    for (int i = 0; i < listed_; i += kLanes)
      visit(load_lanes<Bits>(keys_ + i), load_lanes<Bits>(counts_ + i));
  }

  __attribute__((noinline)) void list_row() {
    listed_ = task_.counts_values() ? list_distinct_values() : list_columns();
    store_lanes(keys_ + listed_, Bits{});
    store_lanes(counts_ + listed_, Bits{});
  }

  int list_columns() {
    const int columns = vocabulary_.columns;
    with_float_type(vocabulary_.format.dtype, [&](auto type) {
      const auto* row = vocabulary_.logits.at<decltype(type)>(token_);
      for (int i = 0; i < columns; ++i) keys_[i] = KeyFormat::of(row[i]);
    });
    std::fill_n(counts_, columns, 1);
    return columns;
  }

  int list_distinct_values() {
    uint32_t* histogram = counts_ + task_.list_capacity();
    std::fill_n(histogram, LogProbsTask::kShortKeys, 0);
    const auto* row = vocabulary_.logits.at<uint16_t>(token_);
    const int columns = vocabulary_.columns;
#pragma GCC unroll 8
    for (int i = 0; i < columns; ++i) ++histogram[row[i]];
    int size = 0;
    for (uint32_t first = 0; first < LogProbsTask::kShortKeys; first += kLanes) {
      for_each_lane(load_lanes<Bits>(histogram + first) != 0U, [&](int lane) {
        keys_[size] = KeyFormat::of_short(first + lane);
        counts_[size++] = histogram[first + lane];
      });
    }
    return size;
  }

  const LogProbsTask& task_;
  const Vocabulary& vocabulary_;
  int64_t token_;
  uint32_t* keys_;
  uint32_t* counts_;
  int listed_ = -1;
};

}  // namespace

template <>
void LogProbsTask::run<kBackend>(const Context& context) const {
  parallel_for(context, vocabulary.tokens, vocabulary.columns, [&](int64_t token, int index) {
    Worker worker(*this, token, index);
    worker.selection.begin(*this, token);
    if (worker.selection.is_live()) sweep_extent(worker, *this);
    run_sweeps(worker, *this, {Sweep::Extent}, whole_plan(*this, worker.selection),
               [&](Sweep sweep) { worker.sweep_row(sweep); });
    finish_on_one_rank(worker, *this, token);
  });
}

template <>
void StageTask::run<kBackend>(const Context& context) const {
  parallel_for(context, tokens, call.vocabulary.columns, [&](int64_t token, int index) {
    Worker worker(call, first_token + token, index);
    Stage(worker, *this, token).run();
  });
}

}  // namespace moesaic

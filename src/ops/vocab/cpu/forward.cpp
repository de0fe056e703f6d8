// A row becomes a list of keys and counts in one read; every pass then runs over that list.
#include <algorithm>

#include "cpu/parallel.h"
#include "ops/vocab/stages.h"

namespace moesaic {
namespace {

using namespace cpu;

struct VectorExp {
  static float exp2(float x) { return Math<Floats>::exp2(splat(x))[0]; }
};

MOESAIC_HOST_DEVICE Floats values_of(KeyFormat format, Bits keys) {
  if (format.dtype == DType::Float32) return bit_cast<Floats>(keys ^ (((keys >> 31) - 1U) | 0x80000000U));
  const Bits bits = keys >= 0x8000U ? keys ^ 0x8000U : keys ^ 0xffffU;
  return format.dtype == DType::BFloat16 ? bit_cast<Floats>(bits << 16) : from_halves(narrow(bits));
}

class Worker {
 public:
  Selection<VectorExp> selection{};
  uint64_t words[kMaxPassWords] = {};

  Worker(const LogProbsProblem& problem, int64_t token, int worker)
      : problem_(problem),
        vocabulary_(problem.vocabulary),
        token_(token),
        keys_(problem.scratch + worker * problem.lists.words()),
        counts_(keys_ + problem.lists.capacity) {}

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

  void scan_row(Pass pass) {
    std::fill_n(words, kMaxPassWords, 0);
    const PassFilter filter(selection, pass);
    const ReplayedKeys replayed{vocabulary_, token_};
    if (pass.kind == Pass::Total && vocabulary_.replays) {
      for_each_vector_of(replayed, [&](Bits keys, Bits counts) { add(filter, keys, counts); });
    } else {
      for_each_vector_of_row([&](Bits keys, Bits counts) { add(filter, keys, counts); });
    }
    if (pass.kind == Pass::Total && vocabulary_.full_entropy) {
      for_each_vector_of_row([&](Bits keys, Bits counts) {
        add_sums(filter.full_tempering, -kInfinity, keys, counts, words + 2);
      });
    }
    if (pass.kind != Pass::Max) return;
    words[kTargetKey] = replayed.key_of(selection.target);
    for (int i = 0; i < replayed.size(); ++i) {
      words[kKeptTopKey] = larger<uint64_t>(words[kKeptTopKey], replayed[i].key);
      words[kKeptVerdict] = larger<uint64_t>(words[kKeptVerdict], replayed.verdict(i, selection.target));
      words[kKeptChecksum] += replayed.checksum(i);
    }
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
    run_row_pass(*this, problem_, {Pass::Max});
    run_passes(*this, {Pass::Max}, {vocabulary_.format.bits(), true}, [&](Pass pass) { scan_row(pass); });
    if (!selection.is_live()) return;
    const uint32_t threshold = vocabulary_.format.key(selection.threshold);
    int slot = 0;
    for_each_vector_of_row([&](Bits keys, Bits counts) {
      for_each_lane(keys > threshold, [&](int lane) {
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
    listed_ = problem_.lists.counts_values ? list_distinct_values() : list_columns();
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
    uint32_t* histogram = counts_ + problem_.lists.capacity;
    std::fill_n(histogram, CpuListPlan::kShortKeys, 0);
    const auto* row = vocabulary_.logits.at<uint16_t>(token_);
    const int columns = vocabulary_.columns;
#pragma GCC unroll 8
    for (int i = 0; i < columns; ++i) ++histogram[row[i]];
    int size = 0;
    for (uint32_t first = 0; first < CpuListPlan::kShortKeys; first += kLanes) {
      for_each_lane(load_lanes<Bits>(histogram + first) != 0U, [&](int lane) {
        keys_[size] = KeyFormat::of_short(first + lane);
        counts_[size++] = histogram[first + lane];
      });
    }
    return size;
  }

  const LogProbsProblem& problem_;
  const Vocabulary& vocabulary_;
  int64_t token_;
  uint32_t* keys_;
  uint32_t* counts_;
  int listed_ = -1;
};

}  // namespace

template <>
void LogProbsProblem::run<kBackend>(const Context& context) const {
  parallel_for(context, vocabulary.tokens, vocabulary.columns, [&](int64_t token, int index) {
    Worker worker(*this, token, index);
    worker.selection.begin(*this, token);
    run_row_pass(worker, *this, {Pass::Max});
    run_row_pass(worker, *this, {Pass::RowMass});
    run_passes(worker, {Pass::Max}, whole_plan(*this, worker.selection),
               [&](Pass pass) { worker.scan_row(pass); });
    finish_on_one_rank(worker, *this, token);
  });
}

template <>
void StageProblem::run<kBackend>(const Context& context) const {
  parallel_for(context, tokens, call.vocabulary.columns, [&](int64_t token, int index) {
    Worker worker(call, first_token + token, index);
    Stage(worker, *this, token).run();
  });
}

}  // namespace moesaic

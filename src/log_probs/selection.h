// One token's search for its kept set: the state between sweeps, and what each sweep's result does to it.
#pragma once

#include <cfloat>

#include "log_probs/tasks.h"

namespace moesaic {

enum class Status : uint8_t { Live, Ignored, BadRow, BadTarget, BadTemperature, BadTopP, BadMinP, BadShards };

inline constexpr double kHighestTemperature = 1e30;

MOESAIC_SHARED Status check_settings(double temperature, double top_p, double min_p) {
  if (!(temperature >= 0 && temperature <= kHighestTemperature)) return Status::BadTemperature;
  if (!(top_p >= 0)) return Status::BadTopP;
  return min_p >= 0 ? Status::Live : Status::BadMinP;
}

// `Exp::exp2` must round as the back end's sweeps do, since masses from both are added together.
template <class Exp>
struct Selection {
  int64_t target;
  double top_p;
  double min_p;
  double temperature;
  int top_k;  // 0 when off
  Status status;
  FilterTies ties;
  bool target_replayed;
  bool split;  // whether only some logits on the edge are kept
  KeyFormat format;
  Tempering tempering;
  float full_top;
  float target_logit;

  float edge;
  uint32_t ties_kept;
  uint32_t ties_before;  // logits equal to the target's that are preferred to it
  uint32_t own_ties;     // logits on the edge in this rank's shard

  uint32_t prefix;   // the digits so far
  uint64_t goal;     // how much is still to be kept, from keys with that prefix
  uint64_t above;    // the mass above them
  uint64_t outside;  // mass that the sweeps do not see, less what they see though top-k dropped it
  MassSums kept;
  MassSums full;

  MOESAIC_SHARED void begin(const LogProbsTask& task, int64_t token) {
    const Vocabulary& vocabulary = task.vocabulary;
    *this = {.target = vocabulary.targets.index(token),
             .top_p = task.top_p.at(token),
             .min_p = task.min_p.at(token),
             .temperature = task.temperature.at(token),
             .ties = vocabulary.ties,
             .format = vocabulary.format,
             .edge = -kInfinity};
    const double k = task.top_k.at(token);
    top_k = k >= 1 && k < kMaxVocabulary ? static_cast<int>(k) : 0;
    status = check_settings(temperature, top_p, min_p);
    if (target < 0 || target >= vocabulary.size) status = Status::BadTarget;
    if (target == task.ignore_index) status = Status::Ignored;
    if (temperature == 0) {
      temperature = 1;
      top_k = vocabulary.replays ? 0 : 1;
    }
    tempering.rate = smaller(kLog2E / static_cast<float>(temperature), FLT_MAX);
  }

  MOESAIC_SHARED bool is_live() const { return status == Status::Live; }
  MOESAIC_SHARED bool has_top_p() const { return top_p < 1; }
  MOESAIC_SHARED bool wants(Sweep sweep) const {
    return is_live() && (sweep.kind != Sweep::TopK || top_k > 0) &&
           (sweep.kind != Sweep::TopP || has_top_p());
  }
  // The top-p search ends with the kept mass, so a Total sweep is needed only for more than that.
  MOESAIC_SHARED bool needs_total(const LogProbsTask& task) const {
    return !has_top_p() || min_p > 0 || task.with_entropy;
  }
  MOESAIC_SHARED uint64_t mass_of(float logit) const { return to_mass(Exp::exp2(tempering.exponent(logit))); }

  MOESAIC_SHARED void set_extent(float row_top, float logit_of_target) {
    tempering.top = full_top = row_top;
    target_logit = logit_of_target;
    if (!(row_top > -kInfinity && row_top < kInfinity)) status = Status::BadRow;
  }

  // `count` logits equal `logit`, and `wanted` of them complete the top k.
  MOESAIC_SHARED void set_top_k_edge(float logit, uint32_t count, uint32_t wanted) {
    edge = logit;
    ties_kept = ties == FilterTies::Lowest ? wanted : count;
    split = ties_kept < count;
    outside = 0 - (count - ties_kept) * mass_of(logit);
  }

  // A token is kept while the mass ranked above it is below this.
  MOESAIC_SHARED uint64_t top_p_goal(uint64_t total) const {
    return clamped<uint64_t>(static_cast<uint64_t>(std::ceil(top_p * static_cast<double>(total))), 1, total);
  }

  // `count` logits equal `logit`, with `mass_above` before them and `wanted` more needed to reach the goal.
  MOESAIC_SHARED void set_top_p_edge(float logit, uint32_t count, uint64_t mass_above, uint64_t wanted) {
    const uint64_t each = mass_of(logit);
    edge = logit;
    ties_kept = ties == FilterTies::All ? count : static_cast<uint32_t>((wanted + each - 1) / each);
    split = ties_kept < count;
    kept.mass = mass_above + ties_kept * each;
  }

  MOESAIC_SHARED void apply_min_p() {
    if (!(min_p > 0)) return;
    const double lowest = tempering.top + temperature * std::log(smaller(min_p, 1.0));
    auto rounded = static_cast<float>(larger<double>(lowest, -FLT_MAX));
    if (rounded < lowest) rounded = key_value(ordered_key(rounded) + 1);
    if (rounded <= edge) return;
    edge = rounded;
    split = false;
  }

  // The sweep leaves out a split edge, whose share is known.
  MOESAIC_SHARED void set_total(MassSums swept, MassSums whole_row) {
    kept = swept;
    full = whole_row;
    if (split) add_kept(edge, ties_kept);
  }

  MOESAIC_SHARED void absorb(const LogProbsTask& task, Sweep sweep, const uint64_t* words) {
    if (sweep.kind == Sweep::Extent) return absorb_extent(task, words);
    if (sweep.is_digit()) return absorb_digit(sweep, words);
    const bool whole_row = task.vocabulary.full_entropy;
    set_total({words[0], task.with_entropy ? words[1] : 0},
              whole_row ? MassSums{words[2], words[3]} : MassSums{});
  }

  // Readies the state for a sweep that it wants.
  MOESAIC_SHARED void prepare(Sweep sweep) {
    if (sweep.kind == Sweep::Total) apply_min_p();
    if (is_first_digit(sweep)) prefix = 0;
  }
  MOESAIC_SHARED bool is_first_digit(Sweep sweep) const {
    return sweep.is_digit() && sweep.shift + sweep.bits == format.bits();
  }
  MOESAIC_SHARED bool needs_ties_before() const { return is_live() && split && target_logit == edge; }

  // `earlier_ties` counts the logits on the edge in the shards that are preferred to this one.
  MOESAIC_SHARED void finish(const LogProbsTask& task, int64_t output, uint32_t earlier_ties) {
    Saved saved{.outcome = status == Status::Ignored ? Outcome::Ignored : Outcome::Invalid};
    float log_prob = status == Status::Ignored ? 0 : kNaN;
    saved.entropy = log_prob;
    if (is_live()) {
      saved = conclude(task, earlier_ties);
      const bool inside = saved.outcome == Outcome::TargetInside;
      log_prob = inside ? static_cast<float>((double{target_logit} - tempering.top) / temperature) -
                              saved.log_sum * kLn2
                        : -kInfinity;
    }
    task.log_probs[output] = log_prob;
    if (task.entropy != nullptr) task.entropy[output] = saved.entropy;
    if (task.saved != nullptr) task.saved[output] = saved;
  }

 private:
  MOESAIC_SHARED void add_kept(float logit, uint32_t count) {
    const float exponent = tempering.exponent(logit);
    kept.add(exponent, Exp::exp2(exponent), count, true);
  }

  MOESAIC_SHARED void absorb_extent(const LogProbsTask& task, const uint64_t* words) {
    const auto logit = [&](ExtentWord word) { return format.value(static_cast<uint32_t>(words[word])); };
    set_extent(logit(kRowTopKey), logit(kTargetKey));
    if (!task.vocabulary.replays) return;
    if (words[kKeptVerdict] == kBadKeptId) status = Status::BadRow;
    target_replayed = words[kKeptVerdict] == kTargetKept;
    const float top = larger(logit(kKeptTopKey), task.keep_target ? target_logit : -kInfinity);
    if (top > -kInfinity) tempering.top = top;
  }

  MOESAIC_SHARED void absorb_digit(Sweep sweep, const uint64_t* words) {
    const uint32_t first_key = prefix << sweep.bits;
    const bool by_mass = sweep.kind == Sweep::TopP;
    if (!sweep.adds_counts()) {
      descend(sweep, [&](int bin) { return words[bin]; });
    } else if (by_mass) {
      descend(sweep, [&](int bin) -> uint64_t {
        const uint32_t count = count_in(words, bin);
        return count == 0 ? 0 : count * mass_of(format.value(first_key | bin));
      });
    } else {
      descend(sweep, [&](int bin) -> uint64_t { return count_in(words, bin); });
    }
    if (sweep.shift > 0) return;
    const uint32_t count = count_in(words, static_cast<int>(prefix - first_key));
    if (by_mass) return set_top_p_edge(format.value(prefix), count, above, goal);
    set_top_k_edge(format.value(prefix), count, static_cast<uint32_t>(goal));
  }

  // Appends the digit in which the goal is reached. One thread does this while a block waits, so the loops
  // have no early exit and write nothing, which lets their loads overlap.
  template <class AmountIn>
  MOESAIC_SHARED void descend(Sweep sweep, const AmountIn& amount_in) {
    const int bins = 1 << sweep.bits;
    uint64_t wanted = goal;
    if (is_first_digit(sweep)) {
      uint64_t seen = 0;
      for (int bin = 0; bin < bins; ++bin) seen += amount_in(bin);
      wanted =
          sweep.kind == Sweep::TopK ? smaller<uint64_t>(top_k, seen) : top_p_goal(seen + outside) - above;
    }
    uint64_t through = 0;
    uint64_t passed = 0;
    int digit = bins - 1;
    for (int bin = bins - 1; bin > 0; --bin) {
      through += amount_in(bin);
      passed = through < wanted ? through : passed;
      digit = through < wanted ? bin - 1 : digit;
    }
    goal = wanted - passed;
    if (sweep.kind == Sweep::TopP) above += passed;
    prefix = prefix << sweep.bits | digit;
  }

  // Goes by way of the excess over the best logit's mass, which keeps the digits of a probability near 1.
  static MOESAIC_SHARED float log_sum_of(MassSums sums) {
    if (sums.mass == 0) return 0;
    return std::log1p(static_cast<float>(sums.mass - static_cast<uint64_t>(kUnitMass)) * (1 / kUnitMass)) *
           kLog2E;
  }

  MOESAIC_SHARED Saved conclude(const LogProbsTask& task, uint32_t earlier_ties) {
    const bool replays = task.vocabulary.replays;
    const bool on_edge = target_logit == edge && (!split || ties_before < ties_kept);
    const bool selected = replays ? target_replayed : target_logit > edge || on_edge;
    const bool inside = target_logit > -kInfinity && (selected || task.keep_target);
    if (inside && !selected) add_kept(target_logit, 1);
    Saved saved{.tempering = tempering,
                .log_sum = log_sum_of(kept),
                .full_top = full_top,
                .edge = replays ? kInfinity : edge,
                .ties_kept = split ? static_cast<int32_t>(ties_kept - smaller(earlier_ties, ties_kept)) : -1,
                .outcome = inside ? Outcome::TargetInside : Outcome::TargetOutside};
    if (!task.with_entropy) return saved;
    const bool whole_row = task.vocabulary.full_entropy;
    const MassSums sums = whole_row ? full : kept;
    const float log_sum = whole_row ? saved.full_log_sum = log_sum_of(full) : saved.log_sum;
    if (sums.mass > 0)
      saved.entropy = (log_sum + static_cast<float>(sums.spread) / static_cast<float>(sums.mass)) * kLn2;
    return saved;
  }
};

// What a digit or Total sweep needs to know, small enough to live in registers.
struct SweepFilter {
  Sweep sweep;
  Tempering tempering;
  Tempering full_tempering;
  float lowest;  // logits under it do not count
  uint32_t prefix;

  template <class Exp>
  MOESAIC_SHARED SweepFilter(const Selection<Exp>& selection, Sweep which)
      : sweep(which),
        tempering(selection.tempering),
        full_tempering{selection.full_top, selection.tempering.rate},
        lowest(selection.edge),
        prefix(selection.prefix) {
    // The next float up from -0 would be +0, which equals it; the keys know only one zero.
    if (sweep.kind == Sweep::Total && selection.split) lowest = key_value(ordered_key(lowest) + 1);
  }
  template <class Key>
  MOESAIC_SHARED auto has_prefix(Key key) const {
    return key >> sweep.shift >> sweep.bits == prefix;
  }
  MOESAIC_SHARED int bin(uint32_t key) const {
    return static_cast<int>((key >> sweep.shift) & ((1U << sweep.bits) - 1));
  }
};

}  // namespace moesaic

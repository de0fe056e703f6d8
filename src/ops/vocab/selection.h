// One token's search for its kept set: the state between passes, and what each pass's result does to it.
#pragma once

#include <cfloat>

#include "ops/vocab/problem.h"

namespace moesaic {

enum class Status : uint8_t {
  Live,
  Ignored,
  BadRow,
  BadTarget,
  BadTemperature,
  BadTopP,
  BadMinP,
  BadShards,
  RanksDisagree
};

inline constexpr double kHighestTemperature = 1e30;

MOESAIC_HOST_DEVICE Status check_settings(double temperature, double top_p, double min_p) {
  if (!(temperature >= 0 && temperature <= kHighestTemperature)) return Status::BadTemperature;
  if (!(top_p >= 0)) return Status::BadTopP;
  return min_p >= 0 ? Status::Live : Status::BadMinP;
}

struct TokenSettings {
  double top_k = 0;
  double top_p = 1;
  double min_p = 0;
  double temperature = 1;
};

MOESAIC_HOST_DEVICE TokenSettings settings_of(const LogProbsProblem& problem, int64_t token) {
  return {problem.top_k.at(token), problem.top_p.at(token), problem.min_p.at(token),
          problem.temperature.at(token)};
}

// `Exp::exp2` must round as the back end's passes do, since masses from both are added together.
template <class Exp>
struct Selection {
  int64_t target;
  double top_p;
  double min_p;
  double temperature;
  int top_k;  // 0 when off
  Status status;
  FilterTies ties;
  bool joint;  // whether top-p is measured on more than what top-k keeps
  bool target_replayed;
  bool split;  // whether only some logits on the threshold are kept
  KeyFormat format;
  Tempering tempering;
  float full_top;
  float target_logit;

  float threshold;
  uint32_t ties_kept;
  uint32_t ties_before;  // logits equal to the target's that are preferred to it
  uint32_t own_ties;     // logits on the threshold; a stage narrows it to those in this rank's shard

  uint32_t prefix;  // the digits so far
  uint64_t goal;    // how much is still to be kept, from keys with that prefix
  uint64_t above;   // the mass above them
  // Corrects the mass that a pass sees to that of the top k: plus what a candidate list leaves out, minus the
  // ties that top-k dropped. It wraps round when negative.
  uint64_t outside;
  uint64_t row_mass;  // if `joint`
  MassSums kept;
  MassSums full;

  MOESAIC_HOST_DEVICE void begin(const LogProbsProblem& problem, int64_t token) {
    begin(problem, problem.vocabulary.targets.index(token), settings_of(problem, token));
  }
  MOESAIC_HOST_DEVICE void begin(const LogProbsProblem& problem, int64_t target_id,
                                 const TokenSettings& settings) {
    const Vocabulary& vocabulary = problem.vocabulary;
    *this = {.target = target_id,
             .top_p = settings.top_p,
             .min_p = settings.min_p,
             .temperature = settings.temperature,
             .ties = vocabulary.ties,
             .format = vocabulary.format,
             .threshold = -kInfinity};
    const double k = settings.top_k;
    top_k = k >= 1 && k < kMaxVocabulary ? static_cast<int>(k) : 0;
    status = check_settings(temperature, top_p, min_p);
    if (target < 0 || target >= vocabulary.size) status = Status::BadTarget;
    if (target == problem.ignore_index) status = Status::Ignored;
    if (temperature == 0) {
      temperature = 1;
      top_k = vocabulary.replays ? 0 : 1;
    }
    joint = problem.order == FilterOrder::Joint && top_k > 0 && has_top_p();
    tempering.rate = Tempering::rate_of(temperature);
  }

  MOESAIC_HOST_DEVICE bool is_live() const { return status == Status::Live; }
  MOESAIC_HOST_DEVICE bool has_top_p() const { return top_p < 1; }
  MOESAIC_HOST_DEVICE bool wants(Pass pass) const {
    return is_live() && (pass.kind != Pass::TopK || top_k > 0) && (pass.kind != Pass::TopP || has_top_p()) &&
           (pass.kind != Pass::RowMass || joint);
  }
  // The top-p search ends with the kept mass, so a Total pass is needed only for more than that.
  MOESAIC_HOST_DEVICE bool needs_total(const LogProbsProblem& problem) const {
    return !has_top_p() || min_p > 0 || problem.with_entropy;
  }
  MOESAIC_HOST_DEVICE uint64_t mass_of(float logit) const {
    return to_mass(Exp::exp2(tempering.exponent(logit)));
  }

  MOESAIC_HOST_DEVICE void set_max(float row_top, float logit_of_target) {
    tempering.top = full_top = row_top;
    target_logit = logit_of_target + 0.F;  // -0 becomes 0, as it does where the logit travels as a key
    if (!(row_top > -kInfinity && row_top < kInfinity)) status = Status::BadRow;
  }

  // `count` logits equal `logit`, and `wanted` of them complete the top k.
  MOESAIC_HOST_DEVICE void set_top_k_threshold(float logit, uint32_t count, uint32_t wanted) {
    threshold = logit;
    own_ties = count;
    ties_kept = ties == FilterTies::Lowest ? wanted : count;
    split = ties_kept < count;
    outside = 0 - (count - ties_kept) * mass_of(logit);
  }

  // A token is kept while the mass ranked above it is below this. `total` is the mass that top-k keeps.
  MOESAIC_HOST_DEVICE uint64_t top_p_goal(uint64_t total) const {
    return clamped<uint64_t>(
        static_cast<uint64_t>(std::ceil(top_p * static_cast<double>(joint ? row_mass : total))), 1, total);
  }

  // `count` logits equal `logit`, with `mass_above` before them and `wanted` more needed to reach the goal.
  MOESAIC_HOST_DEVICE void set_top_p_threshold(float logit, uint32_t count, uint64_t mass_above,
                                               uint64_t wanted) {
    const uint64_t each = larger<uint64_t>(mass_of(logit), 1);  // 0 only if a message was garbled
    threshold = logit;
    own_ties = count;
    ties_kept = ties == FilterTies::All ? count : static_cast<uint32_t>((wanted + each - 1) / each);
    split = ties_kept < count;
    kept.mass = mass_above + ties_kept * each;
  }

  MOESAIC_HOST_DEVICE void apply_min_p() {
    if (!(min_p > 0)) return;
    const double lowest = tempering.top + temperature * std::log(smaller(min_p, 1.0));
    auto rounded = static_cast<float>(larger<double>(lowest, -FLT_MAX));
    if (rounded < lowest) rounded = key_value(ordered_key(rounded) + 1);
    if (rounded <= threshold) return;
    threshold = rounded;
    split = false;
  }

  // The Total pass leaves out the logits on a split threshold, so the kept ones among them are added here.
  MOESAIC_HOST_DEVICE void set_total(MassSums scanned, MassSums whole_row) {
    kept = scanned;
    full = whole_row;
    if (split) add_kept(threshold, ties_kept);
  }

  MOESAIC_HOST_DEVICE void absorb(const LogProbsProblem& problem, Pass pass, const uint64_t* words) {
    if (pass.kind == Pass::Max) return absorb_max(problem, words);
    if (pass.is_digit()) return absorb_digit(pass, words);
    if (pass.kind == Pass::RowMass) {
      row_mass = words[0];
      return;
    }
    const bool whole_row = problem.vocabulary.full_entropy;
    set_total({words[0], problem.with_entropy ? words[1] : 0},
              whole_row ? MassSums{words[2], words[3]} : MassSums{});
  }

  // Readies the state for a pass that it wants.
  MOESAIC_HOST_DEVICE void prepare(Pass pass) {
    if (pass.kind == Pass::Total) apply_min_p();
    if (is_first_digit(pass)) prefix = 0;
  }
  MOESAIC_HOST_DEVICE bool is_first_digit(Pass pass) const {
    return pass.is_digit() && pass.shift + pass.bits == format.bits();
  }
  MOESAIC_HOST_DEVICE bool needs_ties_before() const {
    return is_live() && split && target_logit == threshold;
  }

  // `earlier_ties` counts the logits on the threshold in the shards that are preferred to this one.
  MOESAIC_HOST_DEVICE void finish(const LogProbsProblem& problem, int64_t output, uint32_t earlier_ties) {
    Saved saved{.outcome = status == Status::Ignored ? Outcome::Ignored : Outcome::Invalid};
    float log_prob = status == Status::Ignored ? 0 : kNaN;
    saved.entropy = log_prob;
    if (is_live()) {
      saved = conclude(problem, earlier_ties);
      const bool inside = saved.outcome == Outcome::TargetInside;
      log_prob = inside ? static_cast<float>((double{target_logit} - tempering.top) / temperature) -
                              saved.log_sum * kLn2
                        : -kInfinity;
    }
    problem.log_probs[output] = log_prob;
    if (problem.entropy != nullptr) problem.entropy[output] = saved.entropy;
    if (problem.saved != nullptr) problem.saved[output] = saved;
  }

 private:
  MOESAIC_HOST_DEVICE void add_kept(float logit, uint32_t count) {
    const float exponent = tempering.exponent(logit);
    kept.add(exponent, Exp::exp2(exponent), count, true);
  }

  MOESAIC_HOST_DEVICE void absorb_max(const LogProbsProblem& problem, const uint64_t* words) {
    const auto logit = [&](MaxWord word) { return format.value(static_cast<uint32_t>(words[word])); };
    set_max(logit(kRowTopKey), logit(kTargetKey));
    if (!problem.vocabulary.replays) return;
    if (words[kKeptVerdict] == kBadKeptId) status = Status::BadRow;
    target_replayed = words[kKeptVerdict] == kTargetKept;
    const float top = larger(logit(kKeptTopKey), problem.keep_target ? target_logit : -kInfinity);
    if (top > -kInfinity) tempering.top = top;
  }

  MOESAIC_HOST_DEVICE void absorb_digit(Pass pass, const uint64_t* words) {
    const uint32_t first_key = prefix << pass.bits;
    const bool by_mass = pass.kind == Pass::TopP;
    if (!pass.adds_counts()) {
      choose_bucket(pass, [&](int bin) { return words[bin]; });
    } else if (by_mass) {
      choose_bucket(pass, [&](int bin) -> uint64_t {
        const uint32_t count = count_in(words, bin);
        return count == 0 ? 0 : count * mass_of(format.value(first_key | bin));
      });
    } else {
      choose_bucket(pass, [&](int bin) -> uint64_t { return count_in(words, bin); });
    }
    if (pass.shift > 0) return;
    const uint32_t count = count_in(words, static_cast<int>(prefix - first_key));
    if (by_mass) return set_top_p_threshold(format.value(prefix), count, above, goal);
    set_top_k_threshold(format.value(prefix), count, static_cast<uint32_t>(goal));
  }

  // Appends the digit in which the goal is reached. One thread does this while a block waits, so the loops
  // have no early exit and write nothing, which lets their loads overlap.
  template <class AmountIn>
  MOESAIC_HOST_DEVICE void choose_bucket(Pass pass, const AmountIn& amount_in) {
    const int bins = 1 << pass.bits;
    uint64_t wanted = goal;
    if (is_first_digit(pass)) {
      uint64_t seen = 0;
      for (int bin = 0; bin < bins; ++bin) seen += amount_in(bin);
      wanted = pass.kind == Pass::TopK ? smaller<uint64_t>(top_k, seen) : top_p_goal(seen + outside) - above;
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
    if (pass.kind == Pass::TopP) above += passed;
    prefix = prefix << pass.bits | digit;
  }

  // log1p of the mass beyond the best logit's keeps the digits of a probability near 1.
  static MOESAIC_HOST_DEVICE float log_sum_of(MassSums sums) {
    if (sums.mass == 0) return 0;
    return std::log1p(static_cast<float>(sums.mass - static_cast<uint64_t>(kUnitMass)) * (1 / kUnitMass)) *
           kLog2E;
  }

  MOESAIC_HOST_DEVICE Saved conclude(const LogProbsProblem& problem, uint32_t earlier_ties) {
    const bool replays = problem.vocabulary.replays;
    const bool on_threshold = target_logit == threshold && (!split || ties_before < ties_kept);
    const bool selected = replays ? target_replayed : target_logit > threshold || on_threshold;
    const bool inside = target_logit > -kInfinity && (selected || problem.keep_target);
    if (inside && !selected) add_kept(target_logit, 1);
    Saved saved{.tempering = tempering,
                .log_sum = log_sum_of(kept),
                .full_top = full_top,
                .threshold = replays ? kInfinity : threshold,
                .ties_kept = split ? static_cast<int32_t>(ties_kept - smaller(earlier_ties, ties_kept)) : -1,
                .outcome = inside ? Outcome::TargetInside : Outcome::TargetOutside};
    if (!problem.with_entropy) return saved;
    const bool whole_row = problem.vocabulary.full_entropy;
    const MassSums sums = whole_row ? full : kept;
    const float log_sum = whole_row ? saved.full_log_sum = log_sum_of(full) : saved.log_sum;
    if (sums.mass > 0)
      saved.entropy = (log_sum + static_cast<float>(sums.entropy_sum) / static_cast<float>(sums.mass)) * kLn2;
    return saved;
  }
};

// What a digit or Total pass needs to know, small enough to live in registers.
struct PassFilter {
  Pass pass;
  Tempering tempering;
  Tempering full_tempering;
  float lowest;  // logits under it do not count
  uint32_t prefix;

  template <class Exp>
  MOESAIC_HOST_DEVICE PassFilter(const Selection<Exp>& selection, Pass which)
      : pass(which),
        tempering(selection.tempering),
        full_tempering{selection.full_top, selection.tempering.rate},
        lowest(selection.threshold),
        prefix(selection.prefix) {
    // Step to the next float through the keys, which have one zero: the float after -0 would be +0, its
    // equal.
    if (pass.kind == Pass::Total && selection.split) lowest = key_value(ordered_key(lowest) + 1);
  }
  template <class Key>
  MOESAIC_HOST_DEVICE auto has_prefix(Key key) const {
    return key >> pass.shift >> pass.bits == prefix;
  }
  MOESAIC_HOST_DEVICE int bin(uint32_t key) const {
    return static_cast<int>((key >> pass.shift) & ((1U << pass.bits) - 1));
  }
};

}  // namespace moesaic

#include "moesaic/log_probs.h"

#include "ops/vocab/arguments.h"
#include "ops/vocab/fingerprint.h"
#include "ops/vocab/selection.h"
#include "ops/vocab/slice_backward.h"

namespace moesaic {
namespace {

// `seen` has a flag for each id, all clear before and after.
void check_kept_ids(const Call& call, const Vocabulary& vocabulary, int64_t token, std::vector<bool>& seen) {
  for (int64_t i = 0; i < vocabulary.kept_count; ++i) {
    const int64_t id = vocabulary.kept_id(token, i);
    call.check_range(id, "kept", -1, vocabulary.size - 1);
    if (id < 0) continue;
    call.require(!seen[id], "kept must hold distinct ids, padded with -1, got ", id, " twice");
    seen[id] = true;
  }
  for (int64_t i = 0; i < vocabulary.kept_count; ++i)
    seen[larger<int64_t>(vocabulary.kept_id(token, i), 0)] = false;
}

// On the CPU. What an ignored token holds is never looked at.
void check_token_values(Call& call, const LogProbsProblem& problem, int64_t first, int64_t count) {
  if (!call.can_read_values() || !call.start()) return;
  const Vocabulary& vocabulary = problem.vocabulary;
  std::vector<bool> seen(vocabulary.replays ? vocabulary.size : 0);
  for (int64_t token = first; token < first + count; ++token) {
    const int64_t target = vocabulary.targets.index(token);
    if (target == problem.ignore_index) continue;
    call.require(target >= 0 && target < vocabulary.size, "targets must be from 0 to ", vocabulary.size - 1,
                 " or ignore_index, got ", target);
    require_settings(call, problem.temperature.at(token), problem.top_p.at(token), problem.min_p.at(token));
    check_kept_ids(call, vocabulary, token, seen);
  }
}

void add_outputs(Call& call, const LogProbsOutputs& outputs, const Dims& shape, LogProbsProblem& problem) {
  problem.log_probs = call.output<float>(outputs.log_probs, "log_probs", DType::Float32, shape);
  problem.entropy = call.optional_output<float>(outputs.entropy, "entropy", DType::Float32, shape);
  problem.saved = call.optional_output<Saved>(outputs.saved, "saved", DType::Int32,
                                              shape.followed_by({kLogProbsSavedWords}));
}

uint64_t fingerprint_of_call(const LogProbsProblem& problem, const std::vector<Pass>& passes) {
  const Vocabulary& vocabulary = problem.vocabulary;
  uint64_t hash =
      fingerprint_of(vocabulary.format.dtype, vocabulary.size, vocabulary.ties, vocabulary.full_entropy,
                     problem.order, problem.keep_target, problem.with_entropy);
  for (const Pass& pass : passes) hash = mix_into(hash, pass.kind);
  return hash;
}

Collective collective_after(Pass pass) {
  if (pass.kind == Pass::Done) return Collective::None;
  if (pass.kind == Pass::LocalTopK || pass.kind == Pass::Ties) return Collective::Gather;
  return pass.kind == Pass::Max ? Collective::Max : Collective::Sum;
}

// On the CPU, after stage 1. All ranks have found the same, so all of them throw here and none is left
// waiting.
void check_ranks(const Call& call, const StageProblem& problem) {
  if (problem.index != 1 || !call.can_read_values()) return;
  const Vocabulary& vocabulary = problem.call.vocabulary;
  for (int64_t i = 0; i < problem.tokens; ++i) {
    Selection<Math<float>> selection{};
    __builtin_memcpy(&selection, problem.state + i * kLogProbsStateWords + kBinWords, sizeof(selection));
    call.require(selection.status != Status::BadShards, "the shards of logits must tile vocab_size ",
                 vocabulary.size, " in rank order, got vocab_start ", vocabulary.start, " and ",
                 vocabulary.width, " columns on rank ", problem.rank);
    call.require(
        selection.status != Status::RanksDisagree,
        "all ranks of group must pass the same targets, kept, temperature, filters and other options, "
        "but they differ for token ",
        problem.first_token + i);
  }
}

}  // namespace

void log_probs(const Context& context, const View& logits, const View& targets,
               const LogProbsOptions& options, const LogProbsOutputs& outputs) {
  Call call(context, "log_probs");
  LogProbsProblem problem = problem_of(call, logits, &targets, options, {}, bool{outputs.entropy});
  require_whole(call, problem.vocabulary);
  add_outputs(call, outputs, targets.shape, problem);
  check_token_values(call, problem, 0, problem.vocabulary.tokens);
  call.run(problem);
}

Collective log_probs_stage(const Context& context, const View& logits, const View& targets,
                           const LogProbsOptions& options, const Shard& shard, const LogProbsStage& stage,
                           const Output& message, const LogProbsOutputs& outputs) {
  Call call(context, "log_probs");
  StageProblem problem{problem_of(call, logits, &targets, options, shard, bool{outputs.entropy}), shard.rank,
                       shard.ranks, stage.first_token};
  const std::vector<Pass> passes = plan_sharded_passes(problem.call, static_cast<bool>(outputs.saved));
  call.check_range(stage.index, "stage.index", 0, static_cast<int64_t>(passes.size()) - 1);
  call.require(stage.state.shape.rank() == 2, "stage.state must have 2 dimensions, got shape ",
               stage.state.shape);
  problem.tokens = stage.state.shape[0];
  call.check_range(stage.first_token, "stage.first_token", 0,
                   problem.call.vocabulary.tokens - problem.tokens);
  problem.state =
      call.output<uint64_t>(stage.state, "stage.state", DType::Int64, {problem.tokens, kLogProbsStateWords});
  problem.index = static_cast<int>(stage.index);
  problem.fingerprint = fingerprint_of_call(problem.call, passes);
  problem.produced = passes[stage.index];
  if (problem.index > 0) {
    problem.absorbed = passes[stage.index - 1];
    const int64_t copies = collective_after(problem.absorbed) == Collective::Gather ? shard.ranks : 1;
    const View received = stage.received.value_or(View::dense(nullptr, DType::Int64, {0}, context.device));
    call.check(received, "stage.received", DType::Int64, {copies * problem.message_words(problem.absorbed)});
    problem.received = static_cast<const uint64_t*>(call.dense(received));
  }
  if (problem.produced.kind != Pass::Done) {
    problem.message =
        call.output<uint64_t>(message, "message", DType::Int64, {problem.message_words(problem.produced)});
    call.run(problem);
    check_ranks(call, problem);
    return collective_after(problem.produced);
  }
  add_outputs(call, outputs, {problem.tokens}, problem.call);
  call.run(problem);
  check_ranks(call, problem);
  check_token_values(call, problem.call, problem.first_token, problem.tokens);
  return Collective::None;
}

void log_probs_slice_backward(const Context& context, const std::optional<View>& grad_log_probs,
                              const std::optional<View>& grad_entropy, const View& logits,
                              const View& targets, const LogProbsOptions& options, const Shard& shard,
                              const View& saved, const Output& grad_logits, const Output& next_saved) {
  Call call(context, "log_probs_backward");
  const auto gradient = [&](const std::optional<View>& grad, const char* name) {
    if (!grad) return Values{};
    call.check(*grad, name, Accepts::Floating, targets.shape);
    return call.values(*grad);
  };
  const Vocabulary vocabulary = vocabulary_of(call, logits, &targets, options, shard);
  call.check(saved, "saved", DType::Int32, targets.shape.followed_by({kLogProbsSavedWords}));
  const LogProbsBackwardProblem problem{
      vocabulary,
      gradient(grad_log_probs, "grad_log_probs"),
      gradient(grad_entropy, "grad_entropy"),
      static_cast<const Saved*>(call.dense(saved)),
      call.output(grad_logits, "grad_logits", logits.dtype, logits.shape),
      call.optional_output<Saved>(next_saved, "next_saved", DType::Int32, saved.shape)};
  if (vocabulary.width > 0 || next_saved) call.run(problem);
}

void log_probs_backward(const Context& context, const std::optional<View>& grad_log_probs,
                        const std::optional<View>& grad_entropy, const View& logits, const View& targets,
                        const LogProbsOptions& options, const Shard& shard, const View& saved,
                        const Output& grad_logits) {
  log_probs_slice_backward(context, grad_log_probs, grad_entropy, logits, targets, options, shard, saved,
                           grad_logits, {});
}

}  // namespace moesaic

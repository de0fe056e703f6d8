#include "moesaic/log_probs.h"

#include "core/call.h"
#include "log_probs/selection.h"

namespace moesaic {
namespace {

Vocabulary vocabulary_of(Call& call, const View& logits, const View& targets, const LogProbsOptions& options,
                         const Shard& shard) {
  call.check_rank(logits, "logits", Accepts::Floating, 1);
  const Dims leading = logits.shape.without_last();
  call.check(targets, "targets", Accepts::Index, leading);
  call.check_choice(options.ties, "ties", FilterTies::All);
  call.check_choice(options.entropy, "entropy", Entropy::Full);
  call.check_range(shard.ranks, "ranks", 1, kMaxVocabulary);
  call.check_range(shard.rank, "rank", 0, shard.ranks - 1);
  call.require(options.vocab_size || !shard.vocab_start, "vocab_start needs vocab_size, got none");
  const int64_t width = logits.shape[-1];
  const int64_t size = options.vocab_size.value_or(width * shard.ranks);
  call.check_range(size, options.vocab_size ? "vocab_size" : "the vocabulary of logits", 1, kMaxVocabulary);
  // A start out of range is left for all ranks to find together, as shards that do not tile.
  const int64_t start = clamped<int64_t>(shard.vocab_start.value_or(shard.rank * width), -1, INT32_MAX);
  Vocabulary vocabulary{.logits = call.rows(logits),
                        .format = {logits.dtype},
                        .tokens = leading.product(),
                        .width = width,
                        .columns = static_cast<int>(clamped<int64_t>(size - start, 0, width)),
                        .start = start,
                        .size = size,
                        .targets = call.values(targets),
                        .replays = options.kept.has_value(),
                        .ties = options.ties,
                        .full_entropy = options.entropy == Entropy::Full};
  if (options.kept) {
    call.check_rank(*options.kept, "kept", Accepts::Index, 1);
    vocabulary.kept_count = options.kept->shape[-1];
    call.check(*options.kept, "kept", Accepts::Index, leading.followed_by({vocabulary.kept_count}));
    call.check_range(vocabulary.kept_count, "the last dimension of kept", 0, kMaxVocabulary);
    vocabulary.kept = {call.rows(*options.kept), options.kept->dtype};
  }
  return vocabulary;
}

void require_whole(const Call& call, const Vocabulary& vocabulary) {
  call.require(vocabulary.size <= vocabulary.width, "vocab_size must be at most the ", vocabulary.width,
               " columns of logits, got ", vocabulary.size);
}

Setting setting_of(Call& call, const PerToken& option, const char* name, Accepts accepts, const View& targets,
                   double neutral) {
  if (!option.tensor) return {.scalar = option.scalar};
  call.check(*option.tensor, name, accepts, targets.shape);
  return {call.values(*option.tensor), neutral};
}

void require_settings(const Call& call, double temperature, double top_p, double min_p) {
  const Status status = check_settings(temperature, top_p, min_p);
  call.require(status != Status::BadTemperature, "temperature must be from 0 to ", kHighestTemperature,
               ", got ", temperature);
  call.require(status != Status::BadTopP, "top_p must be 0 or more, got ", top_p);
  call.require(status != Status::BadMinP, "min_p must be 0 or more, got ", min_p);
}

LogProbsTask task_of(Call& call, const View& logits, const View& targets, const LogProbsOptions& options,
                     const Shard& shard, const LogProbsOutputs& outputs) {
  LogProbsTask task{
      .vocabulary = vocabulary_of(call, logits, targets, options, shard),
      .top_k = {.scalar = 0},
      .top_p = {.scalar = 1},
      .min_p = {.scalar = 0},
      .temperature = setting_of(call, options.temperature, "temperature", Accepts::Real, targets, 1),
      .ignore_index = options.ignore_index,
      .keep_target = options.keep_target,
      .with_entropy = static_cast<bool>(outputs.entropy)};
  if (!options.kept) {
    task.top_k = setting_of(call, options.top_k, "top_k", Accepts::Index, targets, 0);
    task.top_p = setting_of(call, options.top_p, "top_p", Accepts::Real, targets, 1);
    task.min_p = setting_of(call, options.min_p, "min_p", Accepts::Real, targets, 0);
  }
  require_settings(call, task.temperature.scalar, task.top_p.scalar, task.min_p.scalar);
  task.vocabulary.full_entropy = task.vocabulary.full_entropy && task.with_entropy;
  task.scratch = call.scratch<uint32_t>(call.workers() * task.scratch_words());
  return task;
}

// On the CPU. What an ignored token holds is never looked at.
void check_token_values(Call& call, const LogProbsTask& task, int64_t first, int64_t count) {
  if (!call.can_read_values() || !call.start()) return;
  const Vocabulary& vocabulary = task.vocabulary;
  for (int64_t token = first; token < first + count; ++token) {
    const int64_t target = vocabulary.targets.index(token);
    if (target == task.ignore_index) continue;
    call.require(target >= 0 && target < vocabulary.size, "targets must be from 0 to ", vocabulary.size - 1,
                 " or ignore_index, got ", target);
    require_settings(call, task.temperature.at(token), task.top_p.at(token), task.min_p.at(token));
    for (int64_t i = 0; i < vocabulary.kept_count; ++i)
      call.check_range(vocabulary.kept_id(token, i), "kept", -1, vocabulary.size - 1);
  }
}

void add_outputs(Call& call, const LogProbsOutputs& outputs, const Dims& shape, LogProbsTask& task) {
  task.log_probs = call.output<float>(outputs.log_probs, "log_probs", DType::Float32, shape);
  task.entropy = call.optional_output<float>(outputs.entropy, "entropy", DType::Float32, shape);
  task.saved = call.optional_output<Saved>(outputs.saved, "saved", DType::Int32,
                                           shape.followed_by({kLogProbsSavedWords}));
}

// Depends on nothing that can differ between ranks.
std::vector<Sweep> schedule_of(const LogProbsTask& task, const LogProbsOptions& options, bool saves) {
  const bool filters = !task.vocabulary.replays;
  const bool may_be_greedy = options.temperature.tensor || task.temperature.scalar == 0;
  const bool top_k = filters && (options.top_k.tensor || task.top_k.scalar >= 1 || may_be_greedy);
  const bool top_p = filters && (options.top_p.tensor || task.top_p.scalar < 1);
  const bool min_p = filters && (options.min_p.tensor || task.min_p.scalar > 0);
  std::vector<Sweep> sweeps;
  if (task.top_k.scalar >= 1 && task.top_k.scalar <= kMostGatheredKeys && !task.vocabulary.full_entropy) {
    sweeps.push_back({Sweep::Best});
  } else {
    const SweepPlan plan{task.vocabulary.format.bits(), top_k, top_p,
                         task.top_p.scalar >= 1 || min_p || task.with_entropy};
    for (Sweep sweep; sweep.kind != Sweep::Done; sweep = sweep.next(plan)) sweeps.push_back(sweep);
  }
  const bool may_split =
      (top_p && options.ties != FilterTies::All) || (top_k && options.ties == FilterTies::Lowest);
  if (saves && may_split) sweeps.push_back({Sweep::Ties});
  sweeps.push_back({Sweep::Done});
  return sweeps;
}

Collective collective_after(Sweep sweep) {
  if (sweep.kind == Sweep::Done) return Collective::None;
  if (sweep.kind == Sweep::Best || sweep.kind == Sweep::Ties) return Collective::Gather;
  return sweep.kind == Sweep::Extent ? Collective::Max : Collective::Sum;
}

void check_shards_tiled(const Call& call, const StageTask& task) {
  if (!call.can_read_values() || task.tokens == 0) return;
  Selection<Math<float>> first{};
  __builtin_memcpy(&first, task.state + kBinWords, sizeof(first));
  const Vocabulary& vocabulary = task.call.vocabulary;
  call.require(first.status != Status::BadShards, "the shards of logits must tile vocab_size ",
               vocabulary.size, " in rank order, got vocab_start ", vocabulary.start, " and ",
               vocabulary.width, " columns on rank ", task.rank);
}

}  // namespace

void log_probs(const Context& context, const View& logits, const View& targets,
               const LogProbsOptions& options, const LogProbsOutputs& outputs) {
  Call call(context, "log_probs");
  LogProbsTask task = task_of(call, logits, targets, options, {}, outputs);
  require_whole(call, task.vocabulary);
  add_outputs(call, outputs, targets.shape, task);
  check_token_values(call, task, 0, task.vocabulary.tokens);
  call.run(task);
}

Collective log_probs_stage(const Context& context, const View& logits, const View& targets,
                           const LogProbsOptions& options, const Shard& shard, const LogProbsStage& stage,
                           const Output& message, const LogProbsOutputs& outputs) {
  Call call(context, "log_probs");
  StageTask task{task_of(call, logits, targets, options, shard, outputs), shard.rank, shard.ranks,
                 stage.first_token};
  const std::vector<Sweep> sweeps = schedule_of(task.call, options, static_cast<bool>(outputs.saved));
  call.check_range(stage.index, "stage.index", 0, static_cast<int64_t>(sweeps.size()) - 1);
  call.check_rank(stage.state, "stage.state", Accepts::Index, 2);
  task.tokens = stage.state.shape[0];
  call.check_range(stage.first_token, "stage.first_token", 0, task.call.vocabulary.tokens - task.tokens);
  task.state =
      call.output<uint64_t>(stage.state, "stage.state", DType::Int64, {task.tokens, kLogProbsStateWords});
  task.index = static_cast<int>(stage.index);
  task.produced = sweeps[stage.index];
  if (task.index > 0) {
    task.absorbed = sweeps[stage.index - 1];
    const int64_t copies = collective_after(task.absorbed) == Collective::Gather ? shard.ranks : 1;
    const View received = stage.received.value_or(View::dense(nullptr, DType::Int64, {0}, context.device));
    call.check(received, "stage.received", DType::Int64, {copies * task.message_words(task.absorbed)});
    task.received = static_cast<const uint64_t*>(call.dense(received));
  }
  if (task.produced.kind != Sweep::Done) {
    task.message =
        call.output<uint64_t>(message, "message", DType::Int64, {task.message_words(task.produced)});
    call.run(task);
    return collective_after(task.produced);
  }
  add_outputs(call, outputs, {task.tokens}, task.call);
  call.run(task);
  check_shards_tiled(call, task);
  check_token_values(call, task.call, task.first_token, task.tokens);
  return Collective::None;
}

void log_probs_backward(const Context& context, const std::optional<View>& grad_log_probs,
                        const std::optional<View>& grad_entropy, const View& logits, const View& targets,
                        const LogProbsOptions& options, const Shard& shard, const View& saved,
                        const Output& grad_logits) {
  Call call(context, "log_probs_backward");
  const auto gradient = [&](const std::optional<View>& grad, const char* name) {
    if (!grad) return Values{};
    call.check(*grad, name, Accepts::Floating, targets.shape);
    return call.values(*grad);
  };
  const Vocabulary vocabulary = vocabulary_of(call, logits, targets, options, shard);
  call.check(saved, "saved", DType::Int32, targets.shape.followed_by({kLogProbsSavedWords}));
  const LogProbsBackwardTask task{vocabulary, gradient(grad_log_probs, "grad_log_probs"),
                                  gradient(grad_entropy, "grad_entropy"),
                                  static_cast<const Saved*>(call.dense(saved)),
                                  call.output(grad_logits, "grad_logits", logits.dtype, logits.shape)};
  if (vocabulary.width > 0) call.run(task);
}

}  // namespace moesaic

#include "ops/vocab/arguments.h"

#include "ops/vocab/selection.h"

namespace moesaic {

Vocabulary vocabulary_of(Call& call, const View& logits, const View* targets, const LogProbsOptions& options,
                         const Shard& shard) {
  call.check_rank(logits, "logits", Accepts::Floating, 1);
  const Dims leading = logits.shape.without_last();
  if (targets != nullptr) call.check(*targets, "targets", Accepts::Integer, leading);
  call.check_choice(options.ties, "ties", FilterTies::All);
  call.check_choice(options.order, "order", FilterOrder::Joint);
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
                        .targets = targets != nullptr ? call.values(call.indices(*targets)) : Values{},
                        .replays = options.kept.has_value(),
                        .ties = options.ties,
                        .full_entropy = options.entropy == Entropy::Full};
  if (options.kept) {
    call.check_rank(*options.kept, "kept", Accepts::Integer, 1);
    vocabulary.kept_count = options.kept->shape[-1];
    call.check(*options.kept, "kept", Accepts::Integer, leading.followed_by({vocabulary.kept_count}));
    call.check_range(vocabulary.kept_count, "the last dimension of kept", 0, kMaxVocabulary);
    vocabulary.kept = call.index_rows(*options.kept);
  }
  return vocabulary;
}

void require_whole(const Call& call, const Vocabulary& vocabulary) {
  call.require(vocabulary.size <= vocabulary.width, "vocab_size must be at most the ", vocabulary.width,
               " columns of logits, got ", vocabulary.size);
}

void require_settings(const Call& call, double temperature, double top_p, double min_p) {
  const Status status = check_settings(temperature, top_p, min_p);
  call.require(status != Status::BadTemperature, "temperature must be from 0 to ", kHighestTemperature,
               ", got ", temperature);
  call.require(status != Status::BadTopP, "top_p must be 0 or more, got ", top_p);
  call.require(status != Status::BadMinP, "min_p must be 0 or more, got ", min_p);
}

LogProbsProblem problem_of(Call& call, const View& logits, const View* targets,
                           const LogProbsOptions& options, const Shard& shard, bool with_entropy) {
  const Vocabulary vocabulary = vocabulary_of(call, logits, targets, options, shard);
  const Dims tokens = logits.shape.without_last();
  LogProbsProblem problem{
      .vocabulary = vocabulary,
      .top_k = {.scalar = 0},
      .top_p = {.scalar = 1},
      .min_p = {.scalar = 0},
      .temperature = call.setting(options.temperature, "temperature", Accepts::Real, tokens, 1),
      .ignore_index = options.ignore_index,
      .order = options.order,
      .keep_target = options.keep_target,
      .with_entropy = with_entropy};
  if (!options.kept) {
    problem.top_k = call.setting(options.top_k, "top_k", Accepts::Integer, tokens, 0);
    problem.top_p = call.setting(options.top_p, "top_p", Accepts::Real, tokens, 1);
    problem.min_p = call.setting(options.min_p, "min_p", Accepts::Real, tokens, 0);
  }
  require_settings(call, problem.temperature.scalar, problem.top_p.scalar, problem.min_p.scalar);
  problem.vocabulary.full_entropy = problem.vocabulary.full_entropy && problem.with_entropy;
  if (call.on_cuda()) return problem;
  problem.lists = plan_cpu_lists(problem.vocabulary);
  problem.scratch = call.scratch<uint32_t>(larger(call.context().threads, 1) * problem.lists.words());
  return problem;
}

}  // namespace moesaic

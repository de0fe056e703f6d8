#include "moesaic/sample.h"

#include "ops/vocab/arguments.h"
#include "ops/vocab/draw.h"

namespace moesaic {
namespace {

Values uniform_values(Call& call, const View& uniform, const Dims& tokens) {
  call.check(uniform, "uniform", Accepts::Anything, tokens);
  call.require(uniform.dtype == DType::Float32 || uniform.dtype == DType::Float64,
               "uniform must be float32 or float64, got ", uniform.dtype);
  return call.values(uniform);
}

void check_token_values(Call& call, const SampleProblem& problem) {
  if (!call.can_read_values() || !call.start()) return;
  const LogProbsProblem& filter = problem.filter;
  for (int64_t token = 0; token < filter.vocabulary.tokens; ++token) {
    const double uniform = uniform_of(problem, token);
    call.require(is_uniform(uniform), "uniform must be from 0 to 1, got ", uniform);
    require_settings(call, filter.temperature.at(token), filter.top_p.at(token), filter.min_p.at(token));
  }
}

}  // namespace

void sample(const Context& context, const View& logits, const View& uniform, const SampleOptions& options,
            const SampleOutputs& outputs) {
  Call call(context, "sample");
  const LogProbsOptions filters{.top_k = options.top_k,
                                .top_p = options.top_p,
                                .min_p = options.min_p,
                                .temperature = options.temperature,
                                .ties = options.ties,
                                .vocab_size = options.vocab_size,
                                .order = options.order};
  SampleProblem problem{problem_of(call, logits, nullptr, filters, {}, false)};
  require_whole(call, problem.filter.vocabulary);
  if (options.max_kept) call.check_range(*options.max_kept, "max_kept", 1, kMaxVocabulary);
  call.require(options.max_kept || !outputs.kept, "kept needs max_kept, got none");
  const Dims tokens = logits.shape.without_last();
  problem.uniform = uniform_values(call, uniform, tokens);
  problem.max_kept = static_cast<int>(options.max_kept.value_or(0));
  problem.filter.log_probs = call.output<float>(outputs.log_probs, "log_probs", DType::Float32, tokens);
  problem.tokens = call.output<int64_t>(outputs.tokens, "tokens", DType::Int64, tokens);
  problem.kept =
      call.optional_output<int32_t>(outputs.kept, "kept", DType::Int32, with_width(logits, problem.max_kept));
  problem.filter.saved = call.optional_output<Saved>(outputs.saved, "saved", DType::Int32,
                                                     with_width(logits, kLogProbsSavedWords));
  check_token_values(call, problem);
  call.run(problem);
}

void sample_backward(const Context& context, const View& grad_log_probs, const View& logits,
                     const View& tokens, const SampleOptions& options, const View& saved,
                     const Output& grad_logits) {
  // `saved` has the rest of what the options did.
  log_probs_backward(context, grad_log_probs, {}, logits, tokens,
                     {.ties = options.ties, .vocab_size = options.vocab_size}, {}, saved, grad_logits);
}

}  // namespace moesaic

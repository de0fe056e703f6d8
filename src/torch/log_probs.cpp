#include "moesaic/log_probs.h"

#include "moesaic/sample.h"
#include "ops/vocab/slice_backward.h"
#include "torch/declare.h"

namespace moesaic::torch {

template <>
const char* name_of(FilterTies value) {
  switch (value) {
    case FilterTies::Highest:
      return "highest";
    case FilterTies::Lowest:
      return "lowest";
    case FilterTies::All:
      return "all";
  }
  return nullptr;
}

template <>
const char* name_of(FilterOrder value) {
  switch (value) {
    case FilterOrder::TopKFirst:
      return "top_k_first";
    case FilterOrder::Joint:
      return "joint";
  }
  return nullptr;
}

template <>
const char* name_of(Entropy value) {
  switch (value) {
    case Entropy::Filtered:
      return "filtered";
    case Entropy::Full:
      return "full";
  }
  return nullptr;
}

MOESAIC_FIELDS(LogProbsOptions, top_k, top_p, min_p, temperature, ties, kept, keep_target, ignore_index,
               vocab_size, entropy, order);
MOESAIC_FIELDS(LogProbsOutputs, log_probs, entropy, saved);
MOESAIC_FIELDS(SampleOptions, top_k, top_p, min_p, temperature, ties, order, max_kept, vocab_size);
MOESAIC_FIELDS(SampleOutputs, log_probs, tokens, kept, saved);
MOESAIC_FIELDS(Shard, rank, ranks, vocab_start);
MOESAIC_FIELDS(LogProbsStage, index, first_token, state, received);

void declare_log_probs(Library& library) {
  library.declare<"log_probs", log_probs>("logits", "targets", kFields, "out_")
      .optional({"out_entropy", "out_saved"});
  library
      .declare<"log_probs_stage", log_probs_stage>("logits", "targets", kFields, kFields, kFields,
                                                   "out_message", "out_")
      .optional({"out_message", "out_log_probs", "out_entropy", "out_saved"})
      .writes({"state"});
  library.declare<"log_probs_backward", log_probs_backward>("grad_out_log_probs", "grad_out_entropy",
                                                            "logits", "targets", kFields, kFields,
                                                            "out_saved", "grad_logits");
  library.declare<"log_probs_slice_backward", log_probs_slice_backward>(
      "grad_out_log_probs", "grad_out_entropy", "logits", "targets", kFields, kFields, "out_saved",
      "grad_logits", "next_saved");
  library.declare<"sample", sample>("logits", "uniform", kFields, "out_").optional({"out_kept", "out_saved"});
  library.declare<"sample_backward", sample_backward>("grad_out_log_probs", "logits", "out_tokens", kFields,
                                                      "out_saved", "grad_logits");
}

}  // namespace moesaic::torch

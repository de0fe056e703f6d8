// The checks that scoring and sampling share. A sampler has no targets, and passes null for them.
#pragma once

#include "core/call.h"
#include "ops/vocab/problem.h"

namespace moesaic {

Vocabulary vocabulary_of(Call& call, const View& logits, const View* targets, const LogProbsOptions& options,
                         const Shard& shard);

// All but the outputs.
LogProbsProblem problem_of(Call& call, const View& logits, const View* targets,
                           const LogProbsOptions& options, const Shard& shard, bool with_entropy);

// That this rank has all of the vocabulary.
void require_whole(const Call& call, const Vocabulary& vocabulary);

void require_settings(const Call& call, double temperature, double top_p, double min_p);

}  // namespace moesaic

#include "cpu/parallel.h"
#include "ops/vocab/cpu/worker.h"
#include "ops/vocab/stages.h"

namespace moesaic {

using namespace cpu;

template <>
void LogProbsProblem::run<kBackend>(const Context& context) const {
  parallel_for(context, vocabulary.tokens, vocabulary.columns, [&](int64_t token, int index) {
    Worker worker(*this, token, index);
    worker.selection.begin(*this, token);
    worker.select();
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

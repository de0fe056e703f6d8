// RoPE of q and k, a token at a time.
#include "cpu/parallel.h"
#include "ops/attention/rope_problem.h"

namespace moesaic {
namespace {

using namespace cpu;

template <class T, class Table>
void rotate_token(const RopeProblem& problem, const RopeProblem::Heads& heads, int64_t token) {
  const int64_t half = problem.half;
  const Table* cos = problem.cos.at<Table>(token);
  const Table* sin = problem.sin.at<Table>(token);
  for (int64_t row = token * heads.count; row < (token + 1) * heads.count; ++row) {
    const T* x = heads.x.at<T>(row);
    T* y = static_cast<T*>(heads.y) + row * 2 * half;
    for_each_vector(half, [&](int64_t i, int count) {
      const auto pairs = [&](const auto* from) {
        return RopePair<Floats>{load(from + i, count), load(from + half + i, count)};
      };
      const auto result = rotated(pairs(x), pairs(cos), pairs(sin), problem.is_backward);
      store(y + i, result.low, count);
      store(y + half + i, result.high, count);
    });
  }
}

}  // namespace

template <>
void RopeProblem::run<kBackend>(const Context& context) const {
  with_float_type(dtype, [&]<class T>(T /*type*/) {
    const auto rotate = table_dtype == dtype ? rotate_token<T, T> : rotate_token<T, float>;
    parallel_for(context, tokens, (q.count + k.count) * 2 * half, [&](int64_t token, int /*worker*/) {
      rotate(*this, q, token);
      rotate(*this, k, token);
    });
  });
}

}  // namespace moesaic

// Only the C++ library links OpenMP. The PyTorch binding runs on PyTorch's own threads.
#include "moesaic/core.h"

#ifdef _OPENMP
#include <omp.h>
#endif

namespace moesaic {

Context Context::cpu([[maybe_unused]] int threads) {
  Context context;
#ifdef _OPENMP
  context.threads = threads > 0 ? threads : omp_get_max_threads();
  context.parallel_for = [](std::int64_t count, Body body, void* state) {
#pragma omp parallel for num_threads(count) schedule(static)
    for (std::int64_t i = 0; i < count; ++i) body(i, i + 1, state);
  };
#endif
  return context;
}

}  // namespace moesaic

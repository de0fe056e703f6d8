// Threads, which come from the caller's context.
#pragma once

#include <atomic>

#include "core/float_mode.h"
#include "cpu/simd.h"

namespace moesaic::cpu {
inline namespace MOESAIC_ISA {

// Calls `body(item, worker)` for each item of [0, items), with `worker` below context.threads and used by one
// thread at a time. `cost` is about the number of elements in an item; small jobs stay on the calling thread.
// Which worker gets an item varies, so results must not depend on it.
template <class Body>
void parallel_for(const Context& context, int64_t items, int64_t cost, const Body& body) {
  constexpr int64_t kElementsPerClaim = 32768;
  const int64_t grain = ceil_div(kElementsPerClaim, larger<int64_t>(cost, 1));
  const int64_t workers = smaller<int64_t>(context.threads, ceil_div(items, grain));
  if (workers <= 1 || context.parallel_for == nullptr) {
    for (int64_t item = 0; item < items; ++item) body(item, 0);
    return;
  }
  // Long runs keep each thread on pages of its own; several per thread even out the load.
  const int64_t claim = larger(grain, items / (workers * 8));
  std::atomic<int64_t> next = 0;
  auto work = [&](int worker) {
    const DefaultFloatMode float_mode;
    for (int64_t first = next.fetch_add(claim); first < items; first = next.fetch_add(claim)) {
      for (int64_t item = first; item < smaller(first + claim, items); ++item) body(item, worker);
    }
  };
  const auto enter = [](int64_t begin, int64_t /*end*/, void* state) {
    (*static_cast<decltype(work)*>(state))(static_cast<int>(begin));
  };
  context.parallel_for(workers, enter, &work);
}

}  // namespace MOESAIC_ISA
}  // namespace moesaic::cpu

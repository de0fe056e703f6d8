#include "core/column_sum.h"

#include "cpu/parallel.h"

namespace moesaic {

template <>
void ColumnSumProblem::run<cpu::kBackend>(const Context& context) const {
  constexpr int64_t kSpan = 256;
  const int64_t spans = ceil_div(width, kSpan);
  cpu::parallel_for(context, segments * spans, rows * smaller(kSpan, width),
                    [&](int64_t item, int /*worker*/) {
                      const int64_t segment = item / spans;
                      const int64_t first = item % spans * kSpan;
                      const int64_t count = smaller(kSpan, width - first);
                      double totals[kSpan] = {};
                      const RowRange range = rows_in(segment);
                      for (int64_t row = range.first; row < range.first + range.count; ++row) {
                        for (int64_t i = 0; i < count; ++i) totals[i] += terms[row * stride + first + i];
                      }
                      for (int64_t i = 0; i < count; ++i) store(segment * width + first + i, totals[i]);
                    });
}

}  // namespace moesaic

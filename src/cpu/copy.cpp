#include "core/copy.h"

#include "cpu/parallel.h"

namespace moesaic {

template <>
void CopyProblem::run<cpu::kBackend>(const Context& context) const {
  const int64_t width = sizes[0];
  cpu::parallel_for(context, elements / width, width, [&](int64_t row, int /*worker*/) {
    const int64_t from = source_offset(row * width);
    for (int64_t i = 0; i < width; ++i) copy(row * width + i, from + i * strides[0]);
  });
}

}  // namespace moesaic

// The last step of a LoRA adapter in `patch`. It is not part of the API, and runs only on CUDA.
#pragma once

#include "moesaic/core.h"

namespace moesaic {

// base + grouped_linear(thin, factor, offsets) * scale, with the three roundings of those three calls.
//
// `base` is [..., N], `thin` [..., rank] and `factor` [E, N, rank], all of one 16-bit dtype. N and the rank
// are multiples of 8. `offsets` are int32 [E + 1]; without them, E is 1 and that expert owns every row.
void add_low_rank(const Context& context, const View& base, const View& thin, const View& factor,
                  const std::optional<View>& offsets, double scale, const Output& y);

}  // namespace moesaic

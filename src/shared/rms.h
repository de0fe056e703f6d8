// Root-mean-square normalisation.
#pragma once

#include "core/math.h"

namespace moesaic {

// The factor that normalises a row, from its sum of squares and one over its length.
MOESAIC_HOST_DEVICE float rms_factor(float squares, float inverse_length, float eps) {
  return Math<float>::reciprocal(Math<float>::sqrt(squares * inverse_length + eps));
}

}  // namespace moesaic

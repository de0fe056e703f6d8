// The tile of the CPU's matrix products, which their plans need as well as their kernels.
#pragma once

namespace moesaic {

// The side of the square tiles in which the operands are widened, and so the length of a run of the sum.
inline constexpr int kGemmTile = 64;

}  // namespace moesaic

// Which specialization of the CUDA quantizer runs, and on what grid. All give the same bits.
#pragma once

#include "cuda/runtime/device.h"
#include "ops/quantize/problem.h"

namespace moesaic {

// The usual call (bfloat16 to fp8, groups of 128, flat rows, no weights) is so short that testing its options
// costs as much as its work, so it has a specialization in which they are constants.
enum class QuantizePath : uint8_t { Unaligned, Aligned, Specialized };

struct QuantizePlan {
  static constexpr int kThreads = 256;
  static constexpr int kResidentBlocks = 4;  // of the masked kernel, on one multiprocessor

  QuantizePath path;
  int per_lane;  // values
  int64_t blocks;
  uint32_t spread;  // with counts: the first blocks, which take turns at the first runs
};

QuantizePlan plan_quantize(const QuantizeProblem& problem, const gpu::DeviceInfo& device);

}  // namespace moesaic
